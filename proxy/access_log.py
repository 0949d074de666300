"""The proxy's part of the record, and the refusals that the launcher reports."""

import asyncio
import itertools
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from sandbox.audit.writer import AuditLog, AuditLogError
from sandbox.egress.blocked import ANY_HOST
from sandbox.egress.channel import Channel
from sandbox.egress.settings import ProxySettings
from sandbox.policy.matcher import Verdict

# A flood of refusals must not fill the disk. Past these bounds they are counted, and written as totals.
_LINES_ALIKE = 10
_LINES = 2000  # And one more for each second of the run.
_TOTALS = 100
_REPORTED = 1000
_LONGEST_PATH = 2048


class Attempt(NamedTuple):
    """What a sandbox tries to do."""

    protocol: str  # http, tls, tcp or dns
    host: str
    port: int | None
    method: str | None = None
    path: str | None = None
    call: str | None = None


@dataclass(slots=True)
class TransferOutcome:
    id: int
    address: str | None = None
    status: int | None = None
    sent: int = 0
    received: int = 0
    error: str | None = None
    began: float = field(default_factory=time.monotonic)


class AccessLog:
    def __init__(self, settings: ProxySettings, channel: Channel) -> None:
        self._channel = channel
        self._secrets = [secret.value for secret in settings.secrets]
        self._record = AuditLog(Path(settings.record), secrets=self._secrets) if settings.record else None
        self._confirmations: deque[asyncio.Future[str | None]] = deque()
        self._ids = itertools.count(1)
        self._open: dict[int, TransferOutcome] = {}
        self._born = time.monotonic()
        self._lines: Counter[tuple[Attempt, str]] = Counter()
        self._written = 0
        self._totals: Counter[tuple[Attempt, Verdict]] = Counter()
        self._pause = 1.0
        self._blocked: Counter[tuple[str, int | None, str, str | None]] = Counter()

    async def allow(self, attempt: Attempt, verdict: Verdict, **more: object) -> TransferOutcome:
        """Raises RecordError, and then nothing may be sent."""
        outcome = TransferOutcome(next(self._ids))
        fields = _fields(outcome.id, attempt, verdict) | more
        try:
            if self._record:
                self._record.write("network", **fields)
            else:
                self._confirmations.append(confirmed := asyncio.get_running_loop().create_future())
                self._channel.send("record", type="network", fields=fields, confirm=True)
                if error := await asyncio.shield(confirmed):
                    raise AuditLogError(error)
        except AuditLogError as error:
            self._blocked[ANY_HOST, None, f"{error}, and nothing leaves without one", None] += 1
            raise
        return outcome

    def confirmed(self, error: str | None) -> None:
        self._confirmations.popleft().set_result(error)

    @contextmanager
    def following(self, outcome: TransferOutcome) -> Iterator[None]:
        self._open[outcome.id] = outcome
        try:
            yield
        except asyncio.CancelledError:
            outcome.error = outcome.error or "the client left"
            raise
        finally:
            self._conclude(outcome)

    def refuse(self, attempt: Attempt, verdict: Verdict) -> None:
        self.report(attempt, verdict)
        if (
            self._lines[attempt, verdict.reason] < _LINES_ALIKE
            and self._written < _LINES + time.monotonic() - self._born
        ):
            self._lines[attempt, verdict.reason] += 1
            self._written += 1
            self._write("network", _fields(next(self._ids), attempt, verdict))
            return
        if not self._totals:
            asyncio.get_running_loop().call_later(self._pause, self._write_totals)
            self._pause = min(self._pause * 2, 600)
        if (attempt, verdict) not in self._totals and len(self._totals) >= _TOTALS:
            attempt = Attempt(attempt.protocol, ANY_HOST, None)
            verdict = Verdict(False, "too many different refusals to list")
        self._totals[attempt, verdict] += 1

    def report(self, attempt: Attempt, verdict: Verdict) -> None:
        """Tell the user of a failure at the end of the run."""
        fix = verdict.fix if not any(secret in (verdict.fix or "") for secret in self._secrets) else None
        key = attempt.host, attempt.port, verdict.reason, fix
        if key not in self._blocked and len(self._blocked) >= _REPORTED:
            key = ANY_HOST, None, "too many different refusals to list", None
        self._blocked[key] += 1

    def news(self) -> list[list[object]]:
        blocked, self._blocked = self._blocked, Counter()
        return [[*key, count] for key, count in blocked.items()]

    def close(self) -> None:
        self._write_totals()
        for outcome in list(self._open.values()):
            outcome.error = outcome.error or "the run ended"
            self._conclude(outcome)

    def _conclude(self, outcome: TransferOutcome) -> None:
        if self._open.pop(outcome.id, None):
            fields = {name: getattr(outcome, name) for name in ("address", "status", "sent", "received")}
            fields["duration"] = round(time.monotonic() - outcome.began, 6)
            self._write("outcome", {"id": outcome.id, **fields, "error": outcome.error})

    def _write_totals(self) -> None:
        totals, self._totals = self._totals, Counter()
        for (attempt, verdict), count in totals.items():
            self._write("network", _fields(next(self._ids), attempt, verdict) | {"count": count})

    def _write(self, type: str, fields: dict[str, object]) -> None:
        """For what needs no permission. If this fails, so does the next `allow`."""
        with suppress(AuditLogError, OSError):
            if self._record:
                self._record.write(type, **fields)
            else:
                self._channel.send("record", type=type, fields=fields, confirm=False)


def _fields(number: int, attempt: Attempt, verdict: Verdict) -> dict[str, object]:
    optional = {
        "method": attempt.method,
        "path": attempt.path and attempt.path[:_LONGEST_PATH],
        "fix": verdict.fix and verdict.fix[: 2 * _LONGEST_PATH],
        "call": attempt.call,
    }
    return {
        "id": number,
        "protocol": attempt.protocol,
        "verdict": "allow" if verdict.allowed else "deny",
        "host": attempt.host,
        "port": attempt.port,
        "rule": verdict.rule and str(verdict.rule),
        "reason": verdict.reason,
        "tunnelled": False,
    } | {name: value for name, value in optional.items() if value}
