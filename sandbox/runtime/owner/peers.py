"""The owner's end of a client's connection."""

import os
import socket
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress

from sandbox.egress.channel import flush
from sandbox.runtime import protocol
from sandbox.runtime.protocol import Message
from sandbox.util.eventloop import EventLoop

_CONGESTED_BYTES = 1 << 18
_MAX_UNSENT_BYTES = 64 << 20  # Output stops long before this, so only a client that reads nothing gets here.
_LAST_WRITE_SECONDS = 2


class Peer:
    """A client in the owner's own process. `deliver` takes each message in the event loop's thread."""

    is_congested = False  # Whether it is behind with its reading.

    def __init__(self, deliver: Callable[[Message], object]) -> None:
        self.send = deliver
        self.is_open = True
        self.blocked_mark = 0  # The refusals before this one are none of its business.
        self.leases: dict[
            int, ExitStack
        ] = {}  # What its requests hold until they are released, or it leaves.
        self.descriptors = deque[int]()  # Passed with its requests, and not yet used.

    def close(self) -> None:
        self.is_open = False


class StreamPeer(Peer):
    """A client on a socket. No call but `close` blocks, so a client that is stuck holds up no other."""

    def __init__(
        self,
        loop: EventLoop,
        connection: socket.socket,
        on_message: Callable[[Peer, Message], object],
        on_drained: Callable[[], object],
        on_left: Callable[[Peer], object],
    ) -> None:
        super().__init__(self._send)
        self.on_message, self.sender = on_message, 0  # The pid that wrote the last bytes, with SO_PASSCRED.
        self._loop, self._socket, self._on_drained, self._on_left = loop, connection, on_drained, on_left
        self._write_fd = os.dup(connection.fileno())  # The loop watches a descriptor for one thing.
        self._frames, self._unsent = protocol.MessageReader(), bytearray()
        connection.setblocking(False)
        loop.on_readable(connection.fileno(), self._read)

    def close(self) -> None:
        if self._unsent:
            with suppress(OSError):
                self._socket.settimeout(_LAST_WRITE_SECONDS)
                self._socket.sendall(self._unsent)
        self._release()

    def drop(self) -> None:
        if self.is_open:
            self._release()
            self._loop.soon(lambda: self._on_left(self))

    def _release(self) -> None:
        if self.is_open:
            self.is_open = self.is_congested = False
            self._unsent.clear()
            for descriptor in (self._write_fd, self._socket.detach(), *self.descriptors):
                self._loop.forget(descriptor)
                os.close(descriptor)
            self.descriptors.clear()

    def _read(self) -> None:
        try:
            data, ancillary, _, _ = self._socket.recvmsg(1 << 18, 256)
        except BlockingIOError:
            return
        except OSError:
            data, ancillary = b"", []
        for _, kind, packed in ancillary:
            numbers = memoryview(packed).cast("i").tolist()
            if kind == socket.SCM_RIGHTS:
                self.descriptors += numbers
                for descriptor in numbers:
                    os.set_inheritable(descriptor, False)
            else:
                self.sender = numbers[0]
        try:
            messages = list(self._frames.feed(data))
        except ValueError:
            data, messages = b"", []
        for message in messages:
            if self.is_open:
                self.on_message(self, message)
        if not data:
            self.drop()

    def _send(self, message: Message) -> None:
        if self.is_open:
            was_waiting = bool(self._unsent)
            self._unsent += protocol.encode(message)
            if len(self._unsent) > _MAX_UNSENT_BYTES:
                self.drop()
            elif not was_waiting and not flush(self._socket, self._unsent):
                self._loop.on_writable(self._write_fd, self._on_writable)
            self.is_congested |= len(self._unsent) > _CONGESTED_BYTES

    def _on_writable(self) -> None:
        if flush(self._socket, self._unsent):
            self._loop.forget(self._write_fd)
            if self.is_congested:
                self.is_congested = False
                self._on_drained()
