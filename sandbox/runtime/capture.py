"""Keeping the start and the end of a stream that may be endless."""


class Capture:
    def __init__(self, most: int) -> None:
        self._most = most
        self._head, self._tail = bytearray(), bytearray()
        self._total = 0
        self.ever_cut = False

    def __bool__(self) -> bool:
        return self._total > 0

    def add(self, data: bytes) -> None:
        room = max(0, self._most // 2 - len(self._head))
        self._head += data[:room]
        self._tail += data[room:]
        self._total += len(data)
        if self._total > self._most:
            self.ever_cut = True
            del self._tail[: max(0, len(self._head) + len(self._tail) - self._most)]

    def value(self) -> bytes:
        cut = self._total - len(self._head) - len(self._tail)
        return b"".join((self._head, f"\n[{cut:,} bytes cut]\n".encode() if cut else b"", self._tail))

    def take(self) -> bytes:
        value = self.value()
        self._head, self._tail, self._total = bytearray(), bytearray(), 0
        return value
