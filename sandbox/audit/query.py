"""Choosing events, and joining each request to its outcome."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache

from sandbox.audit.reader import Event, text

TYPES = (
    *("start", "command", "end", "guard", "network", "outcome"),
    *("model", "tool", "permission", "tool_result"),
)
_WINDOW = 10_000  # How many events may wait behind a request for its outcome.
_OUTCOME = ("address", "status", "sent", "received", "duration", "error")


@dataclass(frozen=True)
class Query:
    """Within one field any value will do, and every field must hold. Times are in the record's spelling."""

    hosts: tuple[tuple[str, int | None], ...] = ()  # A glob, and perhaps a port.
    verdicts: frozenset[str] = frozenset()
    methods: frozenset[str] = frozenset()
    types: frozenset[str] = frozenset()
    since: str = ""
    until: str = ""

    @property
    def about_requests(self) -> bool:
        return bool(self.hosts or self.verdicts or self.methods)

    def matches(self, event: Event) -> bool:
        """Whether the event's own fields hold, its type apart."""
        if event["time"] < self.since or (self.until and event["time"] > self.until):
            return False
        if self.verdicts and text(event.get("verdict")) not in self.verdicts:
            return False
        if self.methods and text(event.get("method")).upper() not in self.methods:
            return False
        if not self.hosts:
            return True
        ports = _ports(self.hosts, text(event.get("host"))[:256])
        return None in ports or event.get("port") in ports


@lru_cache(4096)
def _ports(hosts: tuple[tuple[str, int | None], ...], host: str) -> tuple[int | None, ...]:
    return tuple(port for glob, port in hosts if host and fnmatchcase(host.lower().strip("[]"), glob))


def expects_outcome(event: Event) -> bool:
    return event["type"] == "network" and event.get("verdict") == "allow" and event.get("protocol") != "dns"


def request_id(event: Event) -> object:
    id = event.get("id")
    return id if isinstance(id, int | str) else None


class Lines:
    """The chosen lines of one record, as they were written."""

    def __init__(self, query: Query) -> None:
        self._query = query
        self._open: set[object] = set()

    def choose(self, events: Iterable[tuple[Event, bytes]]) -> Iterator[tuple[Event, bytes]]:
        query, types = self._query, self._query.types
        # An outcome names no host, verdict or method: it is chosen by its request's.
        by_request = query.about_requests and "outcome" in types
        for event, line in events:
            if by_request and event["type"] == "outcome":
                if request_id(event) in self._open:
                    self._open.remove(request_id(event))
                    yield event, line
            elif query.matches(event):
                if by_request and expects_outcome(event):
                    self._open.add(request_id(event))
                if not types or event["type"] in types:
                    yield event, line


class Rows:
    """The chosen events of one record, in order, with each outcome's fields added to its request.

    An outcome that comes after its request has been given out is a row of its own, with the request's fields.
    """

    def __init__(self, query: Query) -> None:
        self._query = query
        self._waiting: dict[object, Event] = {}
        self._given: dict[object, Event] = {}

    def choose(self, events: Iterable[tuple[Event, bytes]]) -> Iterator[Event]:
        query, waiting = self._query, self._waiting
        types = query.types | {"network"} if "outcome" in query.types else query.types
        queue: deque[Event] = deque()
        for event, _ in events:
            if event["type"] == "outcome":
                if request := waiting.pop(request_id(event), None):
                    request.update((name, event[name]) for name in _OUTCOME if name in event)
                elif request := self._given.pop(request_id(event), None):
                    queue.append(request | {"count": None} | event)
            elif (not types or event["type"] in types) and query.matches(event):
                queue.append(event)
                if expects_outcome(event):
                    waiting[request_id(event)] = event
            while queue and (len(queue) > _WINDOW or waiting.get(request_id(queue[0])) is not queue[0]):
                yield self._give(queue.popleft())
        yield from map(self._give, queue)

    def _give(self, event: Event) -> Event:
        if self._waiting and self._waiting.get(id := request_id(event)) is event:
            self._given[id] = self._waiting.pop(id)
            if len(self._given) > _WINDOW:
                del self._given[next(iter(self._given))]
        return event
