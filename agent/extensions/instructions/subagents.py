"""The `Agent` tool: the same loop in a fresh context, on the parent's budget and under its rules."""

import os
import re
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from pydantic import Field

from ...core.conversation import Conversation
from ...core.tool import Arguments, Intent, Refused, ToolContext, ToolError, ToolOutput, TypedTool, Unlisted
from ...permissions.evaluate import Permissions
from ...permissions.rules import READERS, PermissionRule
from ..host import ExtensionHost
from . import catalogue
from .catalogue import Catalogue
from .documents import UNSUPPORTED, Document
from .omissions import Omissions
from .skills import Skill
from .sources import SourceFile

FOLDERS = (".sandbox/agents", ".claude/agents")
_READ_ONLY_TOOLS = frozenset(
    {"Read", "Grep", "Glob", "WebFetch", "WebSearch", "Skill", "TaskList", "TaskGet"}
)
_CLOSING_INSTRUCTIONS = (
    "Your last message is all that the agent who called you will see, so make it complete."
)
_SUPPORTED_FIELDS = (
    "name",
    "description",
    "tools",
    "disallowedTools",
    "permissionMode",
    "maxTurns",
    "skills",
)
# In these, as in all but `plan`, a subagent has its parent's mode.
_INHERITING_MODES = ("default", "manual", "acceptedits", "auto", "bypasspermissions")


@dataclass(frozen=True)
class Subagent:
    description: str
    instructions: str
    tools: tuple[PermissionRule, ...] | None  # None stands for all of the parent's tools.
    disallowed: tuple[PermissionRule, ...] = ()
    read_only: bool = False
    max_turns: int | None = None
    path: str = ""

    def may_use(self, tool: str) -> bool:
        """A subagent cannot start another. A rule with a specifier grants no tool but Bash, and disallows the whole."""
        if tool == "Agent" or catalogue.disallows(self.disallowed, tool):
            return False
        if self.read_only and tool not in _READ_ONLY_TOOLS:
            return False
        return self.tools is None or any(
            rule.matches_tool(tool) and (not rule.specifier or rule.tool == "Bash") for rule in self.tools
        )

    def check_command(self, intent: Intent, context: ToolContext) -> None:
        """Raise Refused unless its `tools`, as allow rules, cover all of a call to Bash."""
        if self.tools is None:
            return
        rules = tuple(rule for rule in self.tools if rule.tool == "Bash" or not rule.specifier)
        permissions = Permissions(context.env.workspace, "ask", rules, (), (), context.env.cwd)
        if permissions.evaluate("Bash", intent).decision != "allow":
            raise Refused(f"you may run only: {', '.join(rule.text for rule in rules if rule.specifier)}")


def _built_in() -> dict[str, Subagent]:
    readers = tuple(PermissionRule.parse(name, "/") for name in READERS)
    explore = "Find the answer in the workspace's files. Give exact paths and line numbers."
    plan = "Study the workspace's files, then give a plan in steps, with the files that each step changes."
    return {
        "general-purpose": Subagent(
            "the default; has all your tools", "Do the task, and check the result.", None
        ),
        "explorer": Subagent("or Explore; searches and reads code, and changes nothing", explore, readers),
        "Plan": Subagent("reads code and plans a change", plan, readers),
    }


def load(
    files: Iterable[SourceFile], skills: Mapping[str, Skill], room: int, omissions: Omissions
) -> Catalogue[Subagent]:
    """The first file of a name wins. `skills` are those that may be preloaded, in up to `room` characters."""
    found = Catalogue[Subagent]("subagent", omissions)

    def preloaded(document: Document) -> str:
        text = ""
        for name in document.words("skills"):
            if (skill := skills.get(name)) and len(text) + len(skill.body) <= room:
                text += (
                    f"\n\n# The skill {name}, whose files are in {os.path.dirname(skill.path)}\n{skill.body}"
                )
            else:
                omissions.add("skills that are missing, too long or not fit to preload", document.path, name)
        return text

    for file in files:
        stem = os.path.splitext(os.path.basename(file.path))[0]
        found.add(file, stem, lambda document: _subagent(document, preloaded, omissions), named=True)
    built_in = _built_in()
    if "explorer" in found:
        built_in["Explore"] = built_in.pop("explorer")
    elif "Explore" not in found:
        found.aliases = {"Explore": "explorer"}
    found.entries |= {name: subagent for name, subagent in built_in.items() if name not in found}
    return found


