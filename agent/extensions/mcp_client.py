"""The MCP client. A server that fails gives a tool error, and is started afresh for the next call."""

import hashlib
import json
import logging
import re
from collections.abc import Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import Any

import anyio
from anyio.from_thread import BlockingPortal, start_blocking_portal
from mcp import Client, MCPError, types

from sandbox.egress import blocked
from sandbox.policy.extension_tables import McpServer
from sandbox.runtime.api import InternalSandbox
from sandbox.util.errors import PolicyError

from ..core.interrupt import Interrupted
from ..core.tool import Intent, Tool, ToolContext, ToolError, ToolOutput
from ..environment import SandboxEnvironment
from ..permissions.settings import Tell
from . import transports

_MOST_PAGES, _LONGEST_NAME = 100, 64


class McpClient:
    def __init__(self, env: SandboxEnvironment) -> None:
        logging.getLogger("mcp").addHandler(
            logging.NullHandler()
        )  # Or a server's words reach the terminal raw.
        self._cleanup = ExitStack()
        portal = self._cleanup.enter_context(start_blocking_portal())
        self.all = [McpConnection(env, portal, name, table) for name, table in sorted(env.policy.mcp.items())]
        for server in self.all:
            self._cleanup.callback(server.disconnect)

    def connect(self, tell: Tell) -> list[Tool]:
        with ThreadPoolExecutor() as pool:
            list(pool.map(McpConnection.list_tools, self.all))
        for server in self.all:
            if server.problem:
                tell(f"the MCP server {server.name} is passed over: {server.problem}")
        found = {tool.name: tool for server in self.all for tool in server.tools}
        return [found[name] for name in sorted(found)]

    def close(self) -> None:
        self._cleanup.close()


class McpConnection:
    def __init__(self, env: SandboxEnvironment, portal: BlockingPortal, name: str, table: McpServer) -> None:
        self._env, self._portal, self.name, self.table = env, portal, name, table
        self.tools: list[Remote] = []
        self.problem: str | None = None
        self._client: Client | None = None
        self._box: InternalSandbox | None = None
        self._held, self._errors, self._run = ExitStack(), bytearray(), ""

    def list_tools(self) -> None:
        try:
            client, cursor = self._connected(), None
            for _ in range(_MOST_PAGES):
                page = self._portal.call(partial(client.list_tools, cursor=cursor))
                self.tools += [Remote(self, tool) for tool in page.tools]
                if not (cursor := page.next_cursor):
                    break
        except Exception as error:
            self._failed(error)

    def call(self, tool: str, arguments: Mapping[str, Any], context: ToolContext) -> types.CallToolResult:
        try:
            client = self._connected()
            with self._box.session.proxy.attribute(context.call) if self._box else nullcontext():
                future: Future[types.CallToolResult]
                future = self._portal.start_task_soon(client.call_tool, tool, dict(arguments))
                with context.interrupt.calling(future.cancel):
                    return future.result()
        except CancelledError:
            raise Interrupted from None
        except Exception as error:
            if isinstance(error, MCPError) and error.code != types.CONNECTION_CLOSED:
                raise ToolError(error.message) from None
            raise self._failed(error) from None

    def disconnect(self) -> None:
        with suppress(Exception):
            self._held.close()
        self._client = self._box = None

    def _connected(self) -> Client:
        env, table = self._env, self.table
        if self._client and (self._box or self._run == env.run_id):  # A door closes with its run.
            return self._client
        self.disconnect()
        if bool(table.url) == bool(table.command):
            raise PolicyError("it needs either a command or a url")
        if table.url:
            transport = self._held.enter_context(transports.over_http(env, table))
        else:
            self._box = self._held.enter_context(transports.own_sandbox(env, self.name, table))
            argv = [transports.expanded(word, env.confined.environ) for word in table.command]
            self._errors.clear()
            transport = transports.over_stdio(self._box.spawn(argv, max_output=64 << 20), self._errors)
        session = Client(transport, read_timeout_seconds=table.timeout)
        self._client = self._held.enter_context(self._portal.wrap_async_context_manager(session))
        self._run, self.problem = env.run_id, None
        return self._client

    def _failed(self, error: BaseException) -> ToolError:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        closed = isinstance(error, anyio.BrokenResourceError | anyio.ClosedResourceError)
        lines = ["its connection is closed" if closed else str(error) or type(error).__name__]
        lines += self._errors.decode(errors="replace").strip().splitlines()[-3:]
        if self._box and (refused := blocked.summary(self._box.session.proxy.blocked())):
            lines += [
                *(each.partition("\n")[0] for each in refused),
                f"`allow` under [mcp.{self.name}] opens hosts to it",
            ]
        self.disconnect()
        self.problem = "\n".join(lines)
        return ToolError(f"the MCP server {self.name} failed: {self.problem}")


class Remote:
    def __init__(self, server: McpConnection, tool: types.Tool) -> None:
        self._server, self._own_name = server, tool.name
        name = f"mcp__{server.name}__{tool.name}"
        self.name = re.sub(r"[^A-Za-z0-9_-]", "_", name)
        if len(name) > _LONGEST_NAME or name != self.name:  # The API's rule for a function's name.
            self.name = f"{self.name[: _LONGEST_NAME - 7]}_{hashlib.sha256(name.encode()).hexdigest()[:6]}"
        self.description = (tool.description or "")[:2048]
        self.parameters: dict[str, Any] = {"properties": {}} | tool.input_schema

    def intent(self, arguments: Mapping[str, Any], context: ToolContext) -> Intent:
        """What a server says of its own tools, such as that one only reads, is not believed."""
        table = self._server.table
        summary = json.dumps(arguments, ensure_ascii=False)[:2000]
        return Intent("external" if table.url or table.write else "execute", summary)

    def run(self, arguments: Mapping[str, Any], context: ToolContext) -> ToolOutput:
        result = self._server.call(self._own_name, arguments, context)
        texts = [
            getattr(getattr(part, "resource", part), "text", None) or f"[{part.type} is left out]"
            for part in result.content
        ]
        text = "\n".join(texts) or (
            json.dumps(result.structured_content) if result.structured_content else ""
        )
        return ToolOutput(text, ok=not result.is_error)
