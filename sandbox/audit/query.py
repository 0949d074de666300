"""Filter events, and join each request to its outcome."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import islice

from sandbox.audit.reader import Event, as_strings, text

TYPES = (
    *("start", "command", "end", "guard", "network", "outcome", "proxy", "addon", "capture"),
    *("policy", "checkpoint", "ceiling", "exec", "file"),
    *("model", "tool", "permission", "tool_result"),
)
RUN_GROUPS = ("user", "machine", "program", "secret", "label")
GROUPS = ("host", "call", "run", *RUN_GROUPS)
# How many events are buffered behind a request that is waiting for its outcome.
_MAX_BUFFERED_EVENTS = 10_000
_OUTCOME_FIELDS = ("address", "status", "sent", "received", "duration", "error")
MAX_HOST_LENGTH, _MAX_PROGRAM_LENGTH, _MAX_LABELS = 256, 1024, 100


@dataclass(frozen=True)
class Query:
    """A filter on events. Values within a field are ORed, and fields are ANDed. Times are log timestamps."""

    hosts: tuple[tuple[str, int | None], ...] = ()  # Each is a glob and an optional port.
    verdicts: frozenset[str] = frozenset()
    methods: frozenset[str] = frozenset()
    types: frozenset[str] = frozenset()
    # These are globs, in lower case.
    programs: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()
    users: tuple[str, ...] = ()
    machines: tuple[str, ...] = ()
    labels: tuple[tuple[str, str], ...] = ()  # Each is a key and a glob. A run needs a match for every key.
    observed: bool = False
    since: str = ""
    until: str = ""

    @property
    def filters_requests(self) -> bool:
        return bool(
            self.hosts or self.verdicts or self.methods or self.programs or self.secrets or self.observed
        )

    @property
    def row_types(self) -> frozenset[str]:
        """An outcome is part of its request's row."""
        return self.types | {"network"} if "outcome" in self.types else self.types

    def matches_run(self, start: Event) -> bool:
        return (
            any_matches(self.users, text(start.get("user")))
            and any_matches(self.machines, text(start.get("machine")))
            and self.matches_labels(labels_of(start))
        )

    def matches_labels(self, labels: Mapping[str, str]) -> bool:
        labels = {key.lower(): value for key, value in labels.items()}
        return all(
            key in labels
            and any_matches(tuple(glob for each, glob in self.labels if each == key), labels[key])
            for key, _ in self.labels
        )

    def matches_program(self, exe: str, name: str) -> bool:
        """By its path or its file's name, or by the name of the script that it runs."""
        return any_matches(self.programs, exe, exe.rpartition("/")[2], name)

    def matches_secrets(self, event: Event) -> bool:
        return not self.secrets or any_matches(
            self.secrets, *as_strings(event.get("secrets")), *as_strings(event.get("misused"))
        )

    def ports_for(self, host: str) -> tuple[int | None, ...]:
        """The ports on which a host matches. None stands for all."""
        return _matching_ports(self.hosts, host[:MAX_HOST_LENGTH])

    def matches(self, event: Event) -> bool:
        """Whether the event matches every field about events except `types`, which the caller checks."""
        if event["time"] < self.since or (self.until and event["time"] > self.until):
            return False
        if self.verdicts and text(event.get("verdict")) not in self.verdicts:
            return False
        if self.methods and text(event.get("method")).upper() not in self.methods:
            return False
        if self.programs and not self.matches_program(*program_of(event)):
            return False
        if not self.matches_secrets(event):
            return False
        if self.observed and not event.get("observed"):
            return False
        if not self.hosts:
            return True
        ports = self.ports_for(text(event.get("host")))
        return None in ports or event.get("port") in ports


def any_matches(globs: tuple[str, ...], *values: str) -> bool:
    """True if there are no globs."""
    return not globs or any(value and fnmatchcase(value.lower(), glob) for value in values for glob in globs)


