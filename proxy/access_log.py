"""Writes the proxy's events to the audit log, and collects the refusals that the launcher shows the user."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from sandbox.audit import redaction
from sandbox.audit.writer import AuditLog
from sandbox.egress.blocked import ANY_HOST
from sandbox.egress.senders import Process
from sandbox.egress.settings import ProxySettings
from sandbox.policy.hostnames import join_authority
from sandbox.policy.matcher import Verdict
from sandbox.util.errors import AuditLogError

from .connections import CUT, current_client
from .launcher import Launcher

# Log flooding must not fill the disk. Past these bounds, refusals are counted and written as totals.
_MAX_IDENTICAL_LINES = 10
_MAX_LINES = 2000  # And one more for each second of the run.
_MAX_TOTALS = 100
_MAX_REPORTED = 1000
_MAX_NOTICES_A_SECOND = 50
_MAX_PATH_LENGTH = 2048  # In a refusal. An allowed request is logged with all of its path.
_IDS_FOR_EACH_PROXY = 10**9


class Attempt(NamedTuple):
    """A lookup, connection or request that a client tries to make."""

    protocol: str  # http, tls, tcp, udp or dns
    host: str
    port: int | None
    method: str | None = None
    path: str | None = None
    call: str | None = None
    inbound: bool = False  # From the host, to a published port.
    scheme: str | None = None  # Of an inspected request.
    misused: tuple[str, ...] = ()  # The secrets whose placeholders it has, although the host is not theirs.

    def with_misused(self, names: Iterable[str]) -> "Attempt":
        return self._replace(misused=tuple(sorted({*self.misused, *names}))) if names else self

    def __str__(self) -> str:
        return f"{self.method or self.protocol} {join_authority(self.host, self.port)}{self.path or ''}"


@dataclass(slots=True)
class TransferOutcome:
    """How an allowed attempt ended. It is logged as an `outcome` event with the attempt's id."""

    id: int
    address: str | None = None
    status: int | None = None
    sent: int = 0
    received: int = 0
    error: str | None = None
    # The secrets whose placeholders were sent as they are.
    unreplaced: list[str] = field(default_factory=list)
    misused: list[str] = field(default_factory=list)  # Those of them that a body took to another's host.
    observed: Attempt | None = None  # The attempt, if only --observe allowed it.
    # A client that has its whole Content-Length need not wait for the end of the stream.
    is_complete: bool = False
    started: float = field(default_factory=time.monotonic)

    def cut_short(self, reason: str) -> None:
        self.error = self.error or (None if self.is_complete else reason)


@dataclass(slots=True)
class _Total:
    """Refusals that will share one line. They are of one program, and `process` is the first one's."""

    attempt: Attempt
    process: Process | None
    count: int = 0


