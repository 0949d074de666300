"""The permissions in force: each call is judged, put to the user if need be, and recorded."""

import threading
from dataclasses import replace
from pathlib import Path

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


class Approver:
    """Its methods may be called from any thread. Those that change something raise PolicyError if they cannot."""

    def __init__(self, env: Environment, interface: Interface) -> None:
        self._env, self._interface = env, interface
        self._asking, self._changing = threading.Lock(), threading.RLock()
        self._network = Rules(env.policy.network.allow, env.policy.network.deny)
        self.settings: PermissionSettings = env.policy.permissions
        self.permissions = Permissions.of(self.settings, env.workspace)

    def set_mode(self, mode: Mode) -> None:
        self._change(mode=mode)

    def add(self, kind: Decision, rule: str, *, save: bool = False) -> None:
        """Add a rule for this run or, with `save`, for all runs in this workspace.

        A Read or Edit denial binds the tools at once, and scripts when the sandbox is next opened.
        """
        with self._changing:
            self._change(**{kind: tuple(dict.fromkeys((*getattr(self.settings, kind), rule.strip())))})
            if save:
                settings.save(self._env.workspace, kind, rule.strip())

    def remove(self, kind: Decision, rule: str) -> None:
        """Drop a rule for this run, and from those that were saved. The system's ceiling keeps its own."""
        with self._changing:
            self._change(
                **{kind: tuple(each for each in getattr(self.settings, kind) if each != rule.strip())}
            )
            settings.forget(self._env.workspace, kind, rule.strip())

    def admit(self, tool: str, intent: Intent, context: ToolContext, ruling: HookDecision) -> tuple[str, ...]:
        """Raise Refused, or give the network rules that the verdict adds for this call."""
        verdict = self._judge(tool, intent, ruling)
        if verdict.decision == "ask":
            with self._asking:
                context.interrupt.check()
                verdict = self._judge(tool, intent, ruling)  # An earlier answer may have settled it.
                if verdict.decision == "ask":
                    verdict = self._put_to_user(tool, intent, context, verdict)
        self._env.audit_log.write(
            "permission",
            call=context.call,
            tool=tool,
            verdict=verdict.decision,
            rule=verdict.rule,
            reason=verdict.reason,
        )
        if verdict.decision != "allow":
            raise Refused(verdict.reason)
        return verdict.opened

    def _judge(self, tool: str, intent: Intent, ruling: HookDecision) -> PermissionVerdict:
        if ruling.decision == "deny":
            return PermissionVerdict("deny", ruling.reason or "a hook refused it", "hook")
        network = self._network.connection(intent.host, intent.port) if intent.host and intent.port else None
        if network and not network.allowed and network.rule:
            return PermissionVerdict("deny", f"{intent.host} is {network.reason}", str(network.rule))
        verdict = self.permissions.judge(
            tool, intent, self._env.resolve_symlinks, reachable=bool(network and network.allowed)
        )
        if ruling.decision == "ask" and verdict.decision == "allow":
            return replace(verdict, decision="ask", reason=ruling.reason or "a hook asks for it", rule="hook")
        if ruling.decision == "allow" and verdict.decision == "ask" and not verdict.rule:
            return replace(
                verdict, decision="allow", reason=ruling.reason or "a hook allowed it", rule="hook"
            )
        return verdict

    def _put_to_user(
        self, tool: str, intent: Intent, context: ToolContext, verdict: PermissionVerdict
    ) -> PermissionVerdict:
        choices: tuple[Answer, ...] = ("once", "no")
        if verdict.wanted:  # A domain is asked about only once, so there the least yes lasts for the run.
            choices = ("run", "always", "no") if intent.host else ("once", "run", "always", "no")
        preview = intent.preview() if intent.preview else ""
        answer = self._interface.ask(
            Question(
                context.call,
                tool,
                intent.summary,
                verdict.reason,
                verdict.wanted,
                choices,
                preview,
                context.agent,
            )
        )
        if answer is None:
            hint = "".join(f" {flag('allowedTools', rule)}" for rule in verdict.wanted)
            reason = f"it needs approval ({verdict.reason}), and there is no terminal to ask on"
            return replace(verdict, decision="deny", reason=reason + (hint and f"; the user can pass{hint}"))
        if answer == "no":
            return replace(verdict, decision="deny", reason="the user said no")
        try:
            for rule in verdict.wanted if answer != "once" else ():
                self.add("allow", rule, save=answer == "always")
        except PolicyError as error:
            return replace(
                verdict, decision="allow", reason=f"the user said yes, for this call only: {error}"
            )
        return replace(verdict, decision="allow", reason=f"the user said yes ({answer})")

    def _change(self, **changes: object) -> None:
        with self._changing:
            wanted = Policy(permissions=self.settings.model_dump() | changes)
            chosen = SystemPolicy.load().apply(wanted, Path(self._env.workspace)).permissions
            self.permissions, self.settings = Permissions.of(chosen, self._env.workspace), chosen
