"""Where every attempt is judged and written down. Only what this lets through is ever dialled."""

import asyncio
import hmac
import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace

from sandbox.audit.writer import AuditLogError
from sandbox.egress.blocked import ANY_HOST, Blocked
from sandbox.egress.channel import Channel
from sandbox.egress.settings import ProxySettings
from sandbox.policy.matcher import UNLISTED, Rules, Verdict, host_rule
from sandbox.policy.rules import Rule, parse_rule

from . import limits
from .access_log import AccessLog, Attempt, TransferOutcome


class ProxyError(Exception):
    """An attempt that goes no further. The message is for the client."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class ClientContext:
    """The rights of one connection."""

    rules: Rules
    call: str | None = None
    may_ask: bool = False


class Enforcer:
    def __init__(self, settings: ProxySettings, channel: Channel, call: str | None) -> None:
        self.settings, self.access_log, self.call = settings, AccessLog(settings, channel), call
        self.rules = Rules(settings.allow, settings.deny, settings.tunnel)
        self._channel = channel
        self._allowed = list(settings.allow)
        self._doors: dict[str, ClientContext] = {}
        self._questions: dict[tuple[str, int], asyncio.Future[str]] = {}
        self._declined: set[tuple[str, int]] = set()
        self._uploaded = 0
        self._counting = threading.Lock()

    def context(self) -> ClientContext:
        return ClientContext(self.rules, may_ask=self.settings.asks)

    def admit(self, credential: str) -> ClientContext | None:
        """For a listener that other programs on the host can reach too."""
        for known, context in ((self.settings.credential, self.context()), *self._doors.items()):
            if known and hmac.compare_digest(known.encode(), credential.encode()):
                return replace(context)
        return None

    def open_door(self, credential: str, allow: Iterable[str], call: str | None) -> None:
        further = [rule for rule in allow if self._under_ceiling(parse_rule(rule))]
        self._doors[credential] = ClientContext(Rules([*self._allowed, *further], self.settings.deny), call)

    def close_door(self, credential: str) -> None:
        self._doors.pop(credential, None)

    async def connection(self, context: ClientContext, host: str, port: int) -> Verdict:
        """Judge a host and port, by asking the user if no rule names them."""
        verdict, rule = context.rules.connection(host, port), host_rule(host, port)
        if verdict.reason != UNLISTED:
            return verdict
        if not self._under_ceiling(Rule(host, port)):
            return Verdict(False, "the system's policy does not allow this host")
        if not context.may_ask or (host, port) in self._declined:
            return verdict
        if (host, port) not in self._questions:
            if len(self._questions) >= limits.QUESTIONS:
                return verdict
            self._questions[host, port] = asyncio.get_running_loop().create_future()
            self._channel.send("question", host=host, port=port)
        if await asyncio.shield(self._questions[host, port]) == "once":
            context.rules = Rules([*self._allowed, str(rule)], self.settings.deny, self.settings.tunnel)
        elif context.rules is not self.rules:
            context.rules = self.rules
        return context.rules.connection(host, port)

    def answered(self, host: str, port: int, answer: str) -> None:
        if question := self._questions.pop((host, port), None):
            if answer in ("run", "always"):
                rule = host_rule(host, port)
                rule = rule if self._under_ceiling(rule) else Rule(host, port)
                self._allowed.append(str(rule))
                self.rules.allow.add(rule)
            elif answer != "once":
                self._declined.add((host, port))
            question.set_result(answer)

    def decline_all(self) -> None:
        for host, port in list(self._questions):
            self.answered(host, port, "no")

    async def enter(self, attempt: Attempt, verdict: Verdict, **more: object) -> TransferOutcome:
        """Write a decision down. Raises FailedError unless the attempt may go ahead."""
        if not verdict.allowed:
            raise self.refuse(attempt, verdict)
        try:
            return await self.access_log.allow(self._labelled(attempt), verdict, **more)
        except AuditLogError:
            raise ProxyError(503, "blocked: the request cannot be put on record") from None

    def refuse(self, attempt: Attempt, verdict: Verdict, status: int = 403) -> ProxyError:
        self.access_log.refuse(self._labelled(attempt), verdict)
        return ProxyError(status, str(Blocked(attempt.host, attempt.port, verdict.reason, verdict.fix)))

    def malformed(self, protocol: str, reason: str, status: int = 400) -> ProxyError:
        return self.refuse(Attempt(protocol, ANY_HOST, None), Verdict(False, reason), status)

    def may_upload(self, count: int) -> bool:
        """Take bytes from the run's budget, before they are sent. Any thread may call this."""
        if self.settings.upload is None:
            return True
        with self._counting:
            fits = self._uploaded + count <= self.settings.upload
            self._uploaded += count if fits else 0
            return fits

    def over_budget(self) -> Verdict:
        limit = f"{self.settings.upload or 0:,} bytes"
        return Verdict(False, f"this would pass the run's upload limit of {limit} (`upload` under [limits])")

    def _labelled(self, attempt: Attempt) -> Attempt:
        return attempt._replace(call=self.call) if self.call and not attempt.call else attempt

    def _under_ceiling(self, rule: Rule) -> bool:
        ceiling = self.settings.ceiling
        return ceiling is None or any(
            most.covers(rule) and most.whole >= rule.whole for most in map(parse_rule, ceiling)
        )
