"""All the extensions of one agent."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from sandbox.policy.files import Layer
from sandbox.util.errors import PolicyError

from ..core.events import Notice
from ..core.tool import Tool
from ..permissions.rules import BUILT_IN
from . import custom, skills, subagents, tasks
from .hooks import HookRunner

if TYPE_CHECKING:
    from ..agent import Agent
    from .mcp_client import McpClient


class Extensions(HookRunner):
    """Made once the sandbox is open. All of `agent` is ready by then but `.tools`, `.runner` and `.loop`."""

    def __init__(self, agent: "Agent", layers: Sequence[Layer]) -> None:
        super().__init__(agent, layers)
        self.tasks = tasks.Tasks(agent.conversation)
        self.servers: McpClient | None = None

    def tools(self) -> list[Tool]:
        """More tools, in a stable order. This is asked once."""
        agent, env = self.agent, self.agent.env

        def tell(text: str) -> None:
            agent.interface.show(Notice(text))

        found: list[Tool] = [
            subagents.Delegate(agent, subagents.find(env, agent.discover, tell)),
            *self.tasks.tools(),
        ]
        if known := skills.find(env, agent.discover, tell):
            found.append(skills.LoadSkill(known))
        taken = {name.lower() for name in (*BUILT_IN, "Skill", *(tool.name for tool in found))}
        for tool in custom.find(env.policy, tell):
            if tool.name.lower() in taken or tool.name.startswith("mcp__"):
                raise PolicyError(f"tools.{tool.name}: that name is taken by a built-in tool")
            found.append(tool)
        if env.policy.mcp:
            from .mcp_client import McpClient

            self.servers = McpClient(env)
            found += self.servers.connect(tell)
        return found

    def close(self) -> None:
        if self.servers:
            self.servers.close()
