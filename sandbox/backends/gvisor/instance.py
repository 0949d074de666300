"""A running gVisor sandbox: a bubblewrap sandbox whose first process is the bridge, with the supervisor in gVisor."""

import fcntl
import os
import resource
import signal
import socket
import stat
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from sandbox.backends.base import ExecSpec, ProcessHandle, RunContext
from sandbox.backends.bubblewrap.instance import START_TIMEOUT_SECONDS, BubblewrapInstance
from sandbox.backends.bubblewrap.limits import Limiter
from sandbox.backends.bubblewrap.remount import Change
from sandbox.backends.bubblewrap.supervisor_client import SingleCommandClient, SupervisorClient
from sandbox.backends.gvisor import limits, relay
from sandbox.backends.gvisor.terminal import TCGETS, TERMIOS_BYTES
from sandbox.backends.limits.defaults import OOM_SCORE
from sandbox.egress.attachment import InNamespace
from sandbox.util import processes
from sandbox.util.errors import SandboxError, UnavailableError
from sandbox.util.text import printable

HOW_TO_GET_RUNSC = (
    "install release 20240729 or later: sudo apt install runsc on Debian 13, "
    "or see https://gvisor.dev/docs/user_guide/install/"
)
_REPLY_TIMEOUT_SECONDS = 10


class GvisorInstance(BubblewrapInstance):
    def __init__(
        self, bridge: socket.socket, bridge_end: socket.socket, is_single: bool, *arguments: Any
    ) -> None:
        self._bridge, self._bridge_end, self._is_single = bridge, bridge_end, is_single
        self._lock, self._requests, self._is_frozen = threading.Lock(), 0, False
        super().__init__(*arguments)

    def spawn(self, command: ExecSpec) -> ProcessHandle:
        assert self._supervisor
        with ExitStack() as reopened:
            own = {fd: _own_description(fd, reopened) for fd in set(command.stdio) if fd is not None}
            stdin, stdout, stderr = (None if fd is None else own[fd] for fd in command.stdio)
            command = command._replace(stdio=(stdin, stdout, stderr), cwd=self.to_guest_path(command.cwd))
            return self._supervisor.spawn(command, _hand_over(command.terminal))

    def terminate_processes(self) -> bool:
        return self._ask(relay.TERMINATE) is not None

    def open_terminal(self) -> tuple[int, int]:
        return os.openpty()

    def freeze(self) -> Callable[[], None]:
        thaw, self._is_frozen = processes.freeze_tree(self._init.pid), True

        def resume() -> None:
            thaw()
            self._is_frozen = False

        return resume

    def watch_blank_files(self) -> Callable[[], bool]:
        """The gofer opens each file that is only looked at."""
        return lambda: False

    def _attach(self, pids: list[int], overhead: int, limiter: Limiter, context: RunContext) -> None:
        """gVisor starts last, so that it inherits the limits, and finds the proxy's listeners."""
        self._bridge_end.close()
        policy, pid = self._root.spec.policy, self._init.pid
        context.attach_egress(InNamespace(pid, self._mirror))
        limiter.apply(pids, limits.overhead(policy.limits), self._find_program)
        limiter.report.pids = limits.processes(policy.limits)
        limiter.report.cgroups.pop("pids", None)  # Its counter is not that of gVisor's limit.
        limiter.raise_oom_score(pid, OOM_SCORE)
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (most_files, most_files))
        self._bridge.settimeout(START_TIMEOUT_SECONDS)
        try:
            relay.send(self._bridge, relay.BEGIN, 0, _words(policy.network.ports.values()))
            _, has_failed, said, _ = relay.receive(self._bridge)
        except (OSError, EOFError) as error:
            has_failed, said = (
                True,
                b"it took too long" if isinstance(error, TimeoutError) else b"it was killed",
            )
        if has_failed:
            raise _diagnose(said.decode(errors="replace"), list(limiter.report.newly_met()))
        self._control.recv(1)  # The supervisor's "ready".

    def _connect(self, variables: Mapping[str, str], score_file: int | None) -> SupervisorClient:
        if self._is_single:
            return SingleCommandClient(
                self._control, variables, self._root.user, lambda: self._init.signal(signal.SIGKILL)
            )
        return super()._connect(variables, None)  # The host cannot tell gVisor's processes apart.

    def _remount(self, changes: Sequence[Change]) -> bool:
        """gVisor keeps a file open on the mount where it first found it, until another file is at its path.

        A bind mount shows the same file, and gVisor would miss it and the guards below it. So it first sees a mask.
        """
        if self._is_frozen:  # Nothing runs, and the monitor tries again.
            return True
        steps: list[Change] = []
        for change in changes:
            if change[0] in ("read", "write"):
                if not super()._remount([("hide", path := change[1])]):
                    return False
                if not self._ask(relay.LOOK_UP, os.fsencode(path)):
                    super()._remount([("detach", path)])
                    return False
                steps.append(("detach", path))
            steps.append(change)
        thaw = self.freeze()  # Or it could find the path again between the two.
        try:
            return super()._remount(steps)
        finally:
            thaw()

    def _mirror(self, published: Iterable[int]) -> list[tuple[str, int]]:
        if (reply := self._ask(relay.LISTEN, _words(published))) is None:
            raise SandboxError("gVisor did not answer, so its ports could not be changed")
        rows = (line.partition(" ") for line in reply.decode(errors="replace").splitlines())
        return [(address, int(port)) for address, _, port in rows if port.isdecimal() and len(port) < 6]

    def _ask(self, kind: bytes, body: bytes = b"") -> bytes | None:
        """The reply comes from inside, so it is untrusted, and may never come."""
        deadline = time.monotonic() + _REPLY_TIMEOUT_SECONDS
        with self._lock, suppress(OSError, EOFError):
            self._requests += 1
            self._bridge.settimeout(_REPLY_TIMEOUT_SECONDS)
            relay.send(self._bridge, kind, self._requests, body)
            while time.monotonic() < deadline:
                if (reply := relay.receive(self._bridge))[1] == self._requests:
                    return reply[2]
        return None


