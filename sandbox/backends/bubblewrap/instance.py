"""A running bubblewrap sandbox: starts it, puts the remaining guards in place before "go", and ends it."""

import ctypes
import json
import os
import signal
import socket
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress

from sandbox.backends import masks, mountpoints
from sandbox.backends.base import ExecSpec, Instance, Monitor, ProcessHandle, RunContext, SandboxSpec
from sandbox.backends.bubblewrap import late_mounts
from sandbox.backends.bubblewrap.args import DATA_FD, Step
from sandbox.backends.bubblewrap.config_copies import ConfigCopies
from sandbox.backends.bubblewrap.diagnosis import diagnose
from sandbox.backends.bubblewrap.entrypoint import Entrypoint
from sandbox.backends.bubblewrap.layers import PrivateLayers
from sandbox.backends.bubblewrap.limits import Limiter
from sandbox.backends.bubblewrap.remount import Change
from sandbox.backends.bubblewrap.root import HostRoot
from sandbox.backends.bubblewrap.supervisor_client import SupervisorClient
from sandbox.backends.cleanup import CleanupWatchdog
from sandbox.backends.guest_files import GUEST_FOLDER
from sandbox.backends.idmap import IdMap
from sandbox.backends.limits.defaults import OOM_SCORE
from sandbox.backends.mount_monitor import MountMonitor
from sandbox.backends.spawn import reap, spawn
from sandbox.egress.attachment import InNamespace
from sandbox.filesystem.mounts import Mount
from sandbox.filesystem.programs import find_program
from sandbox.util import processes
from sandbox.util.errors import SandboxError, UnavailableError
from sandbox.util.processes import PidFd

_UCRED = struct.Struct("iII")
_ANCILLARY_BYTES = 64  # For the credentials and one descriptor.
_TIOCSPTLCK, _TIOCGPTPEER = 0x40045431, 0x5441
_IN_OPEN = 0x20
START_TIMEOUT_SECONDS = 120


