"""The points at which the loop calls hooks. This base class does nothing at each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from .tool import ToolContext, ToolOutput


@dataclass(frozen=True)
class HookDecision:
    """A PreToolUse hook's result. `allow` skips a question that only the mode asks: rules and plan mode win."""

    decision: Literal["allow", "ask", "deny"] | None = None
    reason: str = ""
    # Replaces the model's arguments. The permissions are evaluated on the new ones.
    arguments: Mapping[str, Any] | None = None


class HookPoints:
    """The two tool hooks also run for subagents' calls, and are called from several threads."""

    def pre_tool_use(self, tool: str, arguments: Mapping[str, Any], context: ToolContext) -> HookDecision:
        """Called before the permissions are evaluated. Any exception refuses the call."""
        return HookDecision()

    def post_tool_use(
        self, tool: str, arguments: Mapping[str, Any], output: ToolOutput, context: ToolContext
    ) -> ToolOutput:
        """Called after a tool has run. Returns the output that the model is shown."""
        return output

    def user_prompt_submit(self, prompt: str) -> str:
        """Returns text to add after the user's prompt. Raising Refused drops the prompt."""
        return ""

    def pre_compact(self, trigger: Literal["auto", "manual"], focus: str) -> None:
        """Called before the history is replaced by a summary."""

    def after_compact(self) -> str:
        """Returns text to add after the summary."""
        return ""

    def stop(self, answer: str, continued: bool) -> str | None:
        """Returns a reason for the model to go on, or None. `continued` is true if this task has had one."""
        return None
