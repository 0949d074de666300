"""A fork of the warm parent. It takes one client's place, and runs the same code as a cold start."""

import fcntl
import marshal
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from sandbox.cli import main as cli
from sandbox.cli.forkserver import protocol
from sandbox.egress import netns_client
from sandbox.egress.channel import readable
from sandbox.runtime.job_control import JobControl
from sandbox.util import fork, pidfd
from sandbox.util.pidfd import PidFd

_LARGEST_REQUEST = 16 << 20


def warm_up(*options: str) -> None:
    """Plan a run that never starts. In the parent this builds parsers; in a fork it copies their pages."""
    folder = os.path.dirname(__file__)
    cli.run(
        [
            "exec",
            "--dry-run",
            "--no-config",
            "--backend=bubblewrap",
            "--read-only",
            "-C",
            folder,
            *options,
            "true",
        ]
    )


def serve(
    listener: socket.socket, parent: socket.socket, identity: bytes, is_current: Callable[[], bool]
) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not readable([listener.fileno()]):
        netns_client.spares.append(netns_client.NetnsClient.start())
    if not readable([listener.fileno()]):
        warm_up()
    while parent not in select.select([listener, parent], [], [])[0]:
        try:
            connection = listener.accept()[0]
            pid = protocol.peer(connection)
            client = PidFd(pid)
        except OSError:
            continue
        with suppress(OSError), connection:
            if not is_current():
                listener.close()
                parent.shutdown(socket.SHUT_WR)
                parent.recv(1)  # Once the parent has let go of the name, this client can start another.
                return
            if protocol.identity(pid) == identity:
                listener.close()
                with suppress(OSError):
                    parent.send(protocol.STARTED)
                status = _run(connection, client)
                connection.send(protocol.EXITED + bytes([status & 0xFF]))
                parent.close()
                fork.reap_killed()
                return
        client.close()
        if listener.fileno() < 0:
            return


def _run(connection: socket.socket, client: PidFd) -> int:
    descriptors, (arguments, environ, umask, ignored) = _receive(connection, client)
    for standard in range(3):
        os.dup2(descriptors[standard], standard)
    os.fchdir(descriptors[3])
    for descriptor in descriptors[:4]:
        os.close(descriptor)
    os.umask(umask)
    os.environb.clear()
    os.environb.update(environ)
    time.tzset()
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", errors="surrogateescape", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    connection.send(protocol.STARTED)
    caller = _Client(connection, client.pid, descriptors[4] if descriptors[4:] else None)
    status = cli.run(arguments, caller)
    caller.listen(False)
    with suppress(OSError):
        sys.stdout.flush()
    os.closerange(0, 3)  # Whoever reads the client's output waits for every copy of it to be closed.
    return status


def _receive(
    connection: socket.socket, client: PidFd
) -> tuple[list[int], tuple[list[str], dict[bytes, bytes], int, list[int]]]:
    """The kernel names the sender of the answer to our greeting, so a pid that was reused gains nobody anything."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    greeting = os.urandom(protocol.GREETING)
    connection.send(greeting)
    header, extra, _, _ = connection.recvmsg(protocol.GREETING + 4, 256)
    attached = {kind: memoryview(data).cast("i").tolist() for _, kind, data in extra}
    length = int.from_bytes(header[protocol.GREETING :])
    sender = attached.get(socket.SCM_CREDENTIALS, [0])[0]
    if not (
        header.startswith(greeting)
        and sender == client.pid
        and client.signal(0)
        and length <= _LARGEST_REQUEST
    ):
        raise PermissionError
    request = bytearray()
    while len(request) < length:
        if not (piece := connection.recv(length - len(request))):
            raise ConnectionResetError
        request += piece
    for descriptor in attached[socket.SCM_RIGHTS]:
        os.set_inheritable(descriptor, False)
    return attached[socket.SCM_RIGHTS], marshal.loads(request)


class _Client(JobControl):
    """The client sends a byte for each signal that it gets."""

    def __init__(self, connection: socket.socket, pid: int, terminal: int | None) -> None:
        self._connection, self._pid, self._terminal = connection, pid, terminal
        signal.signal(signal.SIGIO, self._interrupted)
        fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
        self.listen(True)

    def listen(self, wanted: bool) -> None:
        """Before and after the command, the client's signals do to us what they would to a cold start."""
        self._listening = wanted
        fcntl.fcntl(self._connection, fcntl.F_SETFL, os.O_ASYNC if wanted else 0)

    @contextmanager
    def signals(self) -> Iterator[int]:
        self._interrupted()
        self.listen(False)
        try:
            yield self._connection.fileno()
        finally:
            self.listen(True)

    @property
    def group(self) -> int:
        return os.getpgid(self._pid)

    def in_foreground(self, terminal: int) -> bool:
        try:
            fields = pidfd.status(self._pid)
        except OSError:
            return False
        return fields[5] in (b"-1", fields[2])

    def open_terminal(self) -> int | None:
        return self._terminal

    def suspend(self) -> None:
        with suppress(OSError):
            self._connection.send(protocol.SUSPEND)

    def _interrupted(self, *_: object) -> None:
        if not self._listening:
            return
        try:
            numbers = self._connection.recv(64, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except OSError:
            numbers = b""
        for number in numbers or [signal.SIGKILL]:
            if number == signal.SIGINT:
                raise KeyboardInterrupt
            if number == signal.SIGTSTP:
                self.suspend()
            elif number not in (signal.SIGWINCH, signal.SIGCONT):
                with suppress(OSError):
                    self._connection.send(protocol.EXITED + bytes([128 + number]))
                os._exit(0)
