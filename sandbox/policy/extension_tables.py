"""The config tables of the agent's extensions."""

import re
import shlex
from typing import Annotated, Any, Literal, Self

from sandbox.policy.table import (
    AfterValidator,
    ConfigDict,
    Field,
    PathText,
    Seconds,
    Table,
    Text,
    Variable,
    model_validator,
)

# The events about one tool call, and those at which a hook can refuse something.
TOOL_EVENTS = ("PreToolUse", "PermissionRequest", "PostToolUse", "PostToolUseFailure")
GUARD_EVENTS = ("PreToolUse", "PermissionRequest", "UserPromptSubmit", "Stop", "SubagentStop", "PreCompact")


def matcher_pattern(matcher: str) -> re.Pattern[str]:
    """Python's syntax, and also JavaScript's spelling of named groups and of any character."""
    text = re.sub(r"\\k<(\w+)>", r"(?P=\1)", re.sub(r"\(\?<(?=\w)", "(?P<", matcher)).replace("[^]", ".")
    return re.compile(".*" if text in ("", "*") else text)


def _matcher(text: str) -> str:
    try:
        matcher_pattern(text.strip())
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"{text!r} is not a regular expression: {error}") from None
    return text.strip()


def _name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", text):
        raise ValueError(f"{text!r} must be made of letters, digits, - and _")
    return text


Name = Annotated[str, AfterValidator(_name)]


class Hook(Table):
    model_config = ConfigDict(serialize_by_alias=True)

    command: Text = Field(description="A shell command, or with `args` a program. It gets JSON on stdin.")
    args: tuple[Text, ...] | None = Field(None, description="The program's arguments. No shell reads them.")
    matcher: Annotated[str, AfterValidator(_matcher)] = Field("", description="Tool names, as in Edit|Write.")
    condition: Text | None = Field(None, alias="if", description="A rule for the call, as in Bash(git *).")
    timeout: Seconds = Field(60.0, description="How long it may take.")
    on_failure: Literal["block", "continue"] | None = Field(None, description="What a crash or timeout does.")
    background: bool = Field(False, alias="async", description="Do not wait for it. It cannot block.")
    host: bool = Field(False, description="Run it outside the sandbox. Only your own config may say so.")

    @model_validator(mode="before")
    @classmethod
    def _without_empty_matcher(cls, given: object) -> object:
        """Layers and saved policies are merged by the keys that they set, so a hook must have one spelling."""
        if isinstance(given, dict) and given.get("matcher") == "":
            return {key: value for key, value in given.items() if key != "matcher"}
        return given

    @property
    def line(self) -> str:
        """The whole command, by which a hook is named and identified."""
        return self.command if self.args is None else shlex.join((self.command, *self.args))


class Hooks(Table):
    PreToolUse: tuple[Hook, ...] = ()
    PermissionRequest: tuple[Hook, ...] = ()
    PostToolUse: tuple[Hook, ...] = ()
    PostToolUseFailure: tuple[Hook, ...] = ()
    UserPromptSubmit: tuple[Hook, ...] = ()
    Stop: tuple[Hook, ...] = ()
    SubagentStart: tuple[Hook, ...] = ()
    SubagentStop: tuple[Hook, ...] = ()
    PreCompact: tuple[Hook, ...] = ()
    PostCompact: tuple[Hook, ...] = ()
    SessionStart: tuple[Hook, ...] = ()
    SessionEnd: tuple[Hook, ...] = ()

    @model_validator(mode="after")
    def _conditions_have_a_call(self) -> Self:
        for event, hooks in self:
            if event not in TOOL_EVENTS and any(hook.condition for hook in hooks):
                raise ValueError(f"`if` is about a tool call, so a {event} hook that has it would never run")
        return self


class McpServer(Table):
    command: tuple[Text, ...] = Field((), description="The argv of a server on stdio.")
    url: Text | None = Field(None, description="A server of streamable HTTP.")
    headers: dict[str, Text] = Field({}, description="For `url`. ${VARIABLE} is replaced.")
    env: dict[Variable, Text] = Field({}, description="For `command`. ${VARIABLE} is replaced.")
    allow: tuple[Text, ...] = Field((), description="Network rules for this server's sandbox.")
    read: tuple[PathText, ...] = Field((), description="Paths that it may read, beside the workspace.")
    write: tuple[PathText, ...] = Field((), description="Paths that it may write, with no review.")
    secrets: dict[Variable, tuple[Text, ...]] = Field({}, description="As the [secrets] table, for it alone.")
    held_changes: bool | None = Field(
        None, description="Whether it sees held changes. Unset, it does where that is safe."
    )
    timeout: Seconds = Field(120.0, description="How long its start, or a call, may take.")


class CustomTool(Table):
    description: Text = Field(description="What the model is told.")
    command: tuple[Text, ...] = Field(min_length=1, description="An argv. It gets the arguments on stdin.")
    parameters: dict[str, Any] = Field({"type": "object", "properties": {}}, description="A JSON Schema.")
    timeout: Seconds = Field(120.0, description="How long a call may take.")


class ExtensionTables(Table):
    """Each field here is a top-level table of the config."""

    hooks: Hooks = Field(default_factory=Hooks)
    mcp: dict[Name, McpServer] = Field({}, description="MCP servers, by name.")
    tools: dict[Name, CustomTool] = Field({}, description="Tools of your own, by name.")
