"""A running bubblewrap sandbox: starting it, readying it before "go", and ending it."""

import os
import signal
import socket
import struct
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from sandbox.backends import masks, mountpoints, seccomp
from sandbox.backends.base import ExecSpec, Instance, ProcessHandle, RunContext
from sandbox.backends.bubblewrap import entrypoint, remount
from sandbox.backends.bubblewrap.args import DATA, Step
from sandbox.backends.bubblewrap.diagnosis import diagnose
from sandbox.backends.bubblewrap.limits import Limiter
from sandbox.backends.bubblewrap.supervisor_client import SupervisorClient
from sandbox.backends.mount_monitor import MountMonitor
from sandbox.backends.spawn import find_program, reap, spawn
from sandbox.util import pidfd
from sandbox.util.errors import SandboxError, UnavailableError
from sandbox.util.pidfd import PidFd

if TYPE_CHECKING:
    from sandbox.backends.bubblewrap.backend import BubblewrapPlan

_CREDENTIALS = struct.Struct("iII")
_TIOCSPTLCK, _TIOCGPTPEER = 0x40045431, 0x5441
_START_TIMEOUT_SECONDS = 120


class BubblewrapInstance(Instance):
    def __init__(self, plan: "BubblewrapPlan", context: RunContext, single_command: ExecSpec | None) -> None:
        spec = plan.spec
        start = entrypoint.choose(single_command, plan.variables, spec.mount_plan)
        self._workers: SupervisorClient | None = None
        with ExitStack() as undo:
            self._cleanup = undo
            limiter = Limiter(spec.policy.limits, spec.run, context)
            self._cleanup.callback(limiter.close)
            masks.make(spec.mount_plan.mounts)
            mountpoints.check_mount_targets(spec.mount_plan.mounts)
            first = self._start(plan, start, context)
            try:
                self._init = PidFd(first if start.supervised else int(pidfd.status(first)[1]))
            except OSError as error:
                raise UnavailableError(
                    f"cannot hold a process ({error.strerror}): Linux 5.3 or later is needed"
                ) from None
            self._cleanup.callback(self._init.end)
            pid = self._init.pid
            context.watchdog.add(pidfd.end_process, pid, pidfd.start_time(pid))
            mountpoints.verify(spec.mount_plan, spec.overlays, pid)
            if os.getuid() == 0:
                remount.protect_devices(pid)
            spec.proxy.attach_namespace(context.loop, context.audit_log, pid)
            limiter.apply(
                list({pid, first}),
                2 if start.supervised else 1,
                lambda name: find_program(name, spec.mount_plan, spec.environ),
            )
            watch = MountMonitor(
                pid, spec.mount_plan.mounts, context, lambda fallen: remount.guard_again(pid, fallen)
            )
            self._cleanup.callback(watch.close)
            if start.supervised:
                self._workers = SupervisorClient(self._control, plan.variables)
                self._cleanup.callback(self._workers.close)
            else:
                self._only = _Direct(self._outer, PidFd(first), pid)
                self._cleanup.callback(self._only.release)
            self._cleanup = undo.pop_all()

    def spawn(self, job: ExecSpec) -> ProcessHandle:
        if self._workers:
            return self._workers.spawn(job)
        with suppress(OSError):  # If it has died meanwhile, its exit status says so.
            self._control.send(b"\n")
        return self._only

    def open_terminal(self) -> tuple[int, int]:
        """From the sandbox's own /dev/pts, so that it has a name there."""
        import fcntl

        flags = os.O_RDWR | os.O_NOCTTY | os.O_CLOEXEC
        master = os.open(f"/proc/{self._init.pid}/root/dev/pts/ptmx", flags)
        fcntl.ioctl(master, _TIOCSPTLCK, bytes(4))
        return master, fcntl.ioctl(master, _TIOCGPTPEER, flags)

    def freeze(self) -> Callable[[], None]:
        return pidfd.freeze_tree(self._init.pid)

    def close(self) -> None:
        self._cleanup.close()

    def _start(self, plan: "BubblewrapPlan", start: entrypoint.Entrypoint, context: RunContext) -> int:
        """Start bubblewrap, and give the pid of the process inside that says it is ready."""
        self._control, theirs = socket.socketpair()
        self._cleanup.enter_context(self._control)
        self._control.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        errors, errors_end = os.pipe()
        with open(errors, "rb") as complaints:
            with ExitStack() as passed:
                passed.enter_context(theirs)
                passed.callback(os.close, errors_end)
                # Its own stdio can be reached from inside through /proc, so that is nothing of value.
                descriptors = [errors_end, errors_end, errors_end, theirs.fileno(), *start.descriptors]

                def carry(data: bytes | str) -> str:
                    descriptors.append(
                        pidfd.memory_file(data) if isinstance(data, bytes) else os.open(data, os.O_RDONLY)
                    )
                    passed.callback(os.close, descriptors[-1])
                    return str(len(descriptors) - 1)

                words: list[str] = []
                for step in (
                    *plan.steps,
                    *start.steps,
                    *plan.last_steps,
                    Step(("--seccomp", DATA), "", seccomp.program()),
                ):
                    words += step.words
                    if step.data is not None:
                        words[len(words) - len(step.words) + step.words.index(DATA)] = carry(step.data)
                # Options go by descriptor to keep variables out of `ps`. Its own environment shows in /proc/1/environ.
                argv = [
                    plan.program,
                    "--args",
                    carry(os.fsencode("\0".join(words) + "\0")),
                    "--",
                    *start.argv,
                ]
                self._outer = _Outer(spawn(argv, descriptors))
                self._cleanup.callback(self._outer.end)
            plan.spec.proxy.start_netns_helper()  # These two fit into the time that bubblewrap takes.
            context.watchdog.start()
            self._control.settimeout(_START_TIMEOUT_SECONDS)
            try:
                ready, extra, _, _ = self._control.recvmsg(1, socket.CMSG_SPACE(_CREDENTIALS.size))
            except TimeoutError:
                raise SandboxError(
                    f"bubblewrap did not start within {_START_TIMEOUT_SECONDS} seconds"
                ) from None
            self._control.settimeout(None)
            if not ready:
                raise diagnose(complaints.read(4000).decode(errors="replace").strip(), plan.program)
            return int(_CREDENTIALS.unpack(extra[0][2])[0])


class _Outer:
    """bubblewrap's process on the host, which ends with the command's status and takes the sandbox with it."""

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
                os.kill(self.pid, signal.SIGKILL)
            self.wait()


class _Direct(ProcessHandle):
    """The one command of a sandbox that has no supervisor."""

    def __init__(self, outer: _Outer, command: PidFd, init: int) -> None:
        self._outer, self._command = outer, command
        self._ending, self._init = PidFd(outer.pid), PidFd(init)

    def fileno(self) -> int:
        return self._ending.descriptor

    def poll(self) -> int:
        status = self._outer.wait()
        self._init.end()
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
        for held in (self._command, self._ending, self._init):
            held.close()
