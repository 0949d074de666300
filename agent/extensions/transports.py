"""The transports to an MCP server: stdio, in a sandbox of its own, and HTTP through the run's proxy."""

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
from ..tools.web import client_options, host_and_port

_MAX_MESSAGE_BYTES = 32 << 20
_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")


def expand_variables(text: str, environ: Mapping[str, str]) -> str:
    """Replace ${NAME} and ${NAME:-default}."""

    def value(match: re.Match[str]) -> str:
        if not environ.get(match[1]) and match[2] is None:
            raise PolicyError(f"the variable {match[1]} is not set")
        return environ.get(match[1]) or match[2]

    return _VARIABLE.sub(value, text)


def start_sandbox(env: SandboxEnvironment, name: str, server: McpServer) -> InternalSandbox:
    """A stdio server's sandbox: the agent's denials and limits, none of its grants, and a read-only workspace."""
    run_config = env.confined_config
    parent, environ = run_config.policy, run_config.environ
    policy = Policy(
        **parent.model_dump(include={"backend", "image", "audit"}, exclude_unset=True),
        limits=parent.limits.model_dump(exclude={"timeout"}, exclude_none=True),
        filesystem=parent.filesystem.model_dump(include={"hide", "protect"})
        | {"read": server.read, "write": server.write, "read_only": True},
        network=parent.network.model_dump(include={"deny", "resolve", "upstream_ca"})
        | {"allow": server.allow},
        secrets=server.secrets,
        env={"set": {key: expand_variables(value, environ) for key, value in server.env.items()}},
    )
    sandbox = InternalSandbox(
        replace(run_config, policy=policy, command=("mcp server", name, env.run_id), ask=None, resume=None)
    )
    for match in _VARIABLE.finditer(" ".join(server.command)):
        if len(value := environ.get(match[1], "")) >= 8:
            sandbox.session.run_log.audit_log.add_secret(value)
    return sandbox


@asynccontextmanager
async def stdio_transport(process: Process[bytes], stderr_tail: bytearray) -> AsyncIterator[tuple[Any, Any]]:
    """Exchange JSON-RPC lines with a process. `stderr_tail` is kept filled with the end of its stderr."""
    incoming_sender, incoming = anyio.create_memory_object_stream[SessionMessage | Exception](0)
    outgoing, outgoing_receiver = anyio.create_memory_object_stream[SessionMessage](0)

    async def read() -> None:
        pending = b""
        with incoming_sender, suppress(anyio.BrokenResourceError):
            while len(pending) <= _MAX_MESSAGE_BYTES:
                ended = process.poll() is not None
                data, stderr = await anyio.to_thread.run_sync(process.read, None, abandon_on_cancel=True)
                stderr_tail[:] = (stderr_tail + stderr)[-2000:]
                *lines, pending = (pending + data).split(b"\n")
                for line in lines:
                    with suppress(ValueError):  # Some servers also print other text on stdout.
                        await incoming_sender.send(
                            SessionMessage(types.jsonrpc_message_adapter.validate_json(line))
                        )
                if ended:
                    return

    async def write() -> None:
        with outgoing_receiver, suppress(OSError):
            async for item in outgoing_receiver:
                line = item.message.model_dump_json(by_alias=True, exclude_unset=True) + "\n"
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
def http_transport(env: SandboxEnvironment, server: McpServer) -> Iterator[Any]:
    environ = env.confined_config.environ
    url = expand_variables(server.url or "", environ)
    headers = {name: expand_variables(value, environ) for name, value in server.headers.items()}
    with env.open_host_endpoint([hostnames.join_authority(*host_and_port(url))]) as endpoint:

        @asynccontextmanager
        async def transport() -> AsyncIterator[Any]:
            timeout = httpx2.Timeout(30, read=None)
            async with (
                httpx2.AsyncClient(**client_options(endpoint), headers=headers, timeout=timeout) as client,
                streamable_http_client(url, http_client=client) as streams,
            ):
                yield streams

        yield transport()
