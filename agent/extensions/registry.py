"""Loads all the extensions of one agent: hooks, subagents, tasks, skills, custom tools and MCP servers."""

from typing import TYPE_CHECKING

from sandbox.util.errors import PolicyError

from ..core.conversation import Conversation
from ..core.tool import Tool
from ..environment import SandboxEnvironment
from ..permissions.rules import BUILT_IN
from ..permissions.settings import Notify
from . import custom, skills, subagents, tasks
from .hooks import HookRunner
from .host import ExtensionHost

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
    ) -> None:
        self._host, self._env, self._notify = host, env, notify
        self.hooks = HookRunner(host, env, notify)
        self.tasks = tasks.TodoList(conversation)
        self.mcp: McpClient | None = None

    def load_tools(self) -> list[Tool]:
        """The extensions' tools, in a stable order. This starts the MCP servers, so call it once."""
        env, notify, include_user = self._env, self._notify, self._env.provenance.user_files
        tools: list[Tool] = [
            subagents.Delegate(self._host, subagents.find(env, include_user, notify)),
            *self.tasks.tools(),
        ]
        if found_skills := skills.find(env, include_user, notify):
            tools.append(skills.LoadSkill(found_skills))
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
        return tools

    def close(self) -> None:
        if self.mcp:
            self.mcp.close()
