"""What extensions need of the agent that they extend."""

from collections.abc import Collection
from typing import Protocol

from sandbox.policy.agent_tables import Mode

from ..core.conversation import Conversation
from ..core.events import TaskOutcome
from ..core.interrupt import Interrupt


class HookHost(Protocol):
    """Whatever makes the tool calls, as hooks see it."""

    @property
    def interrupt(self) -> Interrupt: ...

    @property
    def permission_mode(self) -> Mode: ...

    @property
    def conversation(self) -> Conversation | None: ...


class ExtensionHost(HookHost, Protocol):
    """The agent, as hooks and subagents see it during a task.

    Extensions are loaded while the agent is being built, so loading may only store the host. Whatever
    loading itself needs is passed separately.
    """

    @property
    def tool_names(self) -> list[str]:
        """The tools that the main conversation may use."""

    def delegate(self, name: str, instructions: str, task: str, tools: Collection[str]) -> TaskOutcome:
        """Run a subagent."""
