"""The points at which the loop calls hooks. This base class does nothing at each."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from .tool import Tool, ToolContext, ToolOutput


@dataclass(frozen=True)
class HookDecision:
    """A PreToolUse hook's result. `allow` skips a question that only the mode asks: rules and plan mode win."""

    decision: Literal["allow", "ask", "deny"] | None = None
    reason: str = ""
    # Replaces the model's arguments. The permissions are evaluated on the new ones.
    arguments: Mapping[str, Any] | None = None
    context: str = ""  # Text to add to the tool's output.


def with_notes(output: ToolOutput, notes: Iterable[str]) -> ToolOutput:
    added = "".join(f"\n[hook] {note}" for note in dict.fromkeys(notes) if note)
    return replace(output, text=output.text + added)


class HookPoints:
    """The methods about a tool call are called from several threads."""

    def pre_tool_use(self, tool: Tool, arguments: Mapping[str, Any], context: ToolContext) -> HookDecision:
        """Called before the permissions are evaluated. Any exception refuses the call."""
        return HookDecision()

    def permission_request(
        self, tool: Tool, arguments: Mapping[str, Any], context: ToolContext
    ) -> HookDecision:
        """Called before the user is asked about a call. It cannot change the arguments."""
        return HookDecision()

    def with_environment(self, tool: Tool, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """The arguments to run an authorised call with, which may set variables that hooks have exported."""
        return arguments

    def post_tool_use(
        self, tool: Tool, arguments: Mapping[str, Any], output: ToolOutput, context: ToolContext
    ) -> ToolOutput:
        """Called after a tool has returned. Returns the output that the model is shown."""
        return output

    def post_tool_use_failure(
        self, tool: Tool, arguments: Mapping[str, Any], output: ToolOutput, context: ToolContext
    ) -> ToolOutput:
        """Likewise, after a tool has raised an error or returned one."""
        return output

    def user_prompt_submit(self, prompt: str) -> str:
        """Returns text to add after the user's prompt. Raising Refused drops the prompt."""
        return ""

    def pre_compact(self, trigger: Literal["auto", "manual"], focus: str) -> None:
        """Called before the history is replaced by a summary. Raising Refused keeps the history."""

    def after_compact(self) -> str:
        """Returns text to add after the summary."""
        return ""

    def stop(self, answer: str, continued: bool) -> str | None:
        """Returns a reason for the model to go on, or None. `continued` is true if this task has had one."""
        return None
