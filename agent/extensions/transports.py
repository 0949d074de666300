"""The two ways to an MCP server: its stdio in a sandbox of its own, and HTTP through the run's proxy."""

import re
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from typing import Any

import anyio
import httpx2
from mcp import types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from sandbox.policy import hostnames
from sandbox.policy.extension_tables import McpServer
from sandbox.policy.models import Policy
from sandbox.runtime.api import InternalSandbox
from sandbox.runtime.process import Process
from sandbox.util.errors import PolicyError

from ..environment import SandboxEnvironment
from ..tools.web import client_options, place_of

_LONGEST_MESSAGE = 32 << 20
_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")


def expanded(text: str, environ: Mapping[str, str]) -> str:
    def value(match: re.Match[str]) -> str:
        if not environ.get(match[1]) and match[2] is None:
            raise PolicyError(f"the variable {match[1]} is not set")
        return environ.get(match[1]) or match[2]

    return _VARIABLE.sub(value, text)


def own_sandbox(env: SandboxEnvironment, name: str, server: McpServer) -> InternalSandbox:
    """It has the agent's denials and limits, none of the agent's grants, and the workspace read-only."""
    run_config = env.confined
    parent, environ = run_config.policy, run_config.environ
    policy = Policy(
        **parent.model_dump(include={"backend", "image", "audit"}, exclude_unset=True),
        limits=parent.limits.model_dump(exclude={"timeout"}, exclude_none=True),
        filesystem=parent.filesystem.model_dump(include={"hide", "protect"})
        | {"read": server.read, "write": server.write, "read_only": True},
        network=parent.network.model_dump(include={"deny", "resolve", "upstream_ca"})
        | {"allow": server.allow},
        secrets=server.secrets,
        env={"set": {key: expanded(value, environ) for key, value in server.env.items()}},
    )
    box = InternalSandbox(
        replace(run_config, policy=policy, command=("mcp server", name, env.run_id), ask=None, resume=None)
    )
    for match in _VARIABLE.finditer(" ".join(server.command)):
        if len(value := environ.get(match[1], "")) >= 8:
            box.session.run_log.audit_log.add_secret(value)
    return box


@asynccontextmanager
async def over_stdio(process: Process[bytes], errors: bytearray) -> AsyncIterator[tuple[Any, Any]]:
    """`errors` gets the end of its stderr."""
    deliver, incoming = anyio.create_memory_object_stream[SessionMessage | Exception](0)
    outgoing, collect = anyio.create_memory_object_stream[SessionMessage](0)

    async def read() -> None:
        pending = b""
        with deliver, suppress(anyio.BrokenResourceError):
            while len(pending) <= _LONGEST_MESSAGE:
                ended = process.poll() is not None
                data, complaints = await anyio.to_thread.run_sync(process.read, None, abandon_on_cancel=True)
                errors[:] = (errors + complaints)[-2000:]
                *lines, pending = (pending + data).split(b"\n")
                for line in lines:
                    with suppress(ValueError):  # Servers print all sorts of things.
                        await deliver.send(SessionMessage(types.jsonrpc_message_adapter.validate_json(line)))
                if ended:
                    return

    async def write() -> None:
        with collect, suppress(OSError):
            async for each in collect:
                line = each.message.model_dump_json(by_alias=True, exclude_unset=True) + "\n"
                await anyio.to_thread.run_sync(process.write, line, abandon_on_cancel=True)

    async with anyio.create_task_group() as group:
        group.start_soon(read)
        group.start_soon(write)
        try:
            yield incoming, outgoing
        finally:
            process.kill()
            group.cancel_scope.cancel()


@contextmanager
def over_http(env: SandboxEnvironment, server: McpServer) -> Iterator[Any]:
    environ = env.confined.environ
    url = expanded(server.url or "", environ)
    headers = {name: expanded(value, environ) for name, value in server.headers.items()}
    with env.open_host_endpoint([hostnames.join_authority(*place_of(url))]) as endpoint:

        @asynccontextmanager
        async def transport() -> AsyncIterator[Any]:
            timeout = httpx2.Timeout(30, read=None)
            async with (
                httpx2.AsyncClient(**client_options(endpoint), headers=headers, timeout=timeout) as client,
                streamable_http_client(url, http_client=client) as streams,
            ):
                yield streams

        yield transport()
