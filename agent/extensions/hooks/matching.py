"""Decides which hooks run for an event, by their `matcher` and `if`, and which of them may approve a call.

As with permission rules, what can refuse is matched broadly, and what can approve narrowly.
"""

import re
from collections.abc import Sequence

from sandbox.policy.extension_tables import TOOL_EVENTS, Hook, matcher_pattern
from sandbox.policy.models import Policy
from sandbox.util.errors import PolicyError

from ...core.tool import Intent
from ...permissions.evaluate import Permissions
from ...permissions.rules import BUILT_IN, OTHER_NAMES, PermissionRule, spellings, tool_name
from ...permissions.settings import Notify

# Claude Code's other names for a tool or a subagent.
_OTHER_NAMES = OTHER_NAMES | {"explorer": ("Explore",)}
_EXTENSION_TOOLS = ("Agent", "Skill", "TaskCreate", "TaskUpdate", "TaskList", "TaskGet")
_LIST = re.compile(r"[\w\s,|-]+")
_HINTS = {
    r"\w+\(": "a matcher has only names: put a rule such as Bash(git *) in the hook's `if`",
    r"mcp__(?!.*__)": "for all of a server's tools, write mcp__SERVER__.*",
}


def _names(name: str) -> tuple[str, ...]:
    return *spellings(name), *_OTHER_NAMES.get(name, ())


def _is_about(rule: PermissionRule, tool: str) -> bool:
    """As in a deny rule, Edit also stands for Write."""
    return any(map(rule.matches_tool, _names(tool))) or (rule.tool, tool) == ("Edit", "Write")


def matches(matcher: str, name: str) -> bool:
    """A matcher is a list of names, or else a regular expression that may match anywhere in a name."""
    names = _names(name)
    if _LIST.fullmatch(matcher):
        listed = {spelling.lower() for item in _items(matcher) for spelling in (item, tool_name(item))}
        return any(each.lower() in listed for each in names)
    return any(map(matcher_pattern(matcher).search, names))


def matches_exactly(matcher: str, name: str, *, anchored: bool) -> bool:
    """With no other names or letter case. If `anchored`, a pattern must match the whole name."""
    if _LIST.fullmatch(matcher):
        return name in _items(matcher)
    pattern = matcher_pattern(matcher)
    return bool(pattern.fullmatch(name) if anchored else pattern.search(name))


def _items(matcher: str) -> list[str]:
    return [item.strip() for item in re.split(r"[|,]", matcher)]


def condition_rule(condition: str, workspace: str = "/") -> PermissionRule:
    """Raises PolicyError unless `condition` is one rule."""
    rule = PermissionRule.parse(condition, workspace)
    if re.search(r"\)\s*(\|\|?|&&|,)\s*[A-Z]\w*\(", rule.specifier or ""):
        raise PolicyError(f"bad rule {condition!r}: `if` takes one rule, so write a hook for each")
    return rule


def may_meet(hook: Hook, tool: str, intent: Intent, workspace: str, cwd: str) -> bool:
    """Whether any part of a call meets the hook's `if`, or that cannot be told."""
    if not hook.condition:
        return True
    rule = condition_rule(hook.condition, workspace)
    if not _is_about(rule, tool):
        return False
    # A variable or a substitution may supply the words that follow the program's name.
    has_arguments = len((rule.specifier or "").rstrip(":* ").split()) > 1
    if not rule.specifier or (has_arguments and re.search(r"[$`]", intent.command or "")):
        return True
    return Permissions(workspace, "auto", (), (), (rule,), cwd).evaluate(tool, intent).rule is not None


def meets_wholly(hook: Hook, tool: str, intent: Intent, workspace: str, cwd: str) -> bool:
    """Whether the hook's `if`, as an allow rule, would cover all that a call does."""
    if not hook.condition:
        return True
    permissions = Permissions(workspace, "ask", (condition_rule(hook.condition, workspace),), (), (), cwd)
    return permissions.evaluate(tool, intent).decision == "allow"


def check(policy: Policy, notify: Notify) -> None:
    """Raise PolicyError for an `if` that cannot be read. With MCP servers, call `name_unmatched` once they run."""
    for hook in _tool_hooks(policy):
        try:
            condition_rule(hook.condition or "*")
        except PolicyError as error:
            raise PolicyError(f"the hook {hook.line!r} has a {error}") from None
    if not policy.mcp:
        name_unmatched(policy, (), notify)


def name_unmatched(policy: Policy, server_tools: Sequence[str], notify: Notify) -> None:
    names, unmatched = (*BUILT_IN, *_EXTENSION_TOOLS, *policy.tools, *server_tools), []
    for hook in _tool_hooks(policy):
        rule = condition_rule(hook.condition or "*")
        if not policy.mcp and "mcp" in hook.matcher + rule.tool:
            continue
        if not any(matches(hook.matcher, name) and _is_about(rule, name) for name in names):
            unmatched.append(
                f"{hook.matcher} if {hook.condition}".strip() if hook.condition else hook.matcher
            )
    if unmatched:
        hints = (
            hint for pattern, hint in _HINTS.items() if any(re.match(pattern, each) for each in unmatched)
        )
        notify(
            f"no tool here meets these hooks' matchers, so they never run: {'; '.join(dict.fromkeys(unmatched))}"
            + "".join(f"\n{hint}" for hint in hints)
        )


def _tool_hooks(policy: Policy) -> list[Hook]:
    return [hook for event in TOOL_EVENTS for hook in getattr(policy.hooks, event)]
