"""Evaluates a tool call: deny rules, then ask rules, then allow rules, then the mode. Nothing here does I/O."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Literal

from wcmatch import glob

from sandbox.policy import hostnames
from sandbox.policy.agent_tables import Mode, PermissionSettings
from sandbox.policy.rules import WEB_PORTS

from ..core.tool import Intent
from . import shell
from .rules import EDITORS, JOBS, READERS, PermissionRule, equivalent_names, spellings

Decision = Literal["allow", "ask", "deny"]
Resolve = Callable[[str], str]  # Resolves a path's symlinks, inside the sandbox.


@dataclass(frozen=True)
class PermissionVerdict:
    decision: Decision
    reason: str
    rule: str | None = None
    suggested_rules: tuple[str, ...] = ()  # Allow rules that would make this question unnecessary.
    network_rules: tuple[str, ...] = ()  # Extra allow rules for the proxy, for this call only.


@dataclass(frozen=True)
class Permissions:
    """The parsed rules and the mode."""

    workspace: str
    mode: Mode
    allow: tuple[PermissionRule, ...]
    ask: tuple[PermissionRule, ...]
    deny: tuple[PermissionRule, ...]
    cwd: str  # Where commands start.

    @classmethod
    def of(cls, settings: PermissionSettings, workspace: str, cwd: str = "") -> "Permissions":
        def parsed(rules: Iterable[str]) -> tuple[PermissionRule, ...]:
            return tuple(PermissionRule.parse(text, workspace) for text in dict.fromkeys(rules))

        return cls(
            workspace,
            settings.mode,
            parsed(settings.allow),
            parsed(settings.ask),
            parsed(settings.deny),
            cwd or workspace,
        )

    def removing_rule(self, tool: str) -> PermissionRule | None:
        """The bare name in deny that removes a tool. Job tools go with Bash, and ApplyPatch with Edit or Write."""
        names = (tool, "Bash") if tool in JOBS else equivalent_names(tool)
        return next(
            (rule for rule in self.deny if not rule.specifier and any(map(rule.matches_tool, names))), None
        )

    def evaluate(
        self, tool: str, intent: Intent, resolve: Resolve = str, *, reachable: bool = False
    ) -> PermissionVerdict:
        """`reachable` says that the sandbox's own network rules allow the intent's host."""
        evaluation = _Evaluation(self, tool, intent, resolve)
        with_specifier = (rule for rule in self.deny if rule.specifier)
        if rule := self.removing_rule(tool) or evaluation.first_restriction(with_specifier):
            return PermissionVerdict("deny", f"denied by the rule {rule.text}", rule.text)
        if self.mode == "plan" and intent.effect in ("edit", "execute", "external"):
            return PermissionVerdict("deny", "plan mode only reads: answer with a plan")
        if rule := evaluation.first_restriction(self.ask):
            return PermissionVerdict(
                "ask",
                f"the rule {rule.text} asks for it",
                rule.text,
                network_rules=evaluation.exact_host_rule,
            )
        if intent.command is not None and (rule := evaluation.first_uncheckable((*self.deny, *self.ask))):
            return PermissionVerdict(
                "ask", f"it cannot be checked against {rule.text}: write it more plainly", rule.text
            )
        if intent.effect in ("read", "internal"):
            return PermissionVerdict("allow", "it changes nothing")
        if (self.mode, intent.effect) in (("auto", "edit"), ("auto", "execute"), ("acceptEdits", "edit")):
            return PermissionVerdict("allow", f"{self.mode} mode allows it inside the sandbox")
        verdict = evaluation.allowed()
        if verdict.decision == "ask" and reachable and self.mode == "auto":
            return PermissionVerdict("allow", "the sandbox may reach this host")
        return verdict


@dataclass
class _Evaluation:
    """Matches one call against rules. Restrictions (deny and ask) match broadly, and allow rules narrowly."""

    permissions: Permissions
    tool: str
    intent: Intent
    resolve: Resolve

    @cached_property
    def script(self) -> shell.Script:
        return shell.parse(self.intent.command or "")

    @cached_property
    def redirect_targets(self) -> list[str | None]:
        return [path and self._absolute(path) for path in self.script.writes]

    @cached_property
    def _real_paths(self) -> dict[str, str]:
        return {path: self._real(path) for path in (*self.intent.paths, *self.redirect_targets) if path}

    def _real(self, path: str) -> str:
        """Each `..` leads up from the target of a symlink before it, and not from the symlink."""
        real, *rest = re.split(r"/\.\.(?=/|$)", path)
        for part in rest:
            real = os.path.dirname(self.resolve(real or "/")).rstrip("/") + part
        return self.resolve(real or "/")

    @property
    def exact_host_rule(self) -> tuple[str, ...]:
        return (hostnames.join_authority(self.intent.host, self.intent.port),) if self.intent.host else ()

    def first_restriction(self, rules: Iterable[PermissionRule]) -> PermissionRule | None:
        return next((rule for rule in rules if self._restricts(rule)), None)

    def first_uncheckable(self, rules: Iterable[PermissionRule]) -> PermissionRule | None:
        """The first rule with a pattern for this tool, if the command is unparseable and so might evade it."""
        rule = next((rule for rule in rules if rule.specifier and rule.matches_tool(self.tool)), None)
        return rule if rule and self.script.unparseable else None

    def _restricts(self, rule: PermissionRule) -> bool:
        intent, is_named = self.intent, any(map(rule.matches_tool, spellings(self.tool)))
        if not rule.specifier:
            return is_named or (rule.tool == "Edit" and intent.effect == "edit")
        if rule.tool in (*READERS, *EDITORS):
            # A Read rule also restricts edits, since an edit shows the text that it replaces.
            applies = rule.tool in READERS or intent.effect != "read"
            paths = (*intent.paths, *self.redirect_targets) if applies else ()
            return any(
                rule.matches_path(os.path.normpath(path)) or rule.matches_path(self._real_paths[path])
                for path in paths
                if path
            )
        if not is_named:
            return False
        if intent.command is not None:
            return any(map(rule.matches_text, (intent.command.strip(), *self.script.deny_candidates)))
        if intent.host:
            return rule.matches_host(intent.host, intent.port, denying=True)
        # If the tool has nothing to match a specifier against, the rule applies: fail closed.
        return intent.subject is None or any(map(rule.matches_text, (intent.subject, *intent.other_subjects)))

    def allowed(self) -> PermissionVerdict:
        """The verdict of the allow rules alone: allow if they cover all that the call does, and ask otherwise."""
        intent = self.intent
        rules = [rule for rule in self.permissions.allow if rule.matches_tool(self.tool)]
        if intent.host:
            return self._host_allowed(intent.host, rules)
        if bare := next((rule for rule in rules if not rule.specifier), None):
            return self._verdict({bare.text: bare})
        if intent.command is not None:
            return self._command_allowed(intent.command.strip(), rules)
        if intent.effect == "edit" and intent.paths:
            return self._verdict(
                {self._suggest_edit_rule(path): self._rule_allowing_edit(path) for path in intent.paths}
            )
        if intent.subject is None:
            return self._verdict({self.tool: None})
        found = next((rule for rule in rules if rule.matches_text(intent.subject)), None)
        return self._verdict({f"{self.tool}({intent.subject})": found})

    def _host_allowed(self, host: str, rules: list[PermissionRule]) -> PermissionVerdict:
        port = self.intent.port
        matching = [rule for rule in rules if rule.matches_host(host, port, denying=False)]
        found = min(matching, key=lambda rule: rule.domain.wildcard, default=None)
        domain = hostnames.join_authority(host, None if port in WEB_PORTS else port)
        verdict = self._verdict({f"WebFetch(domain:{domain})": found})
        return replace(
            verdict, network_rules=(found.network_rule(host, port),) if found else self.exact_host_rule
        )

    def _command_allowed(self, command: str, rules: list[PermissionRule]) -> PermissionVerdict:
        if exact := next((rule for rule in rules if rule.specifier == command and "*" not in command), None):
            return self._verdict({exact.text: exact})
        if self.script.unparseable or not self.script.commands:
            return PermissionVerdict("ask", "the command cannot be taken apart, so no pattern allows it")
        needs: dict[str, PermissionRule | None] = {}
        for simple in self.script.commands:
            found = next(
                (rule for rule in rules if any(map(rule.matches_text, simple.allow_candidates))), None
            )
            needs[f"{self.tool}({simple.allow_candidates[-1]})"] = found
        if self.permissions.mode != "acceptEdits":
            needs |= {
                self._suggest_edit_rule(path): self._rule_allowing_edit(path)
                for path in self.redirect_targets
            }
        return self._verdict(needs)

    def _rule_allowing_edit(self, path: str | None) -> PermissionRule | None:
        """Matches the real path only, so a symlink in an allowed folder cannot lead an edit out of it."""
        for rule in self.permissions.allow:
            if not rule.specifier:
                if rule.tool == "Edit":
                    return rule
            elif path and rule.tool in EDITORS and rule.matches_path(self._real_paths[path]):
                return rule
        return None

    def _suggest_edit_rule(self, path: str | None) -> str:
        if not path:
            return "Edit"
        path = self._real_paths[path] if "/.." in path else path
        inside = path.removeprefix(self.permissions.workspace + "/")
        return f"Edit({'/' if inside == path else './'}{glob.escape(inside)})"

    def _absolute(self, path: str) -> str:
        """Any `..` is left for `_real`."""
        return str(PurePosixPath(self.permissions.cwd, os.path.expanduser(path)))

    def _verdict(self, needs: dict[str, PermissionRule | None]) -> PermissionVerdict:
        """`needs` maps the narrowest rule for each thing that the call does to the rule that allows it, if any."""
        if missing := tuple(text for text, rule in needs.items() if not rule):
            # A `*` in a command would become a wildcard in the rule, and allow more than was shown.
            exact = not any(re.match(r"(?!Edit\().*\*|.{2000}", text, re.DOTALL) for text in missing)
            return PermissionVerdict(
                "ask", f"no rule allows {', '.join(missing)[:500]}", suggested_rules=missing if exact else ()
            )
        used = ", ".join(dict.fromkeys(rule.text for rule in needs.values() if rule))
        return PermissionVerdict("allow", f"allowed by {used}", used)
