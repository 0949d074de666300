"""What a line that the user typed does: a built-in `/command`, a `!command`, or a turn of the agent's."""

import os
import re
import shlex
from collections.abc import Callable
from difflib import get_close_matches

from sandbox.policy.models import Policy
from sandbox.review.changes import Changes
from sandbox.util.errors import SandboxError
from sandbox.util.text import pluralize

from ...agent import Agent
from ...core.events import Notice, TaskOutcome
from ...permissions.evaluate import Decision
from ...permissions.rules import EDITORS, READERS, PermissionRule
from ...undo import Checkpoints
from .rendering import one_line

# Each command's arguments and description.
BUILT_IN = {
    "diff": ("[PATH...]", "show the held changes"),
    "apply": ("[PATH...]", "bring the held changes into the workspace"),
    "undo": ("", "take back the last turn's changes to files"),
    "clear": ("", "start a fresh context, with the same files"),
    "compact": ("[FOCUS]", "replace the history by a summary"),
    "model": ("[NAME]", "show or change the model"),
    "permissions": ("[...]", "show or change the rules and the mode"),
    "tasks": ("", "show the to-do list"),
    "mcp": ("", "show the MCP servers and their tools"),
    "help": ("", "list the commands and keys"),
    "quit": ("", "leave; so does /exit"),
}
IMMEDIATE = ("help", "tasks", "mcp")  # These are quick and change nothing, so they need not wait for a turn.
_KEYS = """\
@PATH   attach a file       !COMMAND  run it in the sandbox
Ctrl+J  add a line          Tab       complete
Ctrl+C  interrupt, or copy  Up        edit the queue, or recall
Ctrl+O  unfold everything   Page Up   scroll
Ctrl+D  leave               Shift+Tab go to a call; Enter unfolds it"""
_PERMISSIONS_USAGE = (
    "to change them: /permissions allow|ask|deny|remove RULE, or mode auto|ask|acceptEdits|plan"
)
_KINDS: tuple[Decision, ...] = ("deny", "ask", "allow")


class ShellLineFailed(Exception):
    """A `!command` was refused or did not exit with 0. Its call in the transcript says why."""


class ChatCommands:
    def __init__(self, agent: Agent, on_clear: Callable[[], None]) -> None:
        self._agent, self._on_clear = agent, on_clear
        self._checkpoints = Checkpoints(agent.env)

    @property
    def descriptions(self) -> dict[str, str]:
        return {name: text for name, (_, text) in BUILT_IN.items()} | self._users_own

    @property
    def _users_own(self) -> dict[str, str]:
        found = sorted(self._agent.extensions.commands.items())
        return {name: text for name, text in found if name.lower() not in (*BUILT_IN, "exit")}

    def check(self, line: str) -> str | None:
        """The name of the built-in command that a line is, if any. Raises SandboxError if it cannot be run."""
        if line == "!":
            raise SandboxError("write a command after the !, as in: !git status")
        word, *arguments = line.split(maxsplit=1)
        if not word.startswith("/") or word[1:] in self._users_own:
            return None
        name = "quit" if word.lower() == "/exit" else word[1:].lower()
        if name in BUILT_IN:
            if arguments and not BUILT_IN[name][0]:
                raise SandboxError(f"{word} takes no arguments")
            return name
        if name and (re.search(r"/|\.\w", name) or os.path.isdir(word.rstrip(".,:;?"))):
            return None  # A path.
        names = self.descriptions
        nearest = [each for each in names if name and name in each.lower()] or get_close_matches(
            name[:100], names
        )
        hint = f"did you mean /{nearest[0]}?" if nearest else "/help lists them"
        raise SandboxError(f"there is no command {word[:100]}; {hint}")

    def run(self, line: str) -> str:
        """Blocks, and returns the text to show. Raises SandboxError if the line was not carried out."""
        agent, rest = self._agent, "".join(line.split(maxsplit=1)[1:])
        match self.check(line):
            case "permissions":
                return _permissions(agent, rest)
            case "apply":
                return _apply(agent, _paths(rest))
            case "diff":
                return Changes(agent.run_id).diff(*_paths(rest))
            case "undo":
                agent.add_note(f"The user ran /undo. {(undone := self._checkpoints.undo())}")
                return undone
            case "clear":
                agent.clear()
                self._on_clear()
                return "The context is cleared. The sandbox and its files are as they were."
            case "compact":
                _require_finished(agent.compact(rest))
            case "model":
                if rest:
                    agent.set_model(rest)
                return f"the model is {'now ' * bool(rest)}{agent.model.name}"
            case "tasks":
                return agent.extensions.tasks.listing()
            case "mcp":
                return _servers(agent)
            case "help":
                return self._help()
            case None if line.startswith("!"):
                if not agent.run_for_user(line[1:].strip()):
                    raise ShellLineFailed
            case None:
                self._send(line)
        return ""

    def _send(self, text: str) -> None:
        self._checkpoint(self._checkpoints.mark)
        try:
            _require_finished(self._agent.send(text))
        finally:
            self._checkpoint(self._checkpoints.finish)

    def _checkpoint(self, step: Callable[[], object]) -> None:
        try:
            step()
        except SandboxError as error:
            self._checkpoints.forget()  # Or /undo would take back an earlier turn in this one's place.
            self._agent.interface.show(Notice(f"/undo cannot take this turn back: {error}"))

    def _help(self) -> str:
        own = [f"{f'/{name}':<19} {one_line(text)[:56]}" for name, text in self._users_own.items()]
        built_in = [f"{f'/{name} {arguments}':<19} {text}" for name, (arguments, text) in BUILT_IN.items()]
        return "\n\n".join(filter(None, (_KEYS, "\n".join(built_in), "\n".join(own))))


def _require_finished(outcome: TaskOutcome) -> None:
    if outcome.status != "finished":
        raise SandboxError(outcome.reason)


def _servers(agent: Agent) -> str:
    servers = agent.extensions.mcp.connections if agent.extensions.mcp else ()
    lines = (
        f"{server.name}: {server.problem or ', '.join(tool.name for tool in server.tools)}"
        for server in servers
    )
    return "\n".join(lines) or "no MCP servers; add one under [mcp] in the config"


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
    return "\n".join(lines if verb else [*lines, _PERMISSIONS_USAGE])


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
