"""The config tables of the agent's extensions."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from sandbox.policy.table import PathText, Seconds, Table, Text, Variable


def _matcher(text: str) -> str:
    try:
        re.compile("" if text.strip() == "*" else text)
    except re.error as error:
        raise ValueError(f"{text!r} is not a regular expression: {error}") from None
    return text.strip()


def _name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", text):
        raise ValueError(f"{text!r} must be made of letters, digits, - and _")
    return text


Name = Annotated[str, AfterValidator(_name)]


class Hook(Table):
    command: Text = Field(description="A shell command, which gets JSON on stdin.")
    matcher: Annotated[str, AfterValidator(_matcher)] = Field("", description="Tool names, as in Edit|Write.")
    timeout: Seconds = Field(60, description="How long it may take.")
    host: bool = Field(False, description="Run it outside the sandbox. Only your own config may say so.")


class Hooks(Table):
    PreToolUse: tuple[Hook, ...] = ()
    PostToolUse: tuple[Hook, ...] = ()
    UserPromptSubmit: tuple[Hook, ...] = ()
    Stop: tuple[Hook, ...] = ()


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
        None, description="Whether it sees them. Unset, it does unless it is the project's and has grants."
    )
    timeout: Seconds = Field(120, description="How long its start, or a call, may take.")


class CustomTool(Table):
    description: Text = Field(description="What the model is told.")
    command: tuple[Text, ...] = Field(min_length=1, description="An argv. It gets the arguments on stdin.")
    parameters: dict[str, Any] = Field({"type": "object", "properties": {}}, description="A JSON Schema.")
    timeout: Seconds = Field(120, description="How long a call may take.")


class ExtensionTables(Table):
    """Each field here is a top-level table of the config."""

    hooks: Hooks = Field(default_factory=Hooks)
    mcp: dict[Name, McpServer] = Field({}, description="MCP servers, by name.")
    tools: dict[Name, CustomTool] = Field({}, description="Tools of your own, by name.")
