"""The fork server's worker: it authenticates one client, adopts its streams, folder and environment, and then
runs the same code as a cold start.
"""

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
from sandbox.egress import control_client, netns_client
from sandbox.egress.channel import readable
from sandbox.runtime.job_control import JobControl
from sandbox.runtime.owner import process as owner_process
from sandbox.util import fork, processes
from sandbox.util.processes import PidFd

_MAX_REQUEST_BYTES = 16 << 20


def warm_up(*options: str) -> None:
    """Do a dry run. In the server this builds the parsers; in a worker it triggers copy-on-write faults early."""
    folder = os.path.dirname(__file__)
    flags = ("--dry-run", "--no-config", "--backend=bubblewrap", "--read-only", "-C", folder)
    cli.run(["exec", *flags, *options, "true"])


def serve(
    listener: socket.socket, server: socket.socket, identity: bytes, is_current: Callable[[], bool]
) -> None:
    """Serve the first client whose identity is the server's. Returns early if the server exits or is outdated."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not readable([listener.fileno()]):
        netns_client.spares.append(netns_client.NetnsClient.start())
    if not readable([listener.fileno()]):
        warm_up()
    while server not in select.select([listener, server], [], [])[0]:
        try:
            connection = listener.accept()[0]
            pid = protocol.peer_pid(connection)
            client = PidFd(pid)
        except OSError:
            continue
        with suppress(OSError), connection:
            if not is_current():
                listener.close()
                server.shutdown(socket.SHUT_WR)
                server.recv(
                    1
                )  # Wait until the server has released the name, so that this client can start another.
                return
            if protocol.identity(pid) == identity:
                listener.close()
                with suppress(OSError):
                    server.send(protocol.STARTED)
                status = _run(connection, client)
                connection.send(protocol.EXITED + bytes([status & 0xFF]))
                server.close()
                fork.reap_killed()
                return
        client.close()
        if listener.fileno() < 0:
            return


def _run(connection: socket.socket, client: PidFd) -> int:
    descriptors, (arguments, environ, umask, ignored) = _receive(connection, client)
    for stdio_fd in range(3):
        os.dup2(descriptors[stdio_fd], stdio_fd)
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
    if arguments == [protocol.OWNER]:
        return _become_owner()
    job_control = _ClientJobControl(connection, client.pid, descriptors[4] if descriptors[4:] else None)
    status = cli.run(arguments, job_control)
    job_control.handle_signals(False)
    os.closerange(0, 3)  # Whoever reads the client's output waits for every copy of it to be closed.
    return status


def _become_owner() -> int:
    """It outlives the server, so it takes nothing of that along."""
    while netns_client.spares:
        netns_client.spares.pop().close()
    fork.reap_killed()
    control_client.fork_server = None
    starter, stderr = os.dup(0), os.dup(2)
    os.waitpid(fork.detached(lambda: owner_process.own(starter, stderr), (starter, stderr)), 0)
    return 0


def _receive(
    connection: socket.socket, client: PidFd
) -> tuple[list[int], tuple[list[str], dict[bytes, bytes], int, list[int]]]:
    """Receive the client's descriptors and its request: arguments, environment, umask and ignored signals.

    The identity check went by pid, which leaves it open to PID reuse and to a connection that was passed on.
    So the request must echo a nonce sent after that check, the kernel must name that pid as its sender, and
    the process that was checked must still exist.
    """
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    nonce = os.urandom(protocol.NONCE_BYTES)
    connection.send(nonce)
    header, ancillary, _, _ = connection.recvmsg(protocol.NONCE_BYTES + 4, 256)
    attached = {kind: memoryview(data).cast("i").tolist() for _, kind, data in ancillary}
    length = int.from_bytes(header[protocol.NONCE_BYTES :])
    sender = attached.get(socket.SCM_CREDENTIALS, [0])[0]
    if not (
        header.startswith(nonce)
        and sender == client.pid
        and client.signal(0)
        and length <= _MAX_REQUEST_BYTES
    ):
        raise PermissionError
    request = bytearray()
    while len(request) < length:
        if not (chunk := connection.recv(length - len(request))):
            raise ConnectionResetError
        request += chunk
    for descriptor in attached[socket.SCM_RIGHTS]:
        os.set_inheritable(descriptor, False)
    return attached[socket.SCM_RIGHTS], marshal.loads(request)


class _ClientJobControl(JobControl):
    """Job control for a warm start, where the shell's process is the client. It sends a byte for each signal."""

    def __init__(self, connection: socket.socket, pid: int, terminal: int | None) -> None:
        self._connection, self._pid, self._terminal = connection, pid, terminal
        signal.signal(signal.SIGIO, self._on_client_signals)
        fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
        self.handle_signals(True)

    def handle_signals(self, enabled: bool) -> None:
        """While enabled, before and after the command, the client's signals act on us as on a cold start."""
        self._handling_signals = enabled
        fcntl.fcntl(self._connection, fcntl.F_SETFL, os.O_ASYNC if enabled else 0)

    @contextmanager
    def signals(self) -> Iterator[int]:
        self._on_client_signals()
        self.handle_signals(False)
        try:
            yield self._connection.fileno()
        finally:
            self.handle_signals(True)

    @property
    def process_group(self) -> int:
        return os.getpgid(self._pid)

    def in_foreground(self, terminal: int) -> bool:
        try:
            fields = processes.stat_fields(self._pid)
        except OSError:
            return False
        process_group, foreground_group = fields[2], fields[5]
        return foreground_group in (b"-1", process_group)  # -1: it has no controlling terminal.

    def open_terminal(self) -> int | None:
        return self._terminal

    def suspend(self) -> None:
        with suppress(OSError):
            self._connection.send(protocol.SUSPEND)

    def _on_client_signals(self, *_: object) -> None:
        if not self._handling_signals:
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
