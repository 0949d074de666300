"""A bounded buffer for a command's output, so that endless output cannot exhaust the launcher's memory."""


def cut_mark(count: int) -> bytes:
    return f"\n[{count:,} bytes cut]\n".encode()


class Capture:
    """Keeps the start and the end of a stream, `max_bytes` in all, and marks what was cut between them."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._head, self._tail = bytearray(), bytearray()
        self._total = 0
        self.truncated = False

    def __bool__(self) -> bool:
        return self._total > 0

    def add(self, data: bytes) -> None:
        room = max(0, self._max_bytes // 2 - len(self._head))
        self._head += data[:room]
        self._tail += data[room:]
        self._total += len(data)
        if self._total > self._max_bytes:
            self.truncated = True
            del self._tail[: max(0, len(self._head) + len(self._tail) - self._max_bytes)]

    def skip(self, count: int) -> None:
        """Mark where output was lost before it got here."""
        self.add(cut_mark(count))
        self.truncated = True

    def value(self) -> bytes:
        cut = self._total - len(self._head) - len(self._tail)
        return b"".join((self._head, cut_mark(cut) if cut else b"", self._tail))

    def take(self) -> bytes:
        """Return the value and empty the buffer."""
        value = self.value()
        self._head, self._tail, self._total = bytearray(), bytearray(), 0
        return value