class AccessLog:
    """Appends to the audit log itself if it has the path, until that fails. Otherwise it asks the launcher to."""

    def __init__(self, settings: ProxySettings, launcher: Launcher) -> None:
        self._launcher = launcher
        self._secrets = [secret.value for secret in settings.secrets if secret.value]
        path = settings.audit_log_path
        self._audit_log = AuditLog(Path(path), secrets=self._secrets) if path else None
        self.redacted_beginnings = settings.redacted_beginnings
        self._ids = itertools.count(1 + settings.restarts * _IDS_FOR_EACH_PROXY)
        self._in_flight: dict[int, TransferOutcome] = {}
        self._started = time.monotonic()
        self._line_counts: Counter[tuple[Attempt, str]] = Counter()
        self._written = 0
        self._totals: dict[tuple[Attempt, Verdict, object], _Total] = {}
        self._observed: set[tuple[str, int | None]] = set()
        self._totals_delay = 1.0
        self._blocked: Counter[tuple[str, int | None, str, str | None]] = Counter()
        self._is_watched, self._notices = settings.is_watched, Counter[int]()  # Those of this second.

    def update(self, settings: ProxySettings) -> None:
        self._secrets += {secret.value for secret in settings.secrets if secret.value} - set(self._secrets)
        self._is_watched = settings.is_watched

    def _may_notify(self) -> bool:
        """Whether a refusal would now be shown on a terminal."""
        return self._is_watched and self._notices[int(time.monotonic())] < _MAX_NOTICES_A_SECOND

    async def log_allowed(self, attempt: Attempt, verdict: Verdict, **extra: object) -> TransferOutcome:
        """Return once the event is written. Raises AuditLogError, and then nothing may be sent."""
        outcome = TransferOutcome(next(self._ids), observed=attempt if verdict.observed else None)
        fields = _fields(outcome.id, attempt, verdict, _current_process()) | extra
        if not self._append("network", fields) and (
            error := await self._launcher.ask("log", type="network", fields=fields)
        ):
            self._blocked[ANY_HOST, None, f"{error}, so requests are refused", None] += 1
            raise AuditLogError(error)
        return outcome

    @contextmanager
    def track(self, outcome: TransferOutcome) -> Iterator[None]:
        """Log the outcome when the block ends, or when the run does."""
        self._in_flight[outcome.id] = outcome
        try:
            yield
        except asyncio.CancelledError as cancellation:
            is_cut = cancellation.args or ((client := current_client.get()) and client.is_cut)
            outcome.cut_short(CUT if is_cut else "the client left")
            raise
        finally:
            self._log_outcome(outcome)

    def log_refused(self, attempt: Attempt, verdict: Verdict) -> None:
        # What is counted is kept, so it must be small.
        attempt = attempt._replace(path=attempt.path and attempt.path[:_MAX_PATH_LENGTH])
        verdict = verdict._replace(
            fix=verdict.fix if len(verdict.fix or "") <= 2 * _MAX_PATH_LENGTH else None
        )
        self.report(attempt, verdict)
        process = (
            _current_process()
        )  # It is no part of what makes lines identical, or a fork would reset the count.
        if (
            self._line_counts[attempt, verdict.reason] < _MAX_IDENTICAL_LINES
            and self._written < _MAX_LINES + time.monotonic() - self._started
        ):
            self._line_counts[attempt, verdict.reason] += 1
            self._written += 1
            self._write("network", _fields(next(self._ids), attempt, verdict, process))
            return
        if not self._totals:
            asyncio.get_running_loop().call_later(self._totals_delay, self._write_totals)
            self._totals_delay = min(self._totals_delay * 2, 600)
        key = attempt, verdict, process and process["exe"]
        if key not in self._totals and len(self._totals) >= _MAX_TOTALS:
            verdict = Verdict(False, "too many different refusals to list", ceiling=verdict.ceiling)
            key, process = (Attempt(attempt.protocol, ANY_HOST, None), verdict, None), None
        total = self._totals.setdefault(key, _Total(key[0], process))
        total.attempt = total.attempt.with_misused(attempt.misused)  # A flood must not hide that.
        total.count += 1

    def report(self, attempt: Attempt, verdict: Verdict) -> None:
        """Queue a refusal or failure for the user's summary. A hint that would leak a secret is dropped."""
        fix = verdict.fix if not any(secret in (verdict.fix or "") for secret in self._secrets) else None
        key = attempt.host, attempt.port, verdict.reason, fix
        if self._may_notify():
            second, client = int(time.monotonic()), current_client.get()
            self._notices = Counter({second: self._notices[second] + 1})
            self._launcher.tell("notice", fields=[*key, 1], job=client and client.job)
        if key not in self._blocked and len(self._blocked) >= _MAX_REPORTED:
            key = ANY_HOST, None, "too many different refusals to list", None
        if key not in self._blocked:  # In case this process dies before the launcher asks.
            self._launcher.tell("refused", fields=[*key, 1])
        self._blocked[key] += 1

    def take_blocked(self) -> list[list[object]]:
        """The refusals since the last call, each as the fields of a `Blocked`."""
        blocked, self._blocked = self._blocked, Counter()
        return [[*key, count] for key, count in blocked.items()]

    def close(self) -> None:
        self._write_totals()
        for outcome in list(self._in_flight.values()):
            outcome.cut_short("the run ended")
            self._log_outcome(outcome)

    def _log_outcome(self, outcome: TransferOutcome) -> None:
        if self._in_flight.pop(outcome.id, None):
            fields: dict[str, object] = {
                "id": outcome.id,
                "address": outcome.address,
                "status": outcome.status,
                "sent": outcome.sent,
                "received": outcome.received,
                "duration": round(time.monotonic() - outcome.started, 6),
                "error": outcome.error,
            }
            secrets = {key: names for key in ("unreplaced", "misused") if (names := getattr(outcome, key))}
            self._write("outcome", fields | secrets)
            # Not if a later check, such as that of its address, refused it before it had a connection.
            if outcome.observed and (outcome.address or not (outcome.error or "").startswith("blocked")):
                self._report_observed(outcome.observed.host, outcome.observed.port)

    def _report_observed(self, host: str, port: int | None) -> None:
        if (host, port) not in self._observed and len(self._observed) < _MAX_REPORTED:
            self._observed.add((host, port))
            self._launcher.tell("observed", host=host, port=port)

    def _write_totals(self) -> None:
        totals, self._totals = self._totals, {}
        for (_, verdict, _), total in totals.items():
            fields = _fields(next(self._ids), total.attempt, verdict, total.process)
            self._write("network", fields | {"count": total.count})

    def _write(self, type: str, fields: dict[str, object]) -> None:
        """For events that nothing waits on. If this fails, so does the next `log_allowed`."""
        if not self._append(type, fields):
            self._launcher.tell("log", type=type, fields=fields)

    def _append(self, type: str, fields: dict[str, object]) -> bool:
        """The proxy's filter lets it only append. After a write that is cut short, the launcher must mend the log."""
        if self._launcher.is_debugging:
            self._launcher.debug(
                " ".join([type, *(f"{name}={value}" for name, value in fields.items() if value)])
            )
        if self.redacted_beginnings and redaction.may_hold(self.redacted_beginnings, fields):
            return False  # Only the launcher has the whole value.
        try:
            if self._audit_log:
                self._audit_log.write(type, **fields)
        except AuditLogError:
            self._audit_log = None
        return self._audit_log is not None


def _current_process() -> Process | None:
    return client.process if (client := current_client.get()) else None


def _fields(event_id: int, attempt: Attempt, verdict: Verdict, process: Process | None) -> dict[str, object]:
    optional = {
        "scheme": attempt.scheme,
        "method": attempt.method,
        "path": attempt.path,
        "fix": verdict.fix,
        "call": attempt.call,
        "inbound": attempt.inbound,
        "observed": verdict.observed,
        "ceiling": verdict.ceiling,
        "misused": attempt.misused,
        "process": process,
    }
    return {
        "id": event_id,
        "protocol": attempt.protocol,
        "verdict": "allow" if verdict.allowed else "deny",
        "host": attempt.host,
        "port": attempt.port,
        "rule": verdict.rule and str(verdict.rule),
        "reason": verdict.reason,
        "tunnelled": False,
    } | {name: value for name, value in optional.items() if value}
