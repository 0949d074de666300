"""Starts a proxy process, and talks to it over the control channel."""

import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from sandbox.egress.channel import Channel, Message, Outbox, readable, send_descriptors
from sandbox.util import fork, paths
from sandbox.util.imports import python_arguments
from sandbox.util.processes import PidFd

# In a fork server's worker: the socket on which the server takes requests for a proxy.
fork_server: socket.socket | None = None
_SERVE = (
    "import gc; gc.disable(); "
    f"from {paths.PROXY_PACKAGE}.main import serve_on_host as s; s(int(sys.argv[1]), bool(sys.argv[2]))"
)
_TIMEOUT_SECONDS = 60
_FORK_TIMEOUT_SECONDS = 2


class ProxyProcess(NamedTuple):
    """A proxy that has been started. Its descriptors now belong to the `ControlClient`."""

    read_fd: int
    write_fd: int
    stop: Callable[[], None]
    # Maps a port of the proxy's to the port on the host's loopback that leads to it.
    host_port: Callable[[int], int] = int


def start_proxy(descriptors: Sequence[int], with_addons: bool = False) -> ProxyProcess:
    """Start a proxy, and pass it `descriptors`. It is never a fork of the launcher, which has the signing key."""
    connection, stop = (None if with_addons else _from_fork_server()) or _spawn(with_addons)
    with connection:
        send_descriptors(connection, descriptors)
        descriptor = connection.detach()
    return ProxyProcess(descriptor, descriptor, stop)


def _spawn(with_addons: bool) -> tuple[socket.socket, Callable[[], None]]:
    launcher_end, proxy_end = socket.socketpair()
    with proxy_end:
        arguments = [*python_arguments(_SERVE), str(proxy_end.fileno()), "addons" * with_addons]
        return launcher_end, fork.start(None, arguments, [proxy_end.fileno()])


def _from_fork_server() -> tuple[socket.socket, Callable[[], None]] | None:
    if not fork_server:
        return None
    launcher_end, proxy_end = socket.socketpair()
    with suppress(OSError, ValueError):  # The server may have exited since this run began.
        with proxy_end:
            socket.send_fds(fork_server, [b"."], [proxy_end.fileno()])
        if readable([launcher_end.fileno()], _FORK_TIMEOUT_SECONDS):
            # The proxy waits for its descriptors, so this pid cannot have been reused yet.
            process = PidFd(int(launcher_end.recv(16)))
            return launcher_end, process.kill
    launcher_end.close()
    return None


def fork_on_request(requests: socket.socket, serve: Callable[[int, bool], object]) -> None:
    """The fork server's side. It has seen nothing of any run, so neither has the new proxy."""
    for control in socket.recv_fds(requests, 1, 1)[1]:
        with socket.socket(fileno=control) as connection, suppress(OSError):
            connection.send(b"%d" % fork.detached(partial(serve, control, False), [control]))


class ControlClient:
    """Whichever thread waits for a reply reads the channel meanwhile, so none depends on the event loop."""

    def __init__(self, process: ProxyProcess, on_message: Callable[[Message], None]) -> None:
        self.process, self._on_message = process, on_message
        self.descriptor = process.read_fd
        self.alive = True
        self._channel = Channel(process.read_fd, process.write_fd)
        self._outbox = Outbox(process.write_fd)
        self._read_lock = threading.RLock()
        self._serial = 0

    def send(self, op: str, /, **fields: object) -> None:
        self._outbox.send(op, fields)

    def call(self, op: str, /, **fields: object) -> Message | None:
        """Send a message and wait for its reply. Returns None if the proxy has gone."""
        with self._read_lock:
            self._serial += 1
            self.send(op, serial=self._serial, **fields)
            deadline = time.monotonic() + _TIMEOUT_SECONDS
            while self.alive and (left := deadline - time.monotonic()) > 0:
                for message in self.read(left):
                    if message.get("serial") == self._serial:
                        return message
            self.fail("it stopped answering")
            return None

    def read(self, timeout: float = 0) -> list[Message]:
        with self._read_lock:
            try:
                messages = self._channel.receive(timeout) if self.alive else []
            except EOFError:
                self.fail("its process ended")
                return []
            for message in messages:
                try:
                    if message["op"] == "failed":
                        self.fail(str(message["error"])[:2000])
                    elif self.alive:
                        self._on_message(message)
                except (KeyError, TypeError, ValueError, AttributeError):  # It may have been taken over.
                    self.fail("it sent a malformed message")
            return messages

    def close(self) -> None:
        """Let the proxy write its last events, then end it."""
        with self._read_lock:
            if self.alive:
                self.call("stop")
            self.alive = False
            self._outbox.close()
            self._channel.close()
            self.process.stop()

    def fail(self, error: str) -> None:
        if self.alive:
            self.alive = False
            self.process.stop()
            self._on_message({"op": "failed", "error": error})
