"""All the extensions of one agent."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from agent.events import Notice
from agent.extensions import custom, skills, subagents, tasks
from agent.extensions.hooks import Hooks
from agent.permissions.rules import BUILT_IN
from agent.tools.base import Tool
from sandbox.errors import PolicyError
from sandbox.policy.files import Layer

if TYPE_CHECKING:
    from agent.assembly import Agent
    from agent.extensions.servers import Servers


class Extensions(Hooks):
    """Made once the sandbox is open. All of `agent` is ready by then but `.tools`, `.runner` and `.loop`."""

    def __init__(self, agent: "Agent", layers: Sequence[Layer]) -> None:
        super().__init__(agent, layers)
        self.tasks = tasks.Tasks(agent.conversation)
        self.servers: Servers | None = None

    def tools(self) -> list[Tool]:
        """More tools, in a stable order. This is asked once."""
        agent, bench = self.agent, self.agent.bench

        def tell(text: str) -> None:
            agent.interface.show(Notice(text))

        found: list[Tool] = [
            subagents.Delegate(agent, subagents.find(bench, agent.discover, tell)),
            *self.tasks.tools(),
        ]
        if known := skills.find(bench, agent.discover, tell):
            found.append(skills.LoadSkill(known))
        taken = {name.lower() for name in (*BUILT_IN, "Skill", *(tool.name for tool in found))}
        for tool in custom.find(bench.policy, tell):
            if tool.name.lower() in taken or tool.name.startswith("mcp__"):
                raise PolicyError(f"tools.{tool.name}: that name is taken by a built-in tool")
            found.append(tool)
        if bench.policy.mcp:
            from agent.extensions.servers import Servers

            self.servers = Servers(bench)
            found += self.servers.connect(tell)
        return found

    def close(self) -> None:
        if self.servers:
            self.servers.close()
