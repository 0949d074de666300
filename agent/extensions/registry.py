"""Loads all the extensions of one agent: hooks, instruction files, tasks, custom tools and MCP servers."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from sandbox.util.errors import PolicyError

from ..approvals import Approver
from ..core.conversation import Conversation
from ..core.tool import Tool
from ..environment import SandboxEnvironment
from ..permissions.rules import BUILT_IN
from ..permissions.settings import Notify
from . import custom, tasks
from .hooks import matching, unseen_files
from .hooks.dispatch import HookRunner
from .host import ExtensionHost
from .instructions.loader import Instructions

if TYPE_CHECKING:
    from .mcp_client import McpClient


class Extensions:
    """Needs a running sandbox, in which it reads the workspace's skills and subagents."""

    def __init__(
        self,
        host: ExtensionHost,
        env: SandboxEnvironment,
        conversation: Conversation,
        notify: Notify,
        approver: Approver,
    ) -> None:
        self._env, self._notify = env, notify
        unseen_files.report(env, notify)
        self.hooks = HookRunner(host, env, notify)
        self.tasks = tasks.TodoList(conversation)
        self.mcp: McpClient | None = None
        self.instructions = Instructions(host, env, approver, notify)

    @property
    def commands(self) -> Mapping[str, str]:
        """Each name that the user can type after a slash, with a line that describes it."""
        return self.instructions.invoker.commands

    def load_tools(self) -> list[Tool]:
        """The extensions' tools, in a stable order. This starts the MCP servers, so call it once."""
        env, notify, instructions = self._env, self._notify, self.instructions
        tools: list[Tool] = [instructions.agent_tool, *self.tasks.tools(), *instructions.skill_tools]
        # Rules go by name, so a custom tool with another tool's name would get that tool's permissions.
        reserved = {name.lower() for name in (*BUILT_IN, "Skill", *(tool.name for tool in tools))}
        for tool in custom.find(env.policy, env.taint(), notify):
            if tool.name.lower() in reserved or tool.name.startswith("mcp__"):
                raise PolicyError(f"tools.{tool.name}: that name is taken by a built-in tool")
            tools.append(tool)
        if env.policy.mcp:
            from .mcp_client import McpClient

            self.mcp = McpClient(env, notify)
            tools += self.mcp.connect()
            matching.name_unmatched(env.policy, [tool.name for tool in tools], notify)
        instructions.report([*BUILT_IN, "Skill", *(tool.name for tool in tools)])
        return tools

    def close(self) -> None:
        if self.mcp:
            self.mcp.close()
