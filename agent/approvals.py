"""Authorises tool calls: evaluates the permissions, asks the user if need be, and logs the decision."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from sandbox.policy import hostnames
from sandbox.policy.agent_tables import Mode, PermissionSettings
from sandbox.policy.matcher import Rules, flag
from sandbox.policy.models import Policy
from sandbox.policy.system_policy import SystemPolicy
from sandbox.util.errors import PolicyError

from .core.environment import Environment
from .core.events import Answer, Interface, Question
from .core.hooks import HookDecision
from .core.tool import Intent, Refused, ToolContext
from .permissions import settings
from .permissions.evaluate import Decision, Permissions, PermissionVerdict
from .permissions.rules import READERS


class Approver:
    """Holds the current permissions. Any thread may call it. A change that is not possible raises PolicyError."""

    def __init__(self, env: Environment, interface: Interface) -> None:
        self._env, self._interface = env, interface
        self._prompt_lock, self._settings_lock = threading.Lock(), threading.RLock()
        self._network = Rules(env.policy.network.allow, env.policy.network.deny)
        self.settings: PermissionSettings = env.policy.permissions
        self.permissions = Permissions.of(self.settings, env.workspace, env.cwd)
        self.on_change: Callable[[], None] = lambda: None
        self.typed_call: str | None = None  # The id of a call that the user typed.
        self._for_this_run: set[str] = set()

    @property
    def lasting_settings(self) -> PermissionSettings:
        """The settings for a resumed run, which lack what was allowed only for this one."""
        allow = tuple(rule for rule in self.settings.allow if rule not in self._for_this_run)
        return PermissionSettings(**self.settings.model_dump(exclude_defaults=True) | {"allow": allow})

    def denies_reading(self, path: str) -> bool:
        rules = (rule for rule in self.permissions.deny if rule.specifier and rule.tool in READERS)
        return any(rule.matches_path(path) for rule in rules)

    def url_refusal(self, host: str, port: int, path: str, extra_rules: Sequence[str]) -> str | None:
        """Why a direct fetch with these extra allow rules would be refused. For pages that a third party gets."""
        for rule in self.permissions.deny:
            if rule.tool == "WebFetch" and rule.specifier and rule.matches_host(host, port, denying=True):
                return f"denied by the rule {rule.text}"
        network, system_allow = self._env.policy.network, SystemPolicy.load().allow
        verdict = Rules((*network.allow, *extra_rules), network.deny).request(host, port, "GET", path)
        if not verdict.allowed:
            return f"{hostnames.join_authority(host, port)}: {verdict.reason}"
        if system_allow is not None and not Rules(system_allow).request(host, port, "GET", path).allowed:
            return f"{hostnames.join_authority(host, port)} exceeds the system policy"
        return None

    def set_mode(self, mode: Mode) -> None:
        self._update_settings(mode=mode)

    def add(self, kind: Decision, rule: str, *, save: bool = False) -> None:
        """Add a rule for this run or, with `save`, for all runs in this workspace.

        A Read or Edit denial applies to the tools at once, and to commands when the sandbox next starts.
        """
        with self._settings_lock:
            if save:
                self._for_this_run.discard(rule.strip())
            elif kind == "allow" and rule.strip() not in self.settings.allow:
                self._for_this_run.add(rule.strip())
            self._update_settings(
                **{kind: tuple(dict.fromkeys((*getattr(self.settings, kind), rule.strip())))}
            )
            if save:
                settings.save(self._env.workspace, kind, rule.strip())

    def remove(self, kind: Decision, rule: str) -> None:
        """Remove a rule from this run and from the saved rules. The system policy's rules stay."""
        with self._settings_lock:
            kept = tuple(other for other in getattr(self.settings, kind) if other != rule.strip())
            self._update_settings(**{kind: kept})
            settings.forget(self._env.workspace, kind, rule.strip())

    def authorise(
        self,
        tool: str,
        intent: Intent,
        context: ToolContext,
        hook_decision: HookDecision,
        before_asking: Callable[[], HookDecision] = HookDecision,
    ) -> tuple[str, ...]:
        """Raise Refused, or return the extra network rules that this call may use."""
        verdict = self._evaluate(tool, intent, hook_decision)
        if verdict.decision == "ask" and context.call == self.typed_call:
            # A hook or a deny rule may know something that the user does not.
            hook_objects = hook_decision.decision == "ask" or hook_decision.arguments is not None
            if not hook_objects and verdict.rule not in self.settings.deny:
                verdict = replace(verdict, decision="allow", reason="the user typed it")
        if verdict.decision == "ask":
            answer = before_asking()
            # One hook's approval does not answer the question that another hook asks.
            if answer.decision == "deny" or (answer.decision == "allow" and not hook_decision.decision):
                verdict = self._evaluate(tool, intent, hook_decision := answer)
        if verdict.decision == "ask":
            with self._prompt_lock:
                context.interrupt.check()
                # The answer to an earlier question may have added a rule.
                verdict = self._evaluate(tool, intent, hook_decision)
                if verdict.decision == "ask":
                    verdict = self._ask_user(tool, intent, context, verdict)
        self._env.log(
            "permission",
            call=context.call,
            tool=tool,
            verdict=verdict.decision,
            rule=verdict.rule,
            reason=verdict.reason,
        )
        if verdict.decision != "allow":
            raise Refused(verdict.reason)
        return verdict.network_rules

    def _evaluate(self, tool: str, intent: Intent, hook_decision: HookDecision) -> PermissionVerdict:
        if hook_decision.decision == "deny":
            return PermissionVerdict("deny", hook_decision.reason or "a hook refused it", "hook")
        network = self._network.connection(intent.host, intent.port) if intent.host and intent.port else None
        if network and not network.allowed and network.rule:
            return PermissionVerdict("deny", f"{intent.host} is {network.reason}", str(network.rule))
        verdict = self.permissions.evaluate(
            tool, intent, self._env.resolve_symlinks, reachable=bool(network and network.allowed)
        )
        if hook_decision.decision == "ask" and verdict.decision == "allow":
            return replace(
                verdict, decision="ask", reason=hook_decision.reason or "a hook asks for it", rule="hook"
            )
        if hook_decision.decision == "allow" and verdict.decision == "ask" and not verdict.rule:
            return replace(
                verdict, decision="allow", reason=hook_decision.reason or "a hook allowed it", rule="hook"
            )
        return verdict

    def _ask_user(
        self, tool: str, intent: Intent, context: ToolContext, verdict: PermissionVerdict
    ) -> PermissionVerdict:
        choices: tuple[Answer, ...] = ("once", "no")
        if verdict.suggested_rules:
            # A domain has no "once" choice: its approval lasts at least for the run.
            choices = ("run", "always", "no") if intent.host else ("once", "run", "always", "no")
        preview = intent.preview() if intent.preview else ""
        answer = self._interface.ask(
            Question(
                context.call,
                tool,
                intent.summary,
                verdict.reason,
                verdict.suggested_rules,
                choices,
                preview,
                context.agent,
            )
        )
        if answer is None:
            hint = "".join(f" {flag('allowedTools', rule)}" for rule in verdict.suggested_rules)
            reason = f"it needs approval ({verdict.reason}), and there is no terminal to ask on"
            return replace(verdict, decision="deny", reason=reason + (hint and f"; the user can pass{hint}"))
        if answer == "no":
            return replace(verdict, decision="deny", reason="the user said no")
        try:
            for rule in verdict.suggested_rules if answer != "once" else ():
                self.add("allow", rule, save=answer == "always")
        except PolicyError as error:
            return replace(
                verdict, decision="allow", reason=f"the user said yes, for this call only: {error}"
            )
        return replace(verdict, decision="allow", reason=f"the user said yes ({answer})")

    def _update_settings(self, **changes: object) -> None:
        with self._settings_lock:
            requested = Policy(permissions=self.settings.model_dump() | changes)
            bounded = SystemPolicy.load().apply(requested, Path(self._env.workspace)).permissions
            self.permissions = Permissions.of(bounded, self._env.workspace, self._env.cwd)
            self.settings = bounded
            self.on_change()
