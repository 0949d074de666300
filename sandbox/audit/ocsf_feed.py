"""OCSF events for a collector, made while the audit log grows.

They are those of `logs --format ocsf`, in which a request and its outcome are one event. A request that stays open
is also announced by an earlier event with an id of its own. So no id ever stands for two different events, wherever
sending stops and starts again.
"""

import json
import time
from collections.abc import Iterable
from typing import Any

from sandbox.audit import reader, times
from sandbox.audit.messages import Message
from sandbox.audit.ocsf import Exporter
from sandbox.audit.query import Query, RowFilter, expects_outcome
from sandbox.audit.reader import Event

_ANNOUNCE_AFTER_MILLISECONDS = 2000
_MAX_OPEN_REQUESTS = 100_000


class OcsfFeed:
    def __init__(self, machine: str, delivered: Iterable[list[bytes]]) -> None:
        """`delivered` has the log's earlier lines, which say who ran it and which requests are open."""
        self._machine, self._exporter = machine, Exporter()
        self._open: dict[str, Event] = {}
        self._unannounced: dict[str, Event] = {}
        for lines in delivered:
            self._complete(lines)

    def take(self, lines: list[bytes]) -> list[Message]:
        return self._messages(self._complete(lines))

    def overdue(self) -> list[Message]:
        now = time.time() * 1000
        due = [
            id
            for id, request in self._unannounced.items()
            if abs(now - times.milliseconds(request["time"])) >= _ANNOUNCE_AFTER_MILLISECONDS
        ]
        return self._messages([[self._unannounced.pop(id)] for id in due], "-open")

    def finish(self) -> list[Message]:
        return self._messages([[self._close(id)] for id in list(self._open)])

    def _complete(self, lines: list[bytes]) -> list[list[Event]]:
        """Group the events that wait for nothing more: a request with its outcome, or any other event alone."""
        groups = []
        parsed = ((event, line) for line in lines if (event := reader.parse(line)))
        for event, _ in self._exporter.track_start(parsed):
            id = reader.text(event.get("id"))
            if event["type"] == "outcome":
                groups += [[self._close(id), event]] if id in self._open else []
            elif expects_outcome(event):
                if id in self._open or len(self._open) >= _MAX_OPEN_REQUESTS:
                    groups.append([self._close(id if id in self._open else next(iter(self._open)))])
                self._open[id] = self._unannounced[id] = event
            else:
                groups.append([event])
        return groups

    def _close(self, id: str) -> Event:
        self._unannounced.pop(id, None)
        return self._open.pop(id)

    def _messages(self, groups: list[list[Event]], id_suffix: str = "") -> list[Message]:
        rows = RowFilter(Query()).select((event, b"") for group in groups for event in group)
        return [
            Message(_encode(exported, id_suffix), row, self._machine)
            for row in rows
            for exported in self._exporter.export([row])
        ]


def _encode(exported: dict[str, Any], id_suffix: str) -> bytes:
    exported["metadata"]["uid"] += id_suffix
    return json.dumps(exported, separators=(",", ":")).encode()
