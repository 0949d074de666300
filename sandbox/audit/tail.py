"""Reading records once, or as they grow."""

import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from sandbox.audit import run_state, sources
from sandbox.audit.reader import Event, Reader
from sandbox.util.text import pluralize, say

Events = Iterator[tuple[Event, bytes]]
_PAUSE = 0.1


class Search:
    """Passes events to `show`, which is made anew for each record, since request ids are the record's own."""

    def __init__(self, find: Callable[[], list[Path]], show: Callable[[], Callable[[Events], None]]) -> None:
        self._find, self._show = find, show
        self._ended: set[Path] = set()
        self.damaged = False

    def once(self) -> None:
        for source in sources.in_order(self._find()):
            self._read(Reader(source.path), self._show(), growing=False)

    def follow(self, *, forever: bool) -> None:
        """Go on until the runs have ended, or `forever`, taking up each new record."""
        known: set[Path] = set()
        growing: dict[Reader, Callable[[Events], None]] = {}
        look_again = 0.0
        while True:
            if (forever or not known) and (began := time.monotonic()) >= look_again:
                new = [path for path in self._find() if path not in known and _has_a_line(path)]
                known.update(new)
                growing |= {Reader(source.path): self._show() for source in sources.in_order(new)}
                look_again = began + 20 * (time.monotonic() - began)  # A large folder is listed less often.
            for reader, show in list(growing.items()):
                dead = sources.is_own(reader.path) and not run_state.is_live(reader.path.stem)
                self._read(reader, show, growing=not dead)
                if dead or reader.path in self._ended or not reader.path.exists():
                    del growing[reader]
            sys.stdout.flush()
            if not growing and not forever:
                return
            time.sleep(_PAUSE)

    def _read(self, reader: Reader, show: Callable[[Events], None], *, growing: bool) -> None:
        if not reader.path.exists():
            return  # It was pruned just now.
        events = reader.events(growing=growing)
        show(self._watched(events, reader.path) if growing else events)
        if reader.damaged:
            say(f"passed over {pluralize(reader.damaged, 'damaged line')} in {reader.path}")
            self.damaged, reader.damaged = True, 0

    def _watched(self, events: Events, path: Path) -> Events:
        for event, line in events:
            if event["type"] == "end":
                self._ended.add(path)
            yield event, line


def _has_a_line(path: Path) -> bool:
    return path.exists() and next(Reader(path).lines(), None) is not None
