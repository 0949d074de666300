"""Total the requests and bytes by host, by tool call or by run."""

from collections.abc import Iterable
from dataclasses import dataclass

from sandbox.audit.query import Query, request_id
from sandbox.audit.reader import Event, as_int, text


@dataclass(slots=True)
class Total:
    first_seen: str
    last_seen: str
    requests: int = 0  # Including the blocked ones.
    blocked: int = 0
    sent: int = 0
    received: int = 0
    what: str = ""  # For a tool call or a run: what it was asked to do.


class Summary:
    def __init__(self, query: Query, by: str = "host") -> None:
        self._query, self._by = query, by
        self._totals: dict[str | tuple[str, str], Total] = {}

    def add(self, events: Iterable[tuple[Event, bytes]]) -> None:
        """Add the events of one audit log."""
        query, by_host, totals = self._query, self._by == "host", self._totals
        unfiltered = query == Query()
        awaiting_outcome: dict[object, Total] = {}
        descriptions: dict[str, str] = {}
        for event, _ in events:
            kind = event["type"]
            if kind == "outcome":
                if total := awaiting_outcome.pop(request_id(event), None):
                    total.sent += as_int(event.get("sent"))
                    total.received += as_int(event.get("received"))
            elif kind == "network" and (unfiltered or query.matches(event)):
                allowed, time = event.get("verdict") == "allow", event["time"]
                if allowed and event.get("protocol") == "dns":
                    continue  # The proxy answered it, and the connection that follows has its own event.
                call = text(event.get("call")) if self._by == "call" else ""
                key = text(event.get("host")) if by_host else (event["run"], call)
                if (total := totals.get(key)) is None:
                    total = totals[key] = Total(time, time, what=descriptions.get(call, ""))
                elif time > total.last_seen:
                    total.last_seen = time
                elif time < total.first_seen:
                    total.first_seen = time
                count = as_int(event.get("count"), 1)
                total.requests += count
                if allowed:
                    awaiting_outcome[request_id(event)] = total
                else:
                    total.blocked += count
            elif kind == "tool" and self._by == "call":
                description = f"{text(event.get('tool'))} {text(event.get('summary'))}"
                descriptions[text(event.get("call"))] = description[:200]
            elif kind == "start" and not by_host and isinstance(command := event.get("command"), list):
                descriptions[""] = " ".join(map(text, command))[:200]

    @property
    def columns(self) -> tuple[str, ...]:
        numbers = ("requests", "blocked", "sent", "received", "first_seen", "last_seen")
        if self._by == "host":
            return ("host", *numbers)
        return ("run", "call", *numbers, "what") if self._by == "call" else ("run", *numbers, "what")

    def rows(self) -> Iterable[Event]:
        """Yield the totals, with the most bytes sent first."""
        totals = self._totals
        total_columns = [name for name in self.columns if name in Total.__slots__]
        for key in sorted(
            totals, key=lambda key: totals[key].sent << 64 | totals[key].requests, reverse=True
        ):
            names = dict(
                zip(
                    self.columns[: -len(total_columns)], (key,) if isinstance(key, str) else key, strict=False
                )
            )
            yield names | {name: getattr(totals[key], name) for name in total_columns}