class BubblewrapInstance(Instance):
    def __init__(
        self,
        program: str,
        root: HostRoot,
        steps: Sequence[Step],
        late: Mapping[str, Mount],
        entrypoint: Entrypoint,
        variables: Mapping[str, str],
        context: RunContext,
        cleanup: ExitStack,
    ) -> None:
        self._supervisor: SupervisorClient | None = None
        self._root, self.image, spec = root, root.image, root.spec
        self.scratch_folders = (root.upper,) if root.upper else ()
        with cleanup as undo:
            self._cleanup = undo
            limiter = Limiter(
                spec.policy.limits, spec.run, context, can_change_user=bool(root.ids) and not root.user
            )
            self._cleanup.callback(limiter.close)
            masks.create(mount for mount in spec.mount_plan.mounts if mount.path not in late)
            mountpoints.check_mount_targets(spec.mount_plan.mounts)
            layers, remounter = PrivateLayers(spec), late_mounts.Remounter(has_image=bool(root.image))
            self._cleanup.callback(remounter.close)
            layer_changes = layers.prepare(set(late), context, self._cleanup)
            copies = ConfigCopies(spec)
            links = copies.prepare(late, context, self._cleanup)
            with limiter.starting():
                self._start(program, steps, entrypoint, root.ids, context.watchdog)
            spec.proxy.start_netns_helper()  # These overlap with bubblewrap's start-up.
            remounter.start()
            context.meanwhile()
            ready_pid = self._wait_until_ready(program, is_traced=spec.policy.audit.trace)
            try:
                # The supervisor is pid 1 of the sandbox. The shell is a child of bubblewrap's own pid 1.
                self._init = PidFd(
                    ready_pid if entrypoint.supervised else int(processes.stat_fields(ready_pid)[1])
                )
            except OSError as error:
                raise UnavailableError(
                    f"cannot open a pidfd ({error.strerror}): Linux 5.3 or later is needed"
                ) from None
            tracing = self._cleanup.enter_context(ExitStack())  # It ends after the last process.
            self._cleanup.callback(self._init.kill_and_wait)
            pid = self._init.pid
            context.watchdog.add(processes.kill_process, pid, processes.start_time(pid))
            mountpoints.verify(spec.mount_plan, {*spec.overlays, *late}, pid)
            unlinked = [mount for mount in late.values() if mount.path not in links]
            borrowed = late_mounts.borrowed_overlays(spec.borrowed, spec.mount_plan, late)
            guards = late_mounts.changes(unlinked, pid, limiter.report.shared_memory)
            failures = remounter.apply(
                pid, [*borrowed, *layer_changes, *guards, *links.values(), *root.changes()]
            )
            if "" in failures:
                raise SandboxError(f"cannot guard the sandbox's files, so nothing was run: {failures['']}")
            layers.after_failures(failures, context)
            remounter.close()
            self._attach(list({pid, ready_pid}), 2 if entrypoint.supervised else 1, limiter, context)

            def remount(detached: Sequence[tuple[str, str]]) -> bool:
                changes = [
                    (monitor.is_paused and copies.renew(each[1], context)) or each for each in detached
                ]
                return self._remount(
                    [(kind, self.to_guest_path(path), *more) for kind, path, *more in changes]
                )

            monitor: MountMonitor = MountMonitor(
                pid, spec.mount_plan, context, remount, late_mounts.PINNED_VIEW, root.anchors
            )
            self._cleanup.callback(monitor.close)
            self.limits = limiter.report
            self.monitor, self.pid, self.end_fd = monitor, pid, self._init.descriptor
            if spec.policy.audit.trace:
                self._start_tracer(spec, context, monitor, tracing)
            # A command is killed before the supervisor, whose end would be the end of all the others.
            score = limiter.raise_oom_score(ready_pid, OOM_SCORE // 2 if entrypoint.supervised else OOM_SCORE)
            if entrypoint.supervised:
                self._supervisor = self._connect(variables, score)
                self._cleanup.callback(self._supervisor.close)
            else:
                self._single_process = _UnsupervisedProcess(self._bwrap, PidFd(ready_pid), pid)
                self._cleanup.callback(self._single_process.release)
            self._cleanup = undo.pop_all()

    def spawn(self, command: ExecSpec) -> ProcessHandle:
        if self._supervisor:
            return self._supervisor.spawn(command._replace(cwd=self.to_guest_path(command.cwd)))
        with suppress(OSError):  # Send "go". If the shell has died meanwhile, its exit status says so.
            self._control.send(b"\n")
        return self._single_process

    def terminate_processes(self) -> bool:
        processes.terminate_tree(self._init.pid)  # The supervisor's workers block the signal.
        return True

    def is_empty(self) -> bool:
        return self._supervisor is not None and self._supervisor.is_empty()

    def reclaim_files(self) -> None:
        self._root.reclaim()

    def to_guest_path(self, path: str) -> str:
        return self._root.mount_plan.to_guest(path)

    def open_terminal(self) -> tuple[int, int]:
        """Allocate it from the sandbox's own /dev/pts, so that ttyname() works there."""
        import fcntl

        flags = os.O_RDWR | os.O_NOCTTY | os.O_CLOEXEC
        master = os.open(f"/proc/{self._init.pid}/root/dev/pts/ptmx", flags)
        fcntl.ioctl(master, _TIOCSPTLCK, bytes(4))
        return master, fcntl.ioctl(master, _TIOCGPTPEER, flags)

    def freeze(self) -> Callable[[], None]:
        """The supervisor's children are its workers, which it would resume at once."""
        return processes.freeze_tree(self._init.pid, spare_children=self._supervisor is not None)

    def watch_blank_files(self) -> Callable[[], bool]:
        """They are all mounts of one file. Closing an inotify instance can block, so that is left to the exit."""
        libc = ctypes.CDLL(None)
        events = libc.inotify_init1(os.O_CLOEXEC | os.O_NONBLOCK)
        libc.inotify_add_watch(events, f"/proc/{self._init.pid}/root{GUEST_FOLDER}/blank".encode(), _IN_OPEN)

        def was_opened() -> bool:
            with suppress(OSError):
                return bool(struct.unpack_from("iI", os.read(events, 4096))[1] & _IN_OPEN)
            return False

        return was_opened

    def close(self) -> None:
        self._cleanup.close()

    def _attach(self, pids: list[int], overhead: int, limiter: Limiter, context: RunContext) -> None:
        """Give the sandbox its proxy and its limits. Its files are guarded by now."""
        context.attach_egress(InNamespace(self._init.pid))
        limiter.apply(pids, overhead, self._find_program)

    def _connect(self, variables: Mapping[str, str], score_file: int | None) -> SupervisorClient:
        return SupervisorClient(self._control, variables, score_file, self._root.user)

    def _remount(self, changes: Sequence[Change]) -> bool:
        return late_mounts.remount_now(self._init.pid, changes, has_image=bool(self.image))

    def _find_program(self, name: str) -> str | None:
        return find_program(name, self._root.mount_plan.taint, self._root.spec.environ)

    def _start(
        self,
        program: str,
        steps: Sequence[Step],
        entrypoint: Entrypoint,
        ids: IdMap | None,
        watchdog: CleanupWatchdog,
    ) -> None:
        self._control, guest_end = socket.socketpair()
        self._cleanup.enter_context(self._control)
        self._control.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        stderr_read, stderr_write = os.pipe()
        self._stderr = self._cleanup.enter_context(open(stderr_read, "rb"))  # noqa: SIM115
        with ExitStack() as passed:
            passed.enter_context(guest_end)
            passed.callback(os.close, stderr_write)
            # The sandbox can reach bubblewrap's stdio through /proc/1/fd, so that is only this pipe.
            descriptors = [*[stderr_write] * 3, guest_end.fileno(), *entrypoint.descriptors]

            def pass_data(data: bytes | str) -> str:
                descriptors.append(
                    processes.memfd(data) if isinstance(data, bytes) else os.open(data, os.O_RDONLY)
                )
                passed.callback(os.close, descriptors[-1])
                return str(len(descriptors) - 1)

            args: list[str] = []
            if ids:  # bubblewrap names its child, and waits until that has been given its ids.
                mapper, bwrap_end = map(passed.enter_context, socket.socketpair())
                args += ("--info-fd", str(len(descriptors)), "--userns-block-fd", str(len(descriptors) + 1))
                descriptors += [bwrap_end.fileno()] * 2
            for step in steps:
                args += step.args
                if step.data is not None:
                    args[len(args) - len(step.args) + step.args.index(DATA_FD)] = pass_data(step.data)
            # Options go by descriptor, to keep the values of variables out of `ps`. bubblewrap gets an
            # empty environment, since the sandbox can read that in /proc/1/environ.
            argv = [program, "--args", pass_data(os.fsencode("\0".join(args) + "\0")), "--", *entrypoint.argv]
            self._bwrap = _BwrapProcess(spawn(argv, descriptors))
            self._cleanup.callback(self._bwrap.end)
            # If the program ignores SIGCHLD, a bubblewrap that failed at once is gone. Its output says why.
            with suppress(FileNotFoundError, ProcessLookupError):
                watchdog.add(processes.kill_group, self._bwrap.pid, processes.start_time(self._bwrap.pid))
            if ids:
                bwrap_end.close()
                _map_users(mapper, ids)

    def _start_tracer(
        self, spec: SandboxSpec, context: RunContext, monitor: Monitor, cleanup: ExitStack
    ) -> None:
        from sandbox.backends.bubblewrap.trace.client import TraceClient, TracedMonitor

        init = cleanup.enter_context(closing(PidFd(self._init.pid)))  # For the client's own thread.
        client = TraceClient(self._listener, init, spec.mount_plan, context, has_image=bool(self.image))
        cleanup.callback(lambda: setattr(self, "refused_accesses", client.refused))
        cleanup.callback(client.close)
        self.monitor = TracedMonitor(monitor, client)

    def _wait_until_ready(self, program: str, *, is_traced: bool) -> int:
        """Returns the host pid of the entry point, once that reports "ready"."""
        with self._stderr:
            self._control.settimeout(START_TIMEOUT_SECONDS)
            try:
                ready, ancillary, _, _ = self._control.recvmsg(1, _ANCILLARY_BYTES, socket.MSG_CMSG_CLOEXEC)
            except TimeoutError:
                raise SandboxError(
                    f"bubblewrap did not start within {START_TIMEOUT_SECONDS} seconds"
                ) from None
            self._control.settimeout(None)
            if not ready:
                raise diagnose(self._stderr.read(4000).decode(errors="replace").strip(), program)
            passed = {kind: data for _, kind, data in ancillary}
            if is_traced:
                from sandbox.backends.bubblewrap.trace.client import listener_from

                self._listener = listener_from(ready, passed.get(socket.SCM_RIGHTS))
                self._cleanup.callback(os.close, self._listener)
            return int(_UCRED.unpack(passed[socket.SCM_CREDENTIALS])[0])


def _map_users(bwrap: socket.socket, ids: IdMap) -> None:
    report = b""
    while b"}" not in report:
        if not (more := bwrap.recv(4096)):
            return  # It has failed, and says why.
        report += more
    child = json.loads(report)["child-pid"]
    try:
        ids.write(child)
    except BaseException:
        os.kill(child, signal.SIGKILL)
        raise
    bwrap.sendall(b"\n")


class _BwrapProcess:
    """bubblewrap's process on the host. It exits with the command's status, and the sandbox dies with it.

    If it dies before it has let its child go on, that child waits for ever. So its whole process group is killed.
    """

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._status: int | None = None

    def wait(self) -> int:
        if self._status is None:
            self._status = reap(self.pid)
        return self._status

    def end(self) -> None:
        if self._status is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self.wait()


class _UnsupervisedProcess(ProcessHandle):
    """The one command of a sandbox that has no supervisor."""

    def __init__(self, bwrap: _BwrapProcess, command: PidFd, init: int) -> None:
        self._bwrap, self._command = bwrap, command
        self._bwrap_pidfd, self._init = PidFd(bwrap.pid), PidFd(init)

    def fileno(self) -> int:
        return self._bwrap_pidfd.descriptor

    def poll(self) -> int:
        status = self._bwrap.wait()
        self._init.kill_and_wait()
        return status

    def signal(self, number: int, *, group: bool = False) -> None:
        if not group:
            self._command.signal(number)
        elif self._command.signal(0):
            with suppress(OSError):
                os.killpg(os.getpgid(self._command.pid), number)

    def kill(self) -> None:
        self._init.signal(signal.SIGKILL)

    def release(self) -> None:
        for handle in (self._command, self._bwrap_pidfd, self._init):
            handle.close()