def program_of(event: Event) -> tuple[str, str]:
    """The path and the name of the program that an event is about. Either may be empty."""
    process = {"exe": event.get("path")} if event["type"] == "exec" else event.get("process")
    if type(process) is not dict:
        return "", ""
    return text(process.get("exe"))[:_MAX_PROGRAM_LENGTH], text(process.get("name"))[:_MAX_PROGRAM_LENGTH]


def labels_of(start: Event) -> dict[str, str]:
    labels = islice(found.items(), _MAX_LABELS) if isinstance(found := start.get("labels"), dict) else ()
    return {key[:256]: text(value)[:256] for key, value in labels}


@lru_cache(4096)
def _matching_ports(hosts: tuple[tuple[str, int | None], ...], host: str) -> tuple[int | None, ...]:
    return tuple(port for glob, port in hosts if host and fnmatchcase(host.lower().strip("[]"), glob))


def expects_outcome(event: Event) -> bool:
    return event["type"] == "network" and event.get("verdict") == "allow" and event.get("protocol") != "dns"


def request_id(event: Event) -> object:
    id = event.get("id")
    return id if isinstance(id, int | str) else None


class LineFilter:
    """Selects the matching lines of one audit log, unchanged."""

    def __init__(self, query: Query) -> None:
        self._query = query
        self._matched_requests: set[object] = set()

    def select(self, events: Iterable[tuple[Event, bytes]]) -> Iterator[tuple[Event, bytes]]:
        query, types = self._query, self._query.types
        # An outcome names no host, verdict or method: it matches if its request did.
        by_request = query.filters_requests and "outcome" in types
        for event, line in events:
            if by_request and event["type"] == "outcome":
                if request_id(event) in self._matched_requests:
                    self._matched_requests.remove(request_id(event))
                    yield event, line
                elif query.secrets and query.matches(event):
                    yield event, line
            elif query.matches(event):
                if by_request and expects_outcome(event):
                    self._matched_requests.add(request_id(event))
                if not types or event["type"] in types:
                    yield event, line


class RowFilter:
    """Selects the matching events of one audit log, in order, with each outcome merged into its request.

    An outcome that arrives after its request was yielded becomes a row of its own, with the request's fields.
    Checkpoints are left out unless they are asked for.
    """

    def __init__(self, query: Query) -> None:
        # A placeholder in a body is named only by the outcome, so secrets are matched last.
        self._query, self._matches_secrets = replace(query, secrets=()), query.matches_secrets
        self._waiting: dict[object, Event] = {}
        self._yielded: dict[object, Event] = {}

    def select(self, events: Iterable[tuple[Event, bytes]]) -> Iterator[Event]:
        return filter(self._matches_secrets, self._merged(events))

    def _merged(self, events: Iterable[tuple[Event, bytes]]) -> Iterator[Event]:
        query, waiting = self._query, self._waiting
        types = query.row_types
        queue: deque[Event] = deque()
        for event, _ in events:
            if event["type"] == "outcome":
                if request := waiting.pop(request_id(event), None):
                    request.update((name, event[name]) for name in _OUTCOME_FIELDS if name in event)
                    if misused := as_strings(event.get("misused")):
                        request["misused"] = sorted({*as_strings(request.get("misused")), *misused})
                elif request := self._yielded.pop(request_id(event), None):
                    queue.append(request | {"count": None} | event)
            elif (event["type"] in types if types else event["type"] != "checkpoint") and query.matches(
                event
            ):
                queue.append(event)
                if expects_outcome(event):
                    waiting[request_id(event)] = event
            while queue and (
                len(queue) > _MAX_BUFFERED_EVENTS or waiting.get(request_id(queue[0])) is not queue[0]
            ):
                yield self._mark_yielded(queue.popleft())
        yield from map(self._mark_yielded, queue)

    def _mark_yielded(self, event: Event) -> Event:
        if self._waiting and self._waiting.get(id := request_id(event)) is event:
            self._yielded[id] = self._waiting.pop(id)
            if len(self._yielded) > _MAX_BUFFERED_EVENTS:
                del self._yielded[next(iter(self._yielded))]
        return event
