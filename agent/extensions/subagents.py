"""The `Agent` tool: the same loop in a fresh context, on the parent's budget and under its rules."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from pydantic import Field

from sandbox.util import paths
from sandbox.util.errors import PolicyError

from ..core.tool import Arguments, Intent, ToolContext, ToolError, ToolOutput, TypedTool
from ..environment import SandboxEnvironment
from ..permissions.rules import READERS, PermissionRule, equivalent_names, split_list
from ..permissions.settings import Notify
from . import documents
from .host import ExtensionHost

_FOLDERS = (".claude/agents", ".sandbox/agents")
_READ_ONLY_TOOLS = frozenset(
    {"Read", "Grep", "Glob", "WebFetch", "WebSearch", "Skill", "TaskList", "TaskGet"}
)
_CLOSING_INSTRUCTIONS = (
    "Your last message is all that the agent who called you will see, so make it complete."
)


@dataclass(frozen=True)
class Subagent:
    description: str
    instructions: str
    tools: tuple[PermissionRule, ...] | None  # None stands for all of the parent's tools.
    disallowed: tuple[PermissionRule, ...] = ()

    def may_use(self, tool: str) -> bool:
        """A subagent cannot start another. A rule with a specifier grants nothing, and disallows the whole tool."""
        if tool == "Agent" or any(
            rule.matches_tool(name) for rule in self.disallowed for name in equivalent_names(tool)
        ):
            return False
        return self.tools is None or any(
            rule.matches_tool(tool) and not rule.specifier for rule in self.tools
        )


def find(env: SandboxEnvironment, include_user: bool, notify: Notify) -> dict[str, Subagent]:
    readers = tuple(PermissionRule.parse(name, "/") for name in READERS)
    instructions = "Find the answer in the workspace's files. Give exact paths and line numbers."
    found = {"explorer": Subagent("searches and reads code, and changes nothing", instructions, readers)}
    workspace_files = documents.read_in_sandbox(env, [f"{env.workspace}/{name}" for name in _FOLDERS], ".md")
    for document in documents.parse_all(
        chain(_user_files(env, notify) if include_user else (), workspace_files), notify
    ):
        document.warn_unsupported(("name", "description", "tools", "disallowedtools"), notify)
        try:
            tools, disallowed = (_rules(document.fields.get(field)) for field in ("tools", "disallowedtools"))
        except PolicyError as error:
            notify(f"{document.path} is passed over: {error}")
            continue
        if partial := [rule.text for rule in (*(tools or ()), *(disallowed or ())) if rule.specifier]:
            notify(
                f"{document.path}: a subagent has a tool whole or not at all, so it has none for {partial[0]}"
            )
        name = document.text("name")[:64] or document.path.rpartition("/")[2].removesuffix(".md")
        found[name] = Subagent(document.text("description")[:1024], document.body, tools, disallowed or ())
    return dict(sorted(found.items()))


def _user_files(env: SandboxEnvironment, notify: Notify) -> Iterator[tuple[str, bytes]]:
    for folder in (paths.home() / _FOLDERS[0], paths.config() / "agents"):
        for path in sorted(folder.glob("*.md")):
            try:
                yield str(path), env.read_user_file(path)
            except PolicyError as error:
                notify(f"{path} is passed over: {error}")


def _rules(value: object) -> tuple[PermissionRule, ...] | None:
    if value is None or value == "":
        return None
    words = split_list(value) if isinstance(value, str) else value
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise PolicyError("its tools must be a list of names")
    return tuple(PermissionRule.parse(word, "/") for word in words)


class _AgentArguments(Arguments):
    subagent_type: str
    prompt: str = Field(min_length=1, description="The whole task: it sees nothing else.")


class Delegate(TypedTool[_AgentArguments]):
    name, arguments_model = "Agent", _AgentArguments

    def __init__(self, host: ExtensionHost, subagents: dict[str, Subagent]) -> None:
        self._host, self._subagents = host, subagents
        listing = "".join(f"\n- {name}: {subagent.description}" for name, subagent in subagents.items())
        self.description = f"Hand a task to a subagent and get its answer. The types:{listing}"

    def plan(self, arguments: _AgentArguments, context: ToolContext) -> Intent:
        # Read-only subagents run concurrently, and any other runs alone. Each of a subagent's own calls is
        # authorised as the parent's are.
        read_only = _READ_ONLY_TOOLS.issuperset(self._tools(name := arguments.subagent_type))
        return Intent("read" if read_only else "internal", f"{name}: {arguments.prompt[:200]}", subject=name)

    def act(self, arguments: _AgentArguments, context: ToolContext) -> ToolOutput:
        name = arguments.subagent_type
        instructions = f"{self._subagents[name].instructions}\n\n{_CLOSING_INSTRUCTIONS}"
        outcome = self._host.delegate(name, instructions, arguments.prompt, self._tools(name))
        if outcome.status != "finished":
            raise ToolError(f"the subagent did not finish: {outcome.reason}")
        return ToolOutput(outcome.answer)

    def _tools(self, name: str) -> list[str]:
        if name not in self._subagents:
            raise ToolError(f"there is no such subagent. The types are: {', '.join(self._subagents)}")
        return [tool for tool in self._host.tool_names if self._subagents[name].may_use(tool)]
