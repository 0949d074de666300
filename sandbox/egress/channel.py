"""The control channel between a launcher and its proxy: one JSON object a line, over any byte stream.

To the proxy: `settings` (first), `sync`, `answer`, `attribute`, `open_door`, `close_door`, `recorded`.
From it: `reply` (to each message that has a `serial`), `question`, `record`, `failed`.
"""

import json
import os
import select
import threading
from typing import Any

Message = dict[str, Any]
_LONGEST = 32 << 20


class Channel:
    def __init__(self, reading: int, writing: int) -> None:
        self.reading, self._writing = reading, writing
        self._partial = b""
        self._sending = threading.Lock()

    def send(self, op: str, /, **fields: object) -> None:
        """Any thread may send. Raises OSError once the other end has gone."""
        line = memoryview(json.dumps({"op": op, **fields}).encode() + b"\n")
        with self._sending:
            while line:
                line = line[os.write(self._writing, line) :]

    def receive(self, timeout: float | None) -> list[Message]:
        """The whole messages that one read gives. Raises EOFError once the other end has gone."""
        if not readable([self.reading], timeout):
            return []
        try:
            data = os.read(self.reading, 1 << 18)
            if not data or len(self._partial) > _LONGEST:
                raise EOFError
            *lines, self._partial = (self._partial + data).split(b"\n")
            return [{"op": message["op"], **message} for message in map(json.loads, lines)]
        except (OSError, ValueError, TypeError, KeyError, RecursionError):
            raise EOFError from None

    def close(self) -> None:
        with self._sending:
            for descriptor in {self.reading, self._writing} - {-1}:
                os.close(descriptor)
            self.reading = self._writing = -1


def readable(descriptors: list[int], timeout: float | None = 0) -> bool:
    poll = select.poll()  # Unlike `select`, this takes descriptors above 1023.
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(None if timeout is None else max(timeout, 0) * 1000))
