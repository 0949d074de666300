"""Shows on stderr that a slow step is going on. It is off unless the command line turns it on."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Self

from sandbox.util.text import say

_DELAY_SECONDS, _REDRAW_SECONDS, _LOG_SECONDS = 0.5, 0.2, 5.0
_enabled = ContextVar("progress", default=False)


@contextmanager
def showing(enabled: bool = True) -> Iterator[None]:
    token = _enabled.set(enabled)
    try:
        yield
    finally:
        _enabled.reset(token)


def is_enabled() -> bool:
    return _enabled.get()


class FileCounter:
    """A count of files: one line that is redrawn on a terminal, or else a line every few seconds."""

    def __init__(self, action: str, total: int = 0, unit: str = "files") -> None:
        self._action, self._total, self._unit, self._done = action, total, unit, 0
        self.measure: Callable[[], int] = lambda: self._done  # Replace it for work that is not in items.
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._report, daemon=True)

    def __enter__(self) -> Self:
        if _enabled.get():
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        if self._thread.is_alive():
            self._thread.join()

    def counting[T](self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            yield item
            self._done += 1

    def _text(self) -> str:
        total = f" of {self._total:,}" if self._total else ""
        return f"{self._action}: {self.measure():,}{total} {self._unit}"

    def _report(self) -> None:
        if not os.isatty(2) or os.environ.get("TERM") == "dumb":
            while not self._ended.wait(_LOG_SECONDS):
                say(self._text())
        elif not self._ended.wait(_DELAY_SECONDS):
            with suppress(OSError):
                while not self._ended.is_set():
                    print(f"\rsandbox: {self._text()}\x1b[K", end="", file=sys.stderr, flush=True)
                    self._ended.wait(_REDRAW_SECONDS)
                print("\r\x1b[K", end="", file=sys.stderr, flush=True)
