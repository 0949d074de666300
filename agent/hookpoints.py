"""The four points at which the loop lets others have a say. Here each does nothing."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from agent.tools.base import Context, Output


@dataclass(frozen=True)
class Ruling:
    """`allow` spares a question that only the mode would ask. It lifts no rule, and not plan mode."""

    decision: Literal["allow", "ask", "deny"] | None = None
    reason: str = ""
    arguments: Mapping[str, Any] | None = None  # To use in place of the model's. They are judged afresh.


class HookPoints:
    """The tool points also serve subagents, and are called from several threads."""

    def pre_tool_use(self, tool: str, arguments: Mapping[str, Any], context: Context) -> Ruling:
        """Called before the permissions are. Any exception refuses the call."""
        return Ruling()

    def post_tool_use(
        self, tool: str, arguments: Mapping[str, Any], output: Output, context: Context
    ) -> Output:
        """What the model is shown of a call that ran."""
        return output

    def user_prompt_submit(self, prompt: str) -> str:
        """Text to add after the user's. Raising Refused drops the prompt."""
        return ""

    def stop(self, answer: str, continued: bool) -> str | None:
        """A reason for the model to go on, if any. `continued` says that one was given before in this task."""
        return None
