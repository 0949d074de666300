"""A job's recent output, kept by offset so that each reader can go at its own pace."""

from collections import deque

_MAX_BYTES = 1 << 18
_MAX_CHUNKS = 2000
_JOIN_BELOW_BYTES = 1 << 12


class RecentOutput:
    """All streams share one offset, which keeps their order. The latest chunk is always kept."""

    def __init__(self) -> None:
        self.start = self.end = 0
        self._chunks = deque[tuple[int, bytes]]()

    def add(self, stream: int, data: bytes) -> None:
        self.end += len(data)
        if self._chunks and self._chunks[-1][0] == stream and len(self._chunks[-1][1]) < _JOIN_BELOW_BYTES:
            data = self._chunks.pop()[1] + data
        self._chunks.append((stream, data))
        while len(self._chunks) > 1 and (
            self.end - self.start > _MAX_BYTES or len(self._chunks) > _MAX_CHUNKS
        ):
            self.start += len(self._chunks.popleft()[1])

    def since(self, offset: int) -> list[tuple[int, bytes]]:
        """Each stream and its data, from `offset` or else from the oldest that is kept."""
        found, missing = [], self.end - offset
        for stream, data in reversed(self._chunks):
            if missing <= 0:
                break
            found.append((stream, data[-missing:]))
            missing -= len(data)
        return found[::-1]
