"""Serves the built-in tools over MCP. A client's calls are authorised and logged as the agent's own are."""

import os
from dataclasses import dataclass
from typing import Any

import anyio
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from sandbox.policy.agent_tables import Mode
from sandbox.util.text import say
from sandbox.util.version import VERSION

from .agent import enabled_tools
from .approvals import Approver
from .core.events import Unattended
from .core.interrupt import Interrupt
from .environment import SandboxEnvironment
from .extensions.hooks import unseen_files
from .extensions.hooks.dispatch import HookRunner
from .permissions.rules import EDITORS, READERS
from .runner import Call, Runner
from .tools.catalogue import local_tools


@dataclass(frozen=True)
class _Caller:
    """Implements HookHost, for one call."""

    interrupt: Interrupt
    permission_mode: Mode
    conversation: None = None


def serve(env: SandboxEnvironment) -> None:
    unseen_files.report(env, say)
    approver = Approver(env, Unattended())
    tools = enabled_tools(local_tools(for_client=True), env, approver.permissions)
    file_hashes: dict[str, str] = {}
    edit_lock = anyio.Lock()

    async def list_tools(*_: object) -> types.ListToolsResult:
        listed = [
            types.Tool(
                name=tool.name,
                description=tool.description,
                input_schema=dict(tool.parameters),
                annotations=types.ToolAnnotations(read_only_hint=tool.name in READERS),
            )
            for tool in tools
        ]
        return types.ListToolsResult(tools=listed)

    async def call_tool(_: Any, request: types.CallToolRequestParams) -> types.CallToolResult:
        caller = _Caller(Interrupt(), approver.permissions.mode)
        runner = Runner(tools, env, approver, Unattended(), caller.interrupt, HookRunner(caller, env, say))
        runner.file_hashes = file_hashes
        call = Call(f"call_{os.urandom(8).hex()}", request.name, request.arguments or {})
        try:
            async with edit_lock if request.name in EDITORS else anyio.Lock():
                output = await anyio.to_thread.run_sync(runner.call, call, abandon_on_cancel=True)
        finally:
            runner.interrupt.set()  # This ends the command of a call that the client has cancelled.
        images = [types.ImageContent(data=each.base64, mime_type=each.media_type) for each in output.images]
        return types.CallToolResult(
            content=[types.TextContent(text=output.text), *images], is_error=not output.ok
        )

    async def run() -> None:
        server = Server("sandbox", version=VERSION, on_list_tools=list_tools, on_call_tool=call_tool)
        async with stdio_server() as (read_stream, write_stream):
            await server.run(read_stream, write_stream, server.create_initialization_options())

    anyio.run(run)
