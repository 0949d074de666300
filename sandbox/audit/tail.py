"""Read audit logs once, or follow them as they grow, like `tail -f`."""

import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from sandbox.audit import run_state, sources
from sandbox.audit.reader import Event, Reader
from sandbox.util.text import pluralize, say

Events = Iterator[tuple[Event, bytes]]
_Consumer = Callable[[Events], None]
_POLL_SECONDS = 0.1


class LogScanner:
    """Feeds the events of the logs that `find_logs` returns to a consumer.

    Request ids are unique only within a log, so `new_consumer` is called once for each.
    """

    def __init__(self, find_logs: Callable[[], list[Path]], new_consumer: Callable[[], _Consumer]) -> None:
        self._find_logs, self._new_consumer = find_logs, new_consumer
        self._ended: set[Path] = set()
        self.damaged = False

    def once(self) -> None:
        for source in sources.in_order(self._find_logs()):
            self._read(Reader(source.path), self._new_consumer(), growing=False)

    def follow(self, *, forever: bool) -> None:
        """Follow the logs until their runs have ended. With `forever`, also follow each new log."""
        known: set[Path] = set()
        growing: dict[Reader, _Consumer] = {}
        next_listing = 0.0
        while True:
            if (forever or not known) and (started := time.monotonic()) >= next_listing:
                new = [path for path in self._find_logs() if path not in known and _has_a_line(path)]
                known.update(new)
                growing |= {Reader(source.path): self._new_consumer() for source in sources.in_order(new)}
                # Listing takes at most a twentieth of the time, so a large folder is listed less often.
                next_listing = started + 20 * (time.monotonic() - started)
            for reader, consume in list(growing.items()):
                run_ended = sources.is_own(reader.path) and not run_state.is_live(reader.path.stem)
                self._read(reader, consume, growing=not run_ended)
                if run_ended or reader.path in self._ended or not reader.path.exists():
                    del growing[reader]
            sys.stdout.flush()
            if not growing and not forever:
                return
            time.sleep(_POLL_SECONDS)

    def _read(self, reader: Reader, consume: _Consumer, *, growing: bool) -> None:
        if not reader.path.exists():
            return  # It was pruned after it was listed.
        events = reader.events(growing=growing)
        consume(self._note_end(events, reader.path) if growing else events)
        if reader.damaged_lines:
            say(f"passed over {pluralize(reader.damaged_lines, 'damaged line')} in {reader.path}")
            self.damaged, reader.damaged_lines = True, 0

    def _note_end(self, events: Events, path: Path) -> Events:
        for event, line in events:
            if event["type"] == "end":
                self._ended.add(path)
            yield event, line


def _has_a_line(path: Path) -> bool:
    return path.exists() and next(Reader(path).lines(), None) is not None
