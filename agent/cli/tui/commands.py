"""The chat's slash commands. Each may block, and returns the text to show."""

import shlex

from sandbox.policy.models import Policy
from sandbox.review.changes import Changes
from sandbox.util.errors import SandboxError
from sandbox.util.text import pluralize

from ...agent import Agent
from ...permissions.evaluate import Decision
from ...permissions.rules import EDITORS, READERS, PermissionRule

HELP = """/permissions                      show the rules
/permissions allow|ask|deny RULE  add a rule for this workspace
/permissions remove RULE          take one away
/permissions mode MODE            auto, ask, acceptEdits or plan
/diff [PATH...]                   show the held changes
/apply [PATH...]                  bring them into the workspace
/compact [FOCUS]                  replace the history by a summary
/mcp  /tasks  /help  /quit
Esc interrupts. Up recalls. Tab and Enter, or a click, unfold a call."""
_KINDS: tuple[Decision, ...] = ("deny", "ask", "allow")


def run_command(agent: Agent, line: str) -> str:
    name, _, rest = line.partition(" ")
    rest = rest.strip()
    match name.lower():
        case "/permissions":
            return _permissions(agent, rest)
        case "/diff":
            return Changes(agent.run_id).diff(*_paths(rest))
        case "/apply":
            return _apply(agent, _paths(rest))
        case "/compact":
            return agent.compact(rest).reason
        case "/tasks":
            return agent.extensions.tasks.listing()
        case "/mcp":
            servers = agent.extensions.mcp.connections if agent.extensions.mcp else ()
            lines = (
                f"{server.name}: {server.problem or ', '.join(tool.name for tool in server.tools)}"
                for server in servers
            )
            return "\n".join(lines) or "no MCP servers; add one under [mcp] in the config"
        case "/help":
            return HELP
    raise SandboxError(f"there is no command {name}; /help lists them")


def _paths(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise SandboxError(f"cannot read those paths: {error}") from None


def _permissions(agent: Agent, arguments: str) -> str:
    verb, _, rule = arguments.partition(" ")
    approver, verb = agent.approver, verb.lower()
    before = approver.settings.deny
    if verb == "mode":
        approver.set_mode(Policy(permissions={"mode": rule}).permissions.mode)
    elif verb == "remove":
        for kind in _KINDS:
            approver.remove(kind, rule)
    elif verb in _KINDS:
        approver.add(verb, rule, save=True)
    elif verb:
        raise SandboxError("write /permissions allow, ask, deny, remove or mode, and then a rule or a mode")
    lines = [f"mode: {approver.settings.mode}"]
    lines += [f"{kind}: {text}" for kind in _KINDS for text in getattr(approver.settings, kind)]
    changed = (PermissionRule.parse(text, "/") for text in set(before) ^ set(approver.settings.deny))
    if any(denial.specifier and denial.tool in (*READERS, *EDITORS) for denial in changed):
        if agent.env.name:
            lines.append(
                f"that binds the file tools, but not scripts, since {agent.env.name} keeps its own mounts"
            )
        else:
            with agent.restarting():
                lines.append("the sandbox was restarted, so that scripts are bound too")
    return "\n".join(lines)


def _apply(agent: Agent, paths: list[str]) -> str:
    Changes(agent.run_id).summary(*paths)  # With nothing to apply, this raises before the sandbox is closed.
    if name := agent.env.name:
        raise SandboxError(
            f"others may be using {name}; in a shell, run: sandbox stop {name} && sandbox apply {name}"
        )
    with agent.restarting() as run:
        warnings = agent.env.sandbox.warnings
        applied = Changes(run).apply(*paths)
    lines = [
        *warnings,
        f"applied {pluralize(len(applied.paths), 'change')}; to take that back: sandbox apply --undo {run}",
    ]
    lines += [
        f"held back {path}: {reason}; to apply it: /apply {path}"
        for path, reason in applied.held_back.items()
    ]
    return "\n".join(lines)
