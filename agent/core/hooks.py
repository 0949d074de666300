"""The four points at which the loop lets others have a say. Here each does nothing."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from .tool import ToolContext, ToolOutput


@dataclass(frozen=True)
class HookDecision:
    """`allow` spares a question that only the mode would ask. It lifts no rule, and not plan mode."""

    decision: Literal["allow", "ask", "deny"] | None = None
    reason: str = ""
    arguments: Mapping[str, Any] | None = None  # To use in place of the model's. They are judged afresh.


class HookPoints:
    """The tool points also serve subagents, and are called from several threads."""

    def pre_tool_use(self, tool: str, arguments: Mapping[str, Any], context: ToolContext) -> HookDecision:
        """Called before the permissions are. Any exception refuses the call."""
        return HookDecision()

    def post_tool_use(
        self, tool: str, arguments: Mapping[str, Any], output: ToolOutput, context: ToolContext
    ) -> ToolOutput:
        """What the model is shown of a call that ran."""
        return output

    def user_prompt_submit(self, prompt: str) -> str:
        """Text to add after the user's. Raising Refused drops the prompt."""
        return ""

    def stop(self, answer: str, continued: bool) -> str | None:
        """A reason for the model to go on, if any. `continued` says that one was given before in this task."""
        return None