def _words(ports: Iterable[int]) -> bytes:
    return " ".join(map(str, ports)).encode()


def _diagnose(said: str, limits_met: list[tuple[str, str]]) -> SandboxError:
    if "flag provided but not defined" in said:
        return UnavailableError(f"runsc is too old\n{HOW_TO_GET_RUNSC}")
    if limits_met:
        return SandboxError(f"gVisor could not start: {limits_met[0][1]}")
    return UnavailableError(f"runsc did not start: {printable(said.strip())}")


def _own_description(descriptor: int, cleanup: ExitStack) -> int:
    """gVisor makes a pipe non-blocking, which would break the other programs that share it on the host."""
    if not stat.S_ISFIFO(os.fstat(descriptor).st_mode):
        return descriptor
    access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
    try:
        cleanup.callback(os.close, own := os.open(f"/proc/self/fd/{descriptor}", access | os.O_NONBLOCK))
    except OSError:  # It is another user's, or has no reader.
        return descriptor
    os.set_blocking(own, True)
    if access == os.O_RDONLY and os.readlink(f"/proc/self/fd/{own}").startswith("pipe:"):
        with suppress(OSError):  # gVisor takes it for another user's, so /dev/stdin could not be opened.
            os.fchmod(own, 0o666)
    return own


def _hand_over(terminal: int | None) -> bytes:
    """The size and modes for gVisor's terminal. The host's then only carries bytes."""
    if terminal is None:
        return b""
    state = fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(8))
    state += fcntl.ioctl(terminal, TCGETS, bytes(64))[:TERMIOS_BYTES]
    tty.setraw(terminal, termios.TCSANOW)
    return state
