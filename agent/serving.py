"""Our tools as an MCP server. A client's calls are judged and recorded as the agent's own are."""

import os
from typing import Any

import anyio
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

import sandbox
from agent.assembly import offered
from agent.events import Unattended
from agent.interruption import Interrupt
from agent.permissions.gate import Gate
from agent.permissions.rules import EDITORS, READERS
from agent.runner import Call, Runner
from agent.tools.catalogue import local_tools
from agent.workbench import Workbench


def serve(bench: Workbench) -> None:
    gate = Gate(bench, Unattended())
    tools = offered(local_tools(), bench, gate.permissions)
    seen: dict[str, str] = {}
    editing = anyio.Lock()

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
        runner = Runner(tools, bench, gate, Unattended(), Interrupt())
        runner.seen = seen
        call = Call(f"call_{os.urandom(8).hex()}", request.name, request.arguments or {})
        try:
            async with editing if request.name in EDITORS else anyio.Lock():
                output = await anyio.to_thread.run_sync(runner.call, call, abandon_on_cancel=True)
        finally:
            runner.interrupt.set()  # This ends the command of a call that the client has cancelled.
        return types.CallToolResult(content=[types.TextContent(text=output.text)], is_error=not output.ok)

    async def run() -> None:
        server = Server(
            "sandbox", version=sandbox.__version__, on_list_tools=list_tools, on_call_tool=call_tool
        )
        async with stdio_server() as (reading, writing):
            await server.run(reading, writing, server.create_initialization_options())

    anyio.run(run)
