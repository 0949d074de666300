"""What is added to the loop from outside it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from agent.hookpoints import HookPoints
from agent.tools.base import Tool
from sandbox.policy.files import Layer

if TYPE_CHECKING:
    from agent.assembly import Agent


class Extensions(HookPoints):
    """Made once the sandbox is open. All of `agent` is ready by then but `.tools`, `.runner` and `.loop`."""

    def __init__(self, agent: "Agent", layers: Sequence[Layer]) -> None:
        self.agent, self.layers = agent, layers

    def tools(self) -> list[Tool]:
        """More tools, in a stable order. This is asked once."""
        return []

    def sections(self) -> dict[str, str]:
        """More parts of the prompt, by tag. This is asked before each task, and what differs is appended."""
        return {}

    def close(self) -> None:
        """Called before the sandbox closes for good."""
