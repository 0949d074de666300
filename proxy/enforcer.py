"""The proxy's stateful checks: credentials, approvals, the system policy, the audit log and the upload limit.

No origin's name is resolved, and no origin is sent anything, until `log_and_allow` has returned.
The stateless checks are in `checks.py`.
"""

import asyncio
import hmac
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from mitmproxy.http import Request

from sandbox.egress.blocked import ANY_HOST, Blocked
from sandbox.egress.channel import Channel
from sandbox.egress.senders import Process
from sandbox.egress.settings import ProxySettings
from sandbox.policy.matcher import UNLISTED, RuleIndex, Verdict, host_rule
from sandbox.policy.rules import Rule, parse_rule
from sandbox.policy.run_rules import RunRules
from sandbox.util.errors import AuditLogError

from . import checks, limits
from .access_log import AccessLog, Attempt, TransferOutcome
from .connections import CUT, Check, ClientSocket, Rechecks, current_client
from .errors import CONNECTION_ERRORS, ProxyError
from .launcher import Launcher
from .socket_diag import SocketDiag

if TYPE_CHECKING:
    from .addons import Addon
    from .capture import FlowRecorder


@dataclass
class ClientContext:
    """What one client connection may do, and the tool call that its events are labelled with."""

    rules: RunRules
    call: str | None = None
    may_ask: bool = False
    is_host: bool = False  # Our own code on the host, whose headers may hold real tokens.
    process: Process | None = None  # That code's process.


