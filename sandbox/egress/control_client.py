"""A launcher's hold on a running proxy: how one is started, and the conversation with it."""

import os
import socket
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from sandbox.egress.channel import Channel, Message
from sandbox.util import fork, paths

# The proxy's `serve(reading, writing)`, put here by `proxy.preload` in a process that has loaded it.
preloaded: Callable[[int, int], None] | None = None
_BOOT = (
    "import sys; sys.path.append(sys.argv[1]); "
    f"from {paths.PROXY_PACKAGE}.main import serve; serve(*[int(sys.argv[2])] * 2)"
)
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class ProxyProcess:
    """A proxy that has been started. Its descriptors now belong to the link."""

    reading: int
    writing: int
    end: Callable[[], None]
    host_port: Callable[[int], int] = int  # The port on the host's loopback that leads to one of the proxy's.


def start_child(keep: Collection[int]) -> ProxyProcess:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        serve, control = preloaded, theirs.fileno()
        arguments = ["-c", _BOOT, paths.import_root(), str(control)]
        end = fork.start((lambda: serve(control, control)) if serve else None, arguments, [control, *keep])
        descriptor = os.dup(ours.fileno())
    return ProxyProcess(descriptor, descriptor, end)


class ControlClient:
    """Whichever thread waits for a reply reads the channel meanwhile, so none depends on the reactor."""

    def __init__(self, started: ProxyProcess, handle: Callable[[Message], None]) -> None:
        self.started, self._handle = started, handle
        self.descriptor = started.reading
        self.alive = True
        self._channel = Channel(started.reading, started.writing)
        self._reading = threading.RLock()
        self._serial = 0

    def send(self, op: str, /, **fields: object) -> None:
        with suppress(OSError):  # The reader learns of the end, and reports it.
            self._channel.send(op, **fields)

    def call(self, op: str, /, **fields: object) -> Message | None:
        """Send a message and wait for its reply. There is none if the proxy has gone."""
        with self._reading:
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
        with self._reading:
            try:
                messages = self._channel.receive(timeout) if self.alive else []
            except EOFError:
                self._fail("its process ended")
                return []
            for message in messages:
                if message["op"] == "failed":
                    self._fail(message["error"])
                else:
                    self._handle(message)
            return messages

    def close(self) -> None:
        """Let the proxy finish its part of the record, then end it."""
        with self._reading:
            if self.alive:
                self.call("stop")
            self.alive = False
            self._channel.close()
            self.started.end()

    def _fail(self, error: str) -> None:
        if self.alive:
            self.alive = False
            self.started.end()
            self._handle({"op": "failed", "error": error})