def _subagent(document: Document, preloaded: Callable[[Document], str], omissions: Omissions) -> Subagent:
    if not (description := document.text("description")):
        raise ValueError("it has no front matter with a description")
    mode, turns = document.text("permissionMode"), document.text("maxTurns")
    if mode.lower() not in ("", "plan", *_INHERITING_MODES):
        raise ValueError(f"permissionMode: {mode[:50]} is not supported")
    if turns and not re.fullmatch(r"[1-9][0-9]{0,8}", turns):
        raise ValueError("its maxTurns is not a whole number above 0")
    tools = None if document.get("tools") is None else document.rules("tools")
    disallowed, read_only = document.rules("disallowedTools"), mode.lower() == "plan"
    instructions = document.body + preloaded(document)
    if mode.lower() in _INHERITING_MODES:
        omissions.add(UNSUPPORTED, document.path, f"permissionMode: {mode}")
    if tools == ():
        omissions.add("has no tools, as its list of them is empty", document.path)
    document.report_unsupported(_SUPPORTED_FIELDS, omissions)
    partial = (rule for rule in tools or () if rule.tool != "Bash")
    catalogue.report_partial(document.path, (*partial, *disallowed), omissions)
    return Subagent(
        description, instructions, tools, disallowed, read_only, int(turns or 0) or None, document.path
    )


def report_unknown_tools(
    subagents: Catalogue[Subagent], tools: Collection[str], omissions: Omissions
) -> None:
    """A misspelt name in `disallowedTools` would disallow nothing."""
    for subagent in subagents.entries.values():
        for rule in (*(subagent.tools or ()), *subagent.disallowed):
            if not any(map(rule.matches_tool, tools)):
                omissions.add(
                    "tools that a subagent names, and that do not exist here", subagent.path, rule.text
                )


class _AgentArguments(Arguments):
    prompt: str = Field(min_length=1, description="The whole task: it sees nothing else.")
    subagent_type: str = ""
    # Claude Code's other arguments are accepted, but not offered.
    description: Unlisted[str] = ""
    model: Unlisted[str] = ""
    effort: Unlisted[str] = ""
    name: Unlisted[str] = ""
    run_in_background: Unlisted[bool] = False
    isolation: Unlisted[str] = ""


_NOT_HONOURED = {
    "model": "it used your model",
    "effort": "it used your reasoning effort",
    "name": "it cannot be addressed again",
    "run_in_background": "it has finished, and this is its answer",
}


class Delegate(TypedTool[_AgentArguments]):
    name, arguments_model = "Agent", _AgentArguments

    def __init__(self, host: ExtensionHost, subagents: Catalogue[Subagent], context_window: int) -> None:
        self._host, self._subagents = host, subagents
        self._running = threading.local()
        listing = subagents.listing(subagents.entries, context_window)
        self.description = f"Hand a task to a subagent and get its answer. The types:{listing}"

    def observe(self, conversation: Conversation) -> None:
        """Called with the conversation that this thread's subagent is about to have."""
        self._running.conversation = conversation

    def plan(self, arguments: _AgentArguments, context: ToolContext) -> Intent:
        if arguments.isolation:
            raise ToolError(
                "isolation is not supported: without it, the subagent works on the same files as you"
            )
        # Read-only subagents run concurrently, and any other runs alone. Each of a subagent's own calls is
        # authorised as the parent's are.
        read_only = _READ_ONLY_TOOLS.issuperset(self._tools(name := self._name(arguments)))
        return Intent(
            "read" if read_only else "internal",
            f"{name}: {arguments.prompt[:200]}",
            subject=name,
            other_subjects=self._subagents.spellings(name),
            arguments={"subagent_type": name},
        )

    def act(self, arguments: _AgentArguments, context: ToolContext) -> ToolOutput:
        name, started = self._name(arguments), time.monotonic()
        instructions = f"{self._subagents.entries[name].instructions}\n\n{_CLOSING_INSTRUCTIONS}"
        outcome = self._host.delegate(name, instructions, arguments.prompt, self._tools(name))
        if outcome.status != "finished":
            raise ToolError(f"the subagent did not finish: {outcome.reason}")
        conversation: Conversation = self._running.conversation
        response = {
            "status": "completed",
            "prompt": arguments.prompt,
            "agentId": context.call,
            "agentType": name,
            "content": [{"type": "text", "text": outcome.answer}],
            "totalDurationMs": round((time.monotonic() - started) * 1000),
            "totalTokens": conversation.state.get("measured", (0, 0))[0],
            "totalToolUseCount": sum(item["type"] == "function_call" for item in conversation.items),
        }
        notes = [
            f"\n[{field} is not supported: {instead}]"
            for field, instead in _NOT_HONOURED.items()
            if getattr(arguments, field) not in ("", False, "inherit")
        ]
        return ToolOutput(outcome.answer + "".join(notes), response=response)

    def _name(self, arguments: _AgentArguments) -> str:
        name = self._subagents.resolve(arguments.subagent_type or "general-purpose")
        if name not in self._subagents.entries:
            raise self._subagents.no_such(name, self._subagents.entries)
        return name

    def _tools(self, name: str) -> list[str]:
        return list(filter(self._subagents.entries[name].may_use, self._host.tool_names))