class Enforcer:
    """Decides on each attempt of one run, and logs the decision."""

    def __init__(self, settings: ProxySettings, channel: Channel, call: str | None) -> None:
        self.launcher = Launcher(channel, settings.debug)
        self.settings, self.access_log, self.call = settings, AccessLog(settings, self.launcher), call
        self.system_cas: tuple[str, ...] | None = None  # Asked for once the system's folder has not sufficed.
        self.system_cas_lock = asyncio.Lock()
        self.addons: list[Addon] = []
        self.capture: FlowRecorder | None = None
        self.diag: SocketDiag | None = None
        self.identifying = 0  # How many clients wait for their process to be named.
        self._approved: list[str] = []  # By the user, for this run.
        self._extra_rules = WeakKeyDictionary[RunRules, list[str]]()
        self._rechecks = Rechecks[tuple[Attempt, ClientSocket | None]]()
        self.rules = self._rules_with([], settings.tunnel)
        self._host_endpoints: dict[str, ClientContext] = {}
        self._questions: dict[tuple[str, int], asyncio.Future[str]] = {}
        self._declined: set[tuple[str, int]] = set()
        self._uploaded = self._reported = settings.uploaded

    # 1. Who the client is.

    def sandbox_context(self) -> ClientContext:
        return ClientContext(self.rules, may_ask=self.settings.may_ask)

    def authenticate(self, credential: str) -> ClientContext | None:
        """For a listener that other programs on the host can reach too. The comparison is constant-time."""
        contexts = (self.settings.credential, self.sandbox_context()), *self._host_endpoints.items()
        for known, context in contexts:
            if known and hmac.compare_digest(known.encode(), credential.encode()):
                if context.is_host and (client := current_client.get()):
                    client.process = context.process
                return replace(context)
        return None

    def open_host_endpoint(
        self, credential: str, allow: Iterable[str], call: str | None, process: Process | None = None
    ) -> None:
        """Add allow rules for the holder of `credential` alone. Deny rules and the system policy still hold.

        Nothing is observed for it, or a redirect could lead past the agent's permissions.
        """
        extra = [rule for rule in allow if self._system_allows(parse_rule(rule))]
        rules = self._rules_with(extra, (), may_observe=False)
        self._host_endpoints[credential] = ClientContext(rules, call, is_host=True, process=process)

    def close_host_endpoint(self, credential: str) -> None:
        self._host_endpoints.pop(credential, None)

    async def identify_sender(self) -> None:
        """Find the current client's process, while that still has its socket open. It is tried only once."""
        if not ((client := current_client.get()) and (wanted := client.socket)):
            return
        client.socket = None
        if (inode := self.diag.inode_of(wanted) if self.diag else None) == 0:
            return
        self.identifying += 1
        try:
            fields = wanted._replace(inode=inode)._asdict()
            owner = await self.launcher.ask_within(limits.SENDER_TIMEOUT_SECONDS, "sender", **fields)
            client.process, client.job = owner or (None, None)
        finally:
            self.identifying -= 1

    # 2. What it may reach.

    def check_lookup(self, name: str) -> tuple[bool, Verdict]:
        """Whether a DNS query gets an address. An unlisted name does if the user can be asked on connection."""
        verdict = self.rules.lookup(name)
        return verdict.allowed or (self.settings.may_ask and verdict.reason == UNLISTED), verdict

    async def require_connection(self, context: ClientContext, host: str, port: int) -> None:
        """Raise ProxyError unless something may be sent to this host and port."""
        verdict = await self.check_connection(context, host, port)
        if not verdict.allowed:
            raise self.refuse(Attempt("tcp", host, port, call=context.call), verdict)

    async def check_request(
        self, context: ClientContext, destination: checks.Destination, request: Request
    ) -> tuple[Attempt, Verdict]:
        scheme, host, port = destination
        path = checks.path_of(request.data.path)
        verdict = await self.check_connection(context, host, port)
        attempt = Attempt("http", host, port, request.method, path, context.call, scheme=scheme)
        if self.settings.secrets:
            head = b"\n".join(checks.searchable_head(request))
            attempt = attempt.with_misused(checks.misused(self.settings.secrets, host, head))
        if verdict.allowed:
            verdict = self.keep_checking(
                "request", attempt, lambda: checks.check_request(context.rules, destination, request)
            )
        return attempt, verdict

    async def check_connection(self, context: ClientContext, host: str, port: int) -> Verdict:
        """Check a host and port. If no rule names them and the system policy permits it, ask the user."""
        verdict = await self._check_or_ask(context, host, port)
        if verdict.allowed and self.settings.is_updatable:
            attempt = Attempt("tcp", host, port, call=context.call)
            self.keep_checking("connection", attempt, lambda: context.rules.connection(host, port))
        return verdict

    async def _check_or_ask(self, context: ClientContext, host: str, port: int) -> Verdict:
        verdict, rule = context.rules.connection(host, port), host_rule(host, port)
        if verdict.observed and context.may_ask:  # Whoever wants to be asked about a host can still say no.
            verdict = context.rules.listed.connection(host, port)
        if verdict.reason != UNLISTED:
            return verdict
        if not self._system_allows(Rule(host, port)):
            return Verdict(
                False, "the system's policy allows only some requests to this host, and no rule names it"
            )
        if not context.may_ask or (host, port) in self._declined:
            return verdict
        if (host, port) not in self._questions:
            if len(self._questions) >= limits.MAX_QUESTIONS:
                return verdict
            self._questions[host, port] = asyncio.get_running_loop().create_future()
            self.launcher.tell("question", host=host, port=port)
        if await asyncio.shield(self._questions[host, port]) == "once":
            context.rules = self._rules_with([str(rule)], self.settings.tunnel)
        elif context.rules is not self.rules:
            context.rules = self.rules
        return context.rules.listed.connection(host, port)

    def on_answer(self, host: str, port: int, answer: str) -> None:
        if answer in ("run", "always"):
            # The usual rule covers both web ports, and the system policy may permit only one.
            rule = host_rule(host, port)
            rule = rule if self._system_allows(rule) else Rule(host, port)
            self._approved.append(str(rule))
            self.rules.allow.add(rule)
        elif answer != "once":
            self._declined.add((host, port))
        if question := self._questions.pop((host, port), None):
            question.set_result(answer)

    def decline_all(self) -> None:
        for host, port in list(self._questions):
            self.on_answer(host, port, "no")

    def _system_allows(self, rule: Rule) -> bool:
        bounds = self.settings.system_allow
        return bounds is None or any(
            bound.covers(rule) and bound.all_traffic >= rule.all_traffic for bound in map(parse_rule, bounds)
        )

    def _rules_with(self, extra: list[str], tunnel: Iterable[str], may_observe: bool = True) -> RunRules:
        rules = RunRules(
            [*self.settings.allow, *self._approved, *extra],
            self.settings.deny,
            tunnel,
            observe=self.settings.observe and may_observe,
            system_allow=self.settings.system_allow,
            system_deny=self.settings.system_deny,
        )
        self._extra_rules[rules] = extra
        return rules

    def keep_checking(self, key: Hashable, attempt: Attempt, check: Check, *, whole: bool = False) -> Verdict:
        """Check now, and again after each update. Then a refusal ends this task, or the `whole` connection."""
        verdict, client = check(), current_client.get()
        if verdict.allowed and self.settings.is_updatable:
            task = client.task if whole and client else asyncio.current_task()
            assert task
            self._rechecks.add(task, key, (attempt, client), check)
        return verdict

    async def update(self, settings: ProxySettings) -> None:
        """Take new rules, and cut each open connection that they refuse."""
        if not set(self.settings.allow) <= set(
            settings.allow
        ):  # An approval would keep a removed rule in force.
            self._approved.clear()
        self.settings = settings
        self.access_log.update(settings)
        self._declined.clear()
        deny = RuleIndex(settings.deny, broad=True)
        for rules, extra in self._extra_rules.items():
            rules.allow, rules.deny = RuleIndex([*settings.allow, *self._approved, *extra]), deny
        for task, (attempt, client), verdict in list(self._rechecks.failing()):
            token = current_client.set(client)
            self.refuse(attempt, verdict._replace(reason=f"cut by an update: {verdict.reason}"))
            current_client.reset(token)
            if client and client.task is task:
                client.is_cut = True
            task.cancel(CUT)

    # 3. The audit log, which is written before anything leaves.

    async def log_and_allow(
        self, attempt: Attempt, verdict: Verdict, upload_bytes: int = 0, **fields: object
    ) -> TransferOutcome:
        """Raise ProxyError unless the attempt is allowed, fits the upload limit and has been logged."""
        if not verdict.allowed:
            raise self.refuse(attempt, verdict)
        self.require_upload(attempt, upload_bytes)
        try:
            return await self.access_log.log_allowed(self._labelled(attempt), verdict, **fields)
        except AuditLogError:
            raise ProxyError(503, "blocked: the request cannot be put on record") from None

    def refuse(self, attempt: Attempt, verdict: Verdict, status: int = 403) -> ProxyError:
        """Log a refusal, and return the error to raise."""
        self.access_log.log_refused(self._labelled(attempt), verdict)
        return ProxyError(status, str(Blocked(attempt.host, attempt.port, verdict.reason, verdict.fix)))

    def refuse_malformed(self, protocol: str, reason: str, status: int = 400) -> ProxyError:
        return self.refuse(Attempt(protocol, ANY_HOST, None), Verdict(False, reason), status)

    @contextmanager
    def failing_closed(self) -> Iterator[None]:
        """Any error ends the block, whose connection or stream is then closed. One that is our own is logged."""
        try:
            yield
        except ProxyError:
            pass
        except CONNECTION_ERRORS as error:
            if type(error) is not EOFError:
                self.launcher.debug("a client's connection ended", error)
        except Exception as error:
            self.launcher.debug("an error of the proxy's own", error)
            cause = (
                "ran out of memory"
                if isinstance(error, MemoryError)
                else f"met an error of its own ({type(error).__name__})"
            )
            self.refuse_malformed("tcp", f"the proxy {cause}")

    def _labelled(self, attempt: Attempt) -> Attempt:
        """With the current tool call, and any placeholder in the host's name."""
        if secrets := self.settings.secrets:
            attempt = attempt.with_misused(checks.misused(secrets, attempt.host, attempt.host.encode()))
        return attempt._replace(call=self.call) if self.call and not attempt.call else attempt

    # 4. The upload limit, which bounds exfiltration to allowed hosts.

    def reserve_upload(self, size: int) -> bool:
        """Take bytes from the run's budget, before they are sent."""
        if self.settings.upload_limit is None:
            return True
        fits = self._uploaded + size <= self.settings.upload_limit
        self._uploaded += size if fits else 0
        if self._uploaded > self._reported:
            # Crashing the proxy must not refill the budget, so the launcher is told ahead, a hundredth at a time.
            self._reported = self._uploaded + self.settings.upload_limit // 100
            self.launcher.tell("uploaded", total=self._reported)
        return fits

    def require_upload(self, attempt: Attempt, size: int) -> None:
        if not self.reserve_upload(size):
            raise self.refuse_upload(attempt)

    def refuse_upload(self, attempt: Attempt) -> ProxyError:
        limit = f"{self.settings.upload_limit or 0:,} bytes"
        reason = f"this would pass the run's upload limit of {limit} (`upload` under [limits])"
        return self.refuse(attempt, Verdict(False, reason))
