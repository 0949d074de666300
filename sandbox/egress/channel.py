"""The control channel between a launcher and its proxy: one JSON object a line, over any byte stream.

To the proxy: `settings` (first), `sync`, `answer`, `attribute`, `open_host_endpoint`, `close_host_endpoint`,
`listen`, `update`, `stop`, and a `result` for each of its requests that has an `id`. From it: `ready`, `failed`,
`refused`, a `reply` to each message that has a `serial`, and the requests of `proxy_requests.py`.
"""

import json
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]
_MAX_MESSAGE_BYTES = 32 << 20
_MAX_DESCRIPTORS = 200  # In one packet. Linux takes 253.


class Channel:
    def __init__(self, read_fd: int, write_fd: int) -> None:
        self.read_fd, self._write_fd = read_fd, write_fd
        self._partial = b""
        self._send_lock = threading.Lock()

    def send(self, op: str, /, **fields: object) -> None:
        """Any thread may send. Raises OSError once the other end has gone."""
        line = memoryview(encode(op, fields))
        with self._send_lock:
            while line:
                line = line[os.write(self._write_fd, line) :]

    def receive(self, timeout: float | None) -> list[Message]:
        """The complete messages after one read. Raises EOFError if the other end has gone or sent garbage."""
        if not readable([self.read_fd], timeout):
            return []
        try:
            data = os.read(self.read_fd, 1 << 18)
            if not data or len(self._partial) > _MAX_MESSAGE_BYTES:
                raise EOFError
            *lines, self._partial = (self._partial + data).split(b"\n")
            return [{"op": message["op"], **message} for message in map(json.loads, lines)]
        except (OSError, ValueError, TypeError, KeyError, RecursionError):
            raise EOFError from None

    def close(self) -> None:
        with self._send_lock:
            for descriptor in {self.read_fd, self._write_fd} - {-1}:
                os.close(descriptor)
            self.read_fd = self._write_fd = -1


class Outbox:
    """How the launcher writes to the channel's socket. It must not block, since the proxy may be waiting to write."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=os.dup(descriptor))
        # Unlike O_NONBLOCK, this leaves reads on the same socket as they are.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 0, 1000))
        self._unsent = bytearray()
        self._lock = threading.Lock()

    def send(self, op: str, fields: Message) -> None:
        """Any thread may send. If the proxy has gone, the reader learns of that and reports it."""
        with self._lock:
            is_waiting = bool(self._unsent)
            # A proxy that reads nothing is stopped at the next call.
            if len(self._unsent) < _MAX_MESSAGE_BYTES:
                self._unsent += encode(op, fields)
            if not is_waiting and not flush(self._socket, self._unsent):
                threading.Thread(target=self._flush_all, daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._socket.close()

    def _flush_all(self) -> None:
        while True:
            time.sleep(0.002)
            with self._lock:
                if flush(self._socket, self._unsent):
                    return


def flush(connection: socket.socket, unsent: bytearray) -> bool:
    """Send as much as fits without blocking, and remove it from `unsent`. Returns whether nothing is left."""
    try:
        del unsent[: connection.send(unsent)]
    except BlockingIOError:
        pass
    except OSError:  # The other end has gone. What it sent before that is still read.
        unsent.clear()
    return not unsent


def encode(op: str, fields: Message) -> bytes:
    return json.dumps({"op": op, **fields}).encode() + b"\n"


def send_descriptors(connection: socket.socket, descriptors: Sequence[int]) -> None:
    """A proxy on the host gets these before its first message."""
    for start in range(0, len(descriptors), _MAX_DESCRIPTORS):
        socket.send_fds(connection, [b"+"], descriptors[start : start + _MAX_DESCRIPTORS])
    connection.send(b".")


def receive_descriptors(connection: socket.socket) -> list[int]:
    descriptors: list[int] = []
    while (packet := socket.recv_fds(connection, 1, _MAX_DESCRIPTORS))[0] == b"+":
        descriptors += packet[1]
    return descriptors


def readable(descriptors: list[int], timeout: float | None = 0) -> bool:
    poll = select.poll()  # Unlike `select`, this takes descriptors above 1023.
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(None if timeout is None else max(timeout, 0) * 1000))
