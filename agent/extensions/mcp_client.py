"""The MCP client. A server's failure becomes a tool error, and the server is restarted for the next call."""

import hashlib
import json
import logging
import re
import shlex
from base64 import b64decode
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import anyio
from anyio.from_thread import BlockingPortal, start_blocking_portal
from mcp import Client, MCPError, types

from sandbox.egress import blocked
from sandbox.policy.extension_tables import McpServer
from sandbox.policy.layers import user_file
from sandbox.policy.matcher import UNLISTED
from sandbox.policy.system_policy import CeilingError
from sandbox.runtime.internal_api import InternalSandbox
from sandbox.util.errors import PolicyError

from ..core.images import Image, image_of
from ..core.interrupt import Interrupted
from ..core.tool import Intent, Tool, ToolContext, ToolError, ToolOutput
from ..environment import SandboxEnvironment
from ..permissions.settings import Notify
from ..tools.web import host_and_port
from . import transports

_MAX_PAGES, _MAX_NAME_LENGTH, _MAX_IMAGES = 100, 64, 8


class McpClient:
    """The connections to all configured servers. The async SDK runs on an event loop in one thread of its own."""

    def __init__(self, env: SandboxEnvironment, notify: Notify) -> None:
        # Without a handler, the SDK logs a server's text to stderr unescaped (terminal escape injection).
        logging.getLogger("mcp").addHandler(logging.NullHandler())
        self._cleanup, self._notify = ExitStack(), notify
        portal = self._cleanup.enter_context(start_blocking_portal())
        self.connections = [
            McpConnection(env, portal, name, config, notify)
            for name, config in sorted(env.policy.mcp.items())
        ]
        for server in self.connections:
            self._cleanup.callback(server.disconnect)

    def connect(self) -> list[Tool]:
        with ThreadPoolExecutor() as pool:
            list(pool.map(McpConnection.list_tools, self.connections))
        for server in self.connections:
            if server.problem:
                self._notify(f"the MCP server {server.name} is passed over: {server.problem}")
            else:
                server.report_refusals()
        found = {tool.name: tool for server in self.connections for tool in server.tools}
        return [found[name] for name in sorted(found)]

    def close(self) -> None:
        self._cleanup.close()


class McpConnection:
    """One server. It connects on first use, and `problem` says why it last failed."""

    def __init__(
        self, env: SandboxEnvironment, portal: BlockingPortal, name: str, config: McpServer, notify: Notify
    ) -> None:
        self._notify, self._policy = notify, env.confined_config.policy
        self._env, self._portal, self.name, self.config = env, portal, name, config
        self.tools: list[McpTool] = []
        self.problem: str | None = None
        self._client: Client | None = None
        self._refused = Counter[blocked.Blocked]()
        self._sandbox: InternalSandbox | None = None
        self._cleanup, self._stderr_tail, self._run_id = ExitStack(), bytearray(), ""

    def list_tools(self) -> None:
        try:
            client, cursor = self._connected(), None
            for _ in range(_MAX_PAGES):
                page = self._portal.call(partial(client.list_tools, cursor=cursor))
                self.tools += [McpTool(self, tool) for tool in page.tools]
                if not (cursor := page.next_cursor):
                    break
        except Exception as error:
            self._handle_failure(error)

    def call(self, tool: str, arguments: Mapping[str, Any], context: ToolContext) -> types.CallToolResult:
        try:
            client = self._connected()
            with self._sandbox.attribute(context.call) if self._sandbox else nullcontext():
                future: Future[types.CallToolResult]
                future = self._portal.start_task_soon(client.call_tool, tool, dict(arguments))
                with context.interrupt.on_interrupt(future.cancel):
                    return future.result()
        except CancelledError:
            raise Interrupted from None
        except Exception as error:
            if isinstance(error, MCPError) and error.code != types.CONNECTION_CLOSED:
                raise ToolError(f"{error.message}\n{self.report_refusals()}".strip()) from None
            raise self._handle_failure(error) from None

    def report_refusals(self) -> str:
        """Tell the user, and return the same for the model."""
        if text := "\n".join(self._new_refusals()):
            self._notify(f"the MCP server {self.name}: {text}")
        return text

    def disconnect(self) -> None:
        with suppress(Exception):
            self._cleanup.close()
        self._client = self._sandbox = None

    def _connected(self) -> Client:
        env, config = self._env, self.config
        # A host endpoint and held changes end with their run. Otherwise a sandbox lasts until the denials change.
        policy = env.confined_config.policy
        outlives_run = self._sandbox and not self._sandbox.run_config.view_of
        same_denials = policy.filesystem == self._policy.filesystem
        if self._client and (same_denials if outlives_run else self._run_id == env.run_id):
            return self._client
        self.disconnect()
        if bool(config.url) == bool(config.command):
            raise PolicyError("it needs either a command or a url")
        if config.url:
            transport = self._cleanup.enter_context(transports.http_transport(env, config))
        else:
            sandbox = transports.start_sandbox(env, self.name, config, with_held=self._sees_held_changes())
            self._sandbox = self._cleanup.enter_context(sandbox)
            self._stderr_tail.clear()
            self._refused.clear()
            process = transports.spawn(env, self._sandbox, self.name, config, self._notify)
            transport = transports.stdio_transport(process, self._stderr_tail)
        session = Client(transport, read_timeout_seconds=config.timeout)
        self._client = self._cleanup.enter_context(self._portal.wrap_async_context_manager(session))
        self._run_id, self._policy, self.problem = env.run_id, policy, None
        return self._client

    def _sees_held_changes(self) -> bool:
        env = self._env
        if not env.policy.filesystem.review:
            return False
        reason = transports.reason_to_hide_held_changes(env, self.name, self.config)
        if reason and self.config.held_changes is None and not self._run_id:
            cure = f"\nto show them anyway: held_changes = true under [mcp.{self.name}]"
            self._notify(
                f"the MCP server {self.name} sees the workspace without the held changes, since {reason}"
                + cure * bool(env.sandbox.held_view)
            )
        return not reason

    def _refusals_of_url(self) -> list[str]:
        """Its own host is allowed for it, so only a denial or the address guard can have refused that."""
        with suppress(PolicyError, ToolError):
            target = host_and_port(
                transports.expand_variables(self.config.url or "", self._env.confined_config.environ)
            )
            refused = (each for each in self._env.sandbox.blocked() if (each.host, each.port) == target)
            return blocked.summary(each for each in refused if each.reason != UNLISTED)
        return []

    def _new_refusals(self) -> list[str]:
        """The hosts that its sandbox has been refused since the last call of this, and how to allow them."""
        counts = Counter[blocked.Blocked]()
        for refusal in self._sandbox.blocked() if self._sandbox else ():
            counts[replace(refusal, count=1)] += refusal.count
        new, self._refused = list(counts - self._refused), counts
        lines = [line.partition("\n")[0] for line in blocked.summary(new)]
        fixes = (shlex.split(refusal.fix or "") for refusal in new)
        if rules := [rule for fix in fixes for flag, rule in pairwise(fix) if flag == "--allow"]:
            allow = json.dumps(list(dict.fromkeys(rules))[:8])
            lines.append(f"to allow it: allow = {allow} under [mcp.{self.name}] in {user_file()}")
        return lines

    def _handle_failure(self, error: BaseException) -> ToolError:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, CeilingError):
            self._env.log("ceiling", reason=f"the MCP server {self.name}: {error.reason}")
        closed = isinstance(error, anyio.BrokenResourceError | anyio.ClosedResourceError)
        lines = ["its connection is closed" if closed else str(error) or type(error).__name__]
        lines += self._stderr_tail.decode(errors="replace").strip().splitlines()[-3:]
        lines += (refusals := self._refusals_of_url() if self.config.url else self._new_refusals())
        is_users = self.name not in self._env.provenance.project_servers
        if self._stderr_tail and is_users and not (self._client or refusals):
            lines.append("only a server that the trusted project defines can use the project's code")
        self.disconnect()
        self.problem = "\n".join(lines)
        return ToolError(f"the MCP server {self.name} failed: {self.problem}")


