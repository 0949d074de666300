"""Copies bytes from one descriptor to another without blocking the event loop."""

import os
import select
import stat
from collections.abc import Callable
from contextlib import suppress

from sandbox.util.eventloop import EventLoop

_CHUNK_BYTES = 1 << 17


class Relay:
    """Calls `on_data` with each chunk, and `on_end` at end of file or when the sink fails. It closes neither end."""

    def __init__(
        self,
        loop: EventLoop,
        source: int,
        sink: int,
        on_end: Callable[[], object],
        on_data: Callable[[bytes], object] = len,
    ) -> None:
        self._loop, self._source, self._on_end, self._on_data = loop, source, on_end, on_data
        self._sink = sink
        # The user's descriptors must stay in blocking mode, since other processes share them. Once such a
        # descriptor is writable, a write of PIPE_BUF bytes does not block.
        never_blocks = stat.S_ISREG(os.fstat(sink).st_mode) or not os.get_blocking(sink)
        self._write_size = _CHUNK_BYTES if never_blocks else select.PIPE_BUF
        self.pending = memoryview(b"")
        self.error: OSError | None = None  # Why a write to the sink failed.
        self._waiting_on: int | None = None
        self._stopped = False
        self.resume()

    def pause(self) -> None:
        if self._waiting_on is not None:
            self._loop.forget(self._waiting_on)
            self._waiting_on = None

    def resume(self) -> None:
        wanted = self._sink if self.pending else self._source
        if not self._stopped and wanted != self._waiting_on:
            self.pause()
            self._waiting_on = wanted
            if self.pending:
                self._loop.on_writable(wanted, self._on_writable)
            else:
                self._loop.on_readable(wanted, self._on_readable)

    def stop(self) -> None:
        self.pause()
        self._stopped = True

    def drain(self) -> None:
        """Pass on what the source holds now, however long the sink takes."""
        self.pause()
        while not self._stopped and (self.pending or self._fill()):
            try:
                self._write_pending(len(self.pending))
            except BlockingIOError:
                select.select([], [self._sink], [])

    def _on_readable(self) -> None:
        if self._fill():
            self.resume()

    def _on_writable(self) -> None:
        with suppress(BlockingIOError):
            self._write_pending(self._write_size)
        self.resume()

    def _fill(self) -> bool:
        try:
            data = os.read(self._source, _CHUNK_BYTES)
        except BlockingIOError:
            return False
        except OSError:  # A terminal that has been hung up.
            data = b""
        self.pending = memoryview(data)
        if data:
            self._on_data(data)
        else:
            self._end()
        return bool(data)

    def _write_pending(self, max_bytes: int) -> None:
        try:
            self.pending = self.pending[os.write(self._sink, self.pending[:max_bytes]) :]
        except BlockingIOError:
            raise
        except OSError as error:
            self.error = error
            self._end()

    def _end(self) -> None:
        self.stop()
        self._on_end()
