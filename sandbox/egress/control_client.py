"""Starts a proxy process, and talks to it over the control channel."""

import os
import socket
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from sandbox.egress.channel import Channel, Message
from sandbox.util import fork, paths
from sandbox.util.imports import python_arguments

# The proxy's `serve(read_fd, write_fd)`, put here by `proxy.preload` in a process that has loaded it.
preloaded_serve: Callable[[int, int], None] | None = None
_SERVE = f"from {paths.PROXY_PACKAGE}.main import serve; serve(*[int(sys.argv[1])] * 2)"
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class ProxyProcess:
    """A proxy that has been started. Its descriptors now belong to the `ControlClient`."""

    read_fd: int
    write_fd: int
    stop: Callable[[], None]
    # Maps a port of the proxy's to the port on the host's loopback that leads to it.
    host_port: Callable[[int], int] = int


def start_proxy(keep: Collection[int]) -> ProxyProcess:
    """Start a proxy that inherits the descriptors in `keep`."""
    launcher_end, proxy_end = socket.socketpair()
    with launcher_end, proxy_end:
        serve, control = preloaded_serve, proxy_end.fileno()
        arguments = [*python_arguments(_SERVE), str(control)]
        stop = fork.start((lambda: serve(control, control)) if serve else None, arguments, [control, *keep])
        descriptor = os.dup(launcher_end.fileno())
    return ProxyProcess(descriptor, descriptor, stop)


class ControlClient:
    """Whichever thread waits for a reply reads the channel meanwhile, so none depends on the event loop."""

    def __init__(self, process: ProxyProcess, on_message: Callable[[Message], None]) -> None:
        self.process, self._on_message = process, on_message
        self.descriptor = process.read_fd
        self.alive = True
        self._channel = Channel(process.read_fd, process.write_fd)
        self._read_lock = threading.RLock()
        self._serial = 0

    def send(self, op: str, /, **fields: object) -> None:
        with suppress(OSError):  # The reader learns of the end, and reports it.
            self._channel.send(op, **fields)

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
            self._fail("it stopped answering")
            return None

    def read(self, timeout: float = 0) -> list[Message]:
        with self._read_lock:
            try:
                messages = self._channel.receive(timeout) if self.alive else []
            except EOFError:
                self._fail("its process ended")
                return []
            for message in messages:
                if message["op"] == "failed":
                    self._fail(message["error"])
                else:
                    self._on_message(message)
            return messages

    def close(self) -> None:
        """Let the proxy write its last events, then end it."""
        with self._read_lock:
            if self.alive:
                self.call("stop")
            self.alive = False
            self._channel.close()
            self.process.stop()

    def _fail(self, error: str) -> None:
        if self.alive:
            self.alive = False
            self.process.stop()
            self._on_message({"op": "failed", "error": error})