class McpTool:
    """A server's tool, under the name `mcp__SERVER__TOOL`."""

    def __init__(self, server: McpConnection, tool: types.Tool) -> None:
        self._server, self._remote_name = server, tool.name
        name = f"mcp__{server.name}__{tool.name}"
        self.name = re.sub(r"[^A-Za-z0-9_-]", "_", name)
        if len(name) > _MAX_NAME_LENGTH or name != self.name:  # The API's rule for a function's name.
            self.name = f"{self.name[: _MAX_NAME_LENGTH - 7]}_{hashlib.sha256(name.encode()).hexdigest()[:6]}"
        self.description = (tool.description or "")[:2048]
        self.parameters: dict[str, Any] = {"properties": {}} | tool.input_schema

    def intent(self, arguments: Mapping[str, Any], context: ToolContext) -> Intent:
        """The effect comes from the config. A server's own hints, such as read-only, are untrusted."""
        config = self._server.config
        summary = json.dumps(arguments, ensure_ascii=False)[:2000]
        return Intent("external" if config.url or config.write else "execute", summary)

    def run(self, arguments: Mapping[str, Any], context: ToolContext) -> ToolOutput:
        result = self._server.call(self._remote_name, arguments, context)
        parts = [_text_or_image(part) for part in result.content]
        texts = [part for part in parts if isinstance(part, str)]
        images = [part for part in parts if isinstance(part, Image)]
        if not texts and result.structured_content:
            texts.append(json.dumps(result.structured_content))
        if len(images) > _MAX_IMAGES:
            texts.append(f"[{len(images) - _MAX_IMAGES} more images are left out]")
        if refusals := self._server.report_refusals():
            texts.append(f"sandbox: {refusals}")
        return ToolOutput(
            "\n".join(texts) or "(an image)" * bool(images),
            ok=not result.is_error,
            images=tuple(images[:_MAX_IMAGES]),
            response=[
                part.model_dump(mode="json", by_alias=True, exclude_none=True) for part in result.content
            ],
        )


def _text_or_image(part: types.ContentBlock) -> str | Image:
    """An image's type is taken from its bytes, and not from the server."""
    content = getattr(part, "resource", part)
    if isinstance(text := getattr(content, "text", None), str):
        return text
    try:
        image = image_of(b64decode(getattr(content, "data", None) or getattr(content, "blob", "")))
    except ValueError as error:
        return f"[{part.type} is left out: {error}]"
    return image or f"[{part.type} {getattr(content, 'uri', '')}".rstrip() + " is left out]"
