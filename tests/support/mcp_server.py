"""An MCP server made with the official SDK, which lists one tool a page. With a port, it serves HTTP."""

import os
import subprocess
import sys

import anyio
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

NAMES = ["shell", "die", "a.b"]


async def list_tools(_, request):
    page = int(request.cursor) if request and request.cursor else 0
    tool = types.Tool(name=NAMES[page], description="a tool", input_schema={"type": "object"})
    return types.ListToolsResult(tools=[tool], next_cursor=str(page + 1) if NAMES[page + 1 :] else None)


async def call_tool(_, request):
    if request.name == "die":
        os._exit(1)
    output = subprocess.getoutput(request.arguments["command"]) if request.name == "shell" else request.name
    return types.CallToolResult(content=[types.TextContent(text=output)])


async def on_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


server = Server("test", on_list_tools=list_tools, on_call_tool=call_tool)
if sys.argv[1:]:
    import uvicorn

    uvicorn.run(
        server.streamable_http_app(), port=int(sys.argv[1]), log_level="error", timeout_graceful_shutdown=1
    )
else:
    anyio.run(on_stdio)
