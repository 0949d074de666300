"""The verdict on a call: deny rules, then ask rules, then allow rules, then the mode. Nothing here does I/O."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from wcmatch import glob

from sandbox.policy import hostnames
from sandbox.policy.agent_tables import Mode, PermissionSettings
from sandbox.policy.rules import WEB_PORTS

from ..core.tool import Intent
from . import shell
from .rules import EDITORS, JOBS, READERS, PermissionRule, stands_for

Decision = Literal["allow", "ask", "deny"]
Resolve = Callable[[str], str]  # Where a path really leads, inside the sandbox.


@dataclass(frozen=True)
class PermissionVerdict:
    decision: Decision
    reason: str
    rule: str | None = None
    wanted: tuple[str, ...] = ()  # The allow rules that would spare this question, if any would.
    opened: tuple[str, ...] = ()  # Network rules for this call alone.


@dataclass(frozen=True)
class Permissions:
    workspace: str
    mode: Mode
    allow: tuple[PermissionRule, ...]
    ask: tuple[PermissionRule, ...]
    deny: tuple[PermissionRule, ...]

    @classmethod
    def of(cls, settings: PermissionSettings, workspace: str) -> "Permissions":
        def parsed(rules: Iterable[str]) -> tuple[PermissionRule, ...]:
            return tuple(PermissionRule.parse(text, workspace) for text in dict.fromkeys(rules))

        return cls(
            workspace, settings.mode, parsed(settings.allow), parsed(settings.ask), parsed(settings.deny)
        )

    def removes(self, tool: str) -> PermissionRule | None:
        """The bare name in deny that takes a tool away. Ours go with the tools that they stand in for."""
        kin = (tool, "Bash") if tool in JOBS else stands_for(tool)
        return next((rule for rule in self.deny if not rule.specifier and any(map(rule.names, kin))), None)

    def judge(
        self, tool: str, intent: Intent, resolve: Resolve = str, *, reachable: bool = False
    ) -> PermissionVerdict:
        """`reachable` says that the sandbox's own network rules allow the intent's host."""
        case = _Case(self, tool, intent, resolve)
        if rule := self.removes(tool) or case.caught_by(rule for rule in self.deny if rule.specifier):
            return PermissionVerdict("deny", f"denied by the rule {rule.text}", rule.text)
        if self.mode == "plan" and intent.effect in ("edit", "execute", "external"):
            return PermissionVerdict("deny", "plan mode only reads: answer with a plan")
        if rule := case.caught_by(self.ask):
            return PermissionVerdict(
                "ask", f"the rule {rule.text} asks for it", rule.text, opened=case.named_host
            )
        if intent.command is not None and (rule := case.unchecked_by((*self.deny, *self.ask))):
            return PermissionVerdict(
                "ask", f"it cannot be checked against {rule.text}: write it more plainly", rule.text
            )
        if intent.effect in ("read", "internal"):
            return PermissionVerdict("allow", "it changes nothing")
        if (self.mode, intent.effect) in (("auto", "edit"), ("auto", "execute"), ("acceptEdits", "edit")):
            return PermissionVerdict("allow", f"{self.mode} mode allows it inside the sandbox")
        verdict = case.allowed()
        if verdict.decision == "ask" and reachable and self.mode == "auto":
            return PermissionVerdict("allow", "the sandbox may reach this host")
        return verdict


@dataclass
class _Case:
    permissions: Permissions
    tool: str
    intent: Intent
    resolve: Resolve

    @cached_property
    def script(self) -> shell.Script:
        return shell.parse(self.intent.command or "")

    @cached_property
    def written(self) -> list[str | None]:
        return [path and self._absolute(path) for path in self.script.writes]

    @cached_property
    def _real(self) -> dict[str, str]:
        return {path: self.resolve(path) for path in (*self.intent.paths, *self.written) if path}

    @property
    def named_host(self) -> tuple[str, ...]:
        return (hostnames.join_authority(self.intent.host, self.intent.port),) if self.intent.host else ()

    def caught_by(self, rules: Iterable[PermissionRule]) -> PermissionRule | None:
        return next((rule for rule in rules if self._catches(rule)), None)

    def unchecked_by(self, rules: Iterable[PermissionRule]) -> PermissionRule | None:
        rule = next((rule for rule in rules if rule.specifier and rule.names(self.tool)), None)
        return rule if rule and self.script.opaque else None

    def _catches(self, rule: PermissionRule) -> bool:
        intent = self.intent
        if not rule.specifier:
            return rule.names(self.tool) or (rule.tool == "Edit" and intent.effect == "edit")
        if rule.tool in (*READERS, *EDITORS):
            # What may not be read may not be changed either, since an edit shows what it replaces.
            applies = rule.tool in READERS or intent.effect != "read"
            paths = (*intent.paths, *self.written) if applies else ()
            return any(
                rule.matches_path(path) or rule.matches_path(self._real[path]) for path in paths if path
            )
        if not rule.names(self.tool):
            return False
        if intent.command is not None:
            return any(map(rule.matches_text, (intent.command.strip(), *self.script.guises)))
        if intent.host:
            return rule.matches_host(intent.host, intent.port, denying=True)
        # A specifier that a tool has no use for must not make a denial void.
        return intent.subject is None or rule.matches_text(intent.subject)

    def allowed(self) -> PermissionVerdict:
        intent = self.intent
        rules = [rule for rule in self.permissions.allow if rule.names(self.tool)]
        if intent.host:
            return self._host_allowed(intent.host, rules)
        if whole := next((rule for rule in rules if not rule.specifier), None):
            return self._verdict({whole.text: whole})
        if intent.command is not None:
            return self._command_allowed(intent.command.strip(), rules)
        if intent.effect == "edit" and intent.paths:
            return self._verdict({self._edit_rule(path): self._editable(path) for path in intent.paths})
        if intent.subject is None:
            return self._verdict({self.tool: None})
        found = next((rule for rule in rules if rule.matches_text(intent.subject)), None)
        return self._verdict({f"{self.tool}({intent.subject})": found})

    def _host_allowed(self, host: str, rules: list[PermissionRule]) -> PermissionVerdict:
        port = self.intent.port
        fitting = [rule for rule in rules if rule.matches_host(host, port, denying=False)]
        found = min(fitting, key=lambda rule: rule.domain.wildcard, default=None)
        domain = hostnames.join_authority(host, None if port in WEB_PORTS else port)
        verdict = self._verdict({f"WebFetch(domain:{domain})": found})
        return replace(verdict, opened=(found.opens(host, port),) if found else self.named_host)

    def _command_allowed(self, command: str, rules: list[PermissionRule]) -> PermissionVerdict:
        if exact := next((rule for rule in rules if rule.specifier == command and "*" not in command), None):
            return self._verdict({exact.text: exact})
        if self.script.opaque or not self.script.parts:
            return PermissionVerdict("ask", "the command cannot be taken apart, so no pattern allows it")
        needs: dict[str, PermissionRule | None] = {}
        for part in self.script.parts:
            found = next((rule for rule in rules if any(map(rule.matches_text, part.spellings))), None)
            needs[f"{self.tool}({part.spellings[-1]})"] = found
        if self.permissions.mode != "acceptEdits":
            needs |= {self._edit_rule(path): self._editable(path) for path in self.written}
        return self._verdict(needs)

    def _editable(self, path: str | None) -> PermissionRule | None:
        for rule in self.permissions.allow:
            if not rule.specifier:
                if rule.tool == "Edit":
                    return rule
            elif path and rule.tool in EDITORS and rule.matches_path(self._real[path]):
                return rule
        return None

    def _edit_rule(self, path: str | None) -> str:
        if not path:
            return "Edit"
        inside = path.removeprefix(self.permissions.workspace + "/")
        return f"Edit({'/' if inside == path else './'}{glob.escape(inside)})"

    def _absolute(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.permissions.workspace, os.path.expanduser(path)))

    def _verdict(self, needs: dict[str, PermissionRule | None]) -> PermissionVerdict:
        """`needs` has the narrowest rule for each thing that the call does, and the rule that allows it."""
        if missing := tuple(wanted for wanted, rule in needs.items() if not rule):
            # A `*` in a command would become a wildcard in the rule, and allow more than was shown.
            exact = not any(re.match(r"(?!Edit\().*\*|.{2000}", wanted, re.DOTALL) for wanted in missing)
            return PermissionVerdict(
                "ask", f"no rule allows {', '.join(missing)[:500]}", wanted=missing if exact else ()
            )
        used = ", ".join(dict.fromkeys(rule.text for rule in needs.values() if rule))
        return PermissionVerdict("allow", f"allowed by {used}", used)
