"""Carrying bytes from one descriptor to another without ever holding up the reactor."""

import os
import select
import stat
from collections.abc import Callable
from contextlib import suppress

from sandbox.util.eventloop import EventLoop

_CHUNK = 1 << 17


class Relay:
    """It closes neither end, and calls `ended` when the source is dry or the sink is gone."""

    def __init__(
        self,
        loop: EventLoop,
        source: int,
        sink: int,
        ended: Callable[[], object],
        tap: Callable[[bytes], object] = len,
    ) -> None:
        self._loop, self._source, self._ended, self._tap = loop, source, ended, tap
        self._sink = sink
        # The user's descriptors must stay blocking, since others share them. This much fits once one is ready.
        never_waits = stat.S_ISREG(os.fstat(sink).st_mode) or not os.get_blocking(sink)
        self._piece = _CHUNK if never_waits else select.PIPE_BUF
        self.pending = memoryview(b"")
        self.error: OSError | None = None  # Why the sink refused bytes.
        self._waiting_on: int | None = None
        self._over = False
        self.resume()

    def pause(self) -> None:
        if self._waiting_on is not None:
            self._loop.forget(self._waiting_on)
            self._waiting_on = None

    def resume(self) -> None:
        wanted = self._sink if self.pending else self._source
        if not self._over and wanted != self._waiting_on:
            self.pause()
            self._waiting_on = wanted
            if self.pending:
                self._loop.on_writable(wanted, self._write)
            else:
                self._loop.on_readable(wanted, self._read)

    def stop(self) -> None:
        self.pause()
        self._over = True

    def drain(self) -> None:
        """Pass on what the source holds now, however long the sink takes."""
        self.pause()
        while not self._over and (self.pending or self._take()):
            try:
                self._put(len(self.pending))
            except BlockingIOError:
                select.select([], [self._sink], [])

    def _read(self) -> None:
        if self._take():
            self.resume()

    def _write(self) -> None:
        with suppress(BlockingIOError):
            self._put(self._piece)
        self.resume()

    def _take(self) -> bool:
        try:
            data = os.read(self._source, _CHUNK)
        except BlockingIOError:
            return False
        except OSError:  # A terminal that has been hung up.
            data = b""
        self.pending = memoryview(data)
        if data:
            self._tap(data)
        else:
            self._end()
        return bool(data)

    def _put(self, most: int) -> None:
        try:
            self.pending = self.pending[os.write(self._sink, self.pending[:most]) :]
        except BlockingIOError:
            raise
        except OSError as error:
            self.error = error
            self._end()

    def _end(self) -> None:
        self.stop()
        self._ended()
