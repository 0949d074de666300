"""The transports to an MCP server: stdio, in a sandbox of its own, and HTTP through the run's proxy."""

import json
import os
import re
import shlex
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from shutil import which
from typing import Any

import anyio
import httpx2
from mcp import types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from sandbox.audit import runs
from sandbox.egress.capture_file import RUN_FIELD
from sandbox.policy import hostnames, image_names
from sandbox.policy.extension_tables import McpServer
from sandbox.policy.files import MAX_BYTES, WORKSPACE_FILE
from sandbox.policy.models import Network, Policy
from sandbox.policy.system_policy import SystemPolicy
from sandbox.policy.taint import Taint
from sandbox.runtime.internal_api import InternalSandbox
from sandbox.runtime.process import Process
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import within

from ..environment import SandboxEnvironment
from ..permissions.evaluate import Permissions
from ..permissions.settings import Notify
from ..tools.web import client_options, host_and_port
from . import planted_code
from .claude import SERVERS_FILE

_MAX_MESSAGE_BYTES, _MAX_OUTPUT_BYTES = 32 << 20, 64 << 20
_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")


def expand_variables(text: str, environ: Mapping[str, str]) -> str:
    """Replace ${NAME} and ${NAME:-default}."""

    def value(match: re.Match[str]) -> str:
        if not environ.get(match[1]) and match[2] is None:
            raise PolicyError(f"the variable {match[1]} is not set")
        if environ.get(match[1]) and not (system_policy := SystemPolicy.load()).permits_variable(match[1]):
            raise system_policy.exceeded(f"the variable {match[1]} is not in the system policy's env.keep")
        return environ.get(match[1]) or match[2]

    return _VARIABLE.sub(value, text)


def spawn(
    env: SandboxEnvironment, sandbox: InternalSandbox, name: str, server: McpServer, notify: Notify
) -> Process[bytes]:
    """Start a stdio server in its sandbox. Only the trusted project's own may take code from the workspace."""
    argv = [expand_variables(word, env.confined_config.environ) for word in server.command]
    if name in env.provenance.project_servers:
        return sandbox.spawn(argv, max_output=_MAX_OUTPUT_BYTES)
    given = {key: _from_workspace(value, env.workspace) for key, value in sandbox.policy.env.set.items()}
    argv = [_from_workspace(word, env.workspace, is_program=not number) for number, word in enumerate(argv)]
    for word in argv[1:]:
        if word and not os.path.isabs(word) and os.path.lexists(os.path.join(env.workspace, word)):
            notify(f"the MCP server {name} starts in /; if {word} means the workspace's, write ./{word}")
    environ, taint = sandbox.run_config.environ, env.taint()
    if (file := _image_file(sandbox.policy, env.workspace)) and taint.is_hostile(file):
        raise PolicyError(
            f"its image lies where a sandbox could have written it\nif you trust it: sandbox trust {shlex.quote(file)}"
        )
    if sandbox.has_host_tools and "PATH" not in given:
        given["PATH"] = _without_links_to_workspace(environ["PATH"], taint)
        # A program that only the user's whole PATH has is checked below, and may be trusted.
        if not which(argv[0], path=given["PATH"]):
            found = which(argv[0], path=env.run_config.environ.get("PATH", ""))
            argv[0] = os.path.abspath(found) if found else argv[0]
    words = [*(f"{key}={value}" for key, value in given.items()), *argv]
    cure = "install it elsewhere, or define the server in the project's sandbox.toml and trust that"
    if planted_code.check("it", words, environ, taint, cure):
        given["PYTHONSAFEPATH"] = "1"  # Python would import from beside the script.
    # Python, npx, uv and many others load code or settings from their working folder.
    return sandbox.spawn(argv, cwd="/", env=given, max_output=_MAX_OUTPUT_BYTES)


def _image_file(policy: Policy, workspace: str) -> str | None:
    """The archive, or the layout's index, that decides what the image has."""
    if not policy.image or (image := image_names.parse(policy.image)).kind != "file":
        return None
    path = os.path.normpath(os.path.join(workspace, os.path.expanduser(image.target)))
    return f"{path}/index.json" if os.path.isdir(path) else path


def _from_workspace(word: str, workspace: str, *, is_program: bool = False) -> str:
    """Make a word absolute if it is plainly a path in the workspace, such as `.` or `--root=./docs`."""
    option, equals, path = word.rpartition("=") if word.startswith("-") else ("", "", word)
    absolute = os.path.normpath(os.path.join(workspace, path))
    is_file = planted_code.is_script(path) and os.path.isfile(absolute)
    relative = re.match(r"\.\.?(/|$)", path) or is_file or (is_program and "/" in path)
    return option + equals + absolute if relative and not os.path.isabs(path) else word


def _without_links_to_workspace(search_path: str, taint: Taint) -> str:
    """Leave out each folder with a symlink into this run's tainted folders. The server sees no others."""
    links = {folder: planted_code.hostile_links(folder, taint) for folder in search_path.split(":")}
    clean = (
        folder for folder in links if not any(map(taint.is_current, map(os.path.realpath, links[folder])))
    )
    return ":".join(clean) or os.defpath


def reason_to_hide_held_changes(env: SandboxEnvironment, name: str, server: McpServer) -> str | None:
    if server.held_changes is not None:
        return None if server.held_changes else "its table says so"
    if not env.sandbox.held_view:
        return "this backend cannot show them to it"
    if name in env.provenance.project_servers and _has_more_rights(env, server):
        return "the agent could get its grants or settings by editing the project's code"
    writable = (
        os.path.realpath(os.path.join(env.workspace, os.path.expanduser(path))) for path in server.write
    )
    if any(within(path, env.workspace) for path in writable):
        return "it writes in the workspace, and would lose a folder that the agent removes"
    return None


def _has_more_rights(env: SandboxEnvironment, server: McpServer) -> bool:
    """An argument or a variable may be a token, unless the agent can read it in the project's files anyway."""
    own, known = env.policy, ""
    for name in (WORKSPACE_FILE, SERVERS_FILE):
        with suppress(OSError):
            known += env.read_file(f"{env.workspace}/{name}", max_size=MAX_BYTES).decode(errors="replace")
    return bool(
        server.write
        or server.secrets
        or set(server.read) - set(own.filesystem.read)
        or set(server.allow) - set(own.network.allow)
        or any(
            _VARIABLE.search(word) or not (word in known or json.dumps(word) in known)
            for word in (*server.command, *server.env.values())
        )
    )


def start_sandbox(
    env: SandboxEnvironment, name: str, server: McpServer, *, with_held: bool = False
) -> InternalSandbox:
    """A stdio server's sandbox: the agent's denials and limits, none of its grants, and a read-only workspace."""
    run_config = env.confined_config
    parent, environ = run_config.policy, run_config.environ
    # A server can fetch a page as well as WebFetch can. Denying every domain only removes that tool.
    rules = Permissions.of(parent.permissions, env.workspace).deny
    domains = [str(rule.domain) for rule in rules if rule.tool == "WebFetch" and rule.domain.host != "*"]
    policy = Policy(
        **parent.model_dump(include={"backend", "image", "audit"}, exclude_unset=True),
        limits=parent.limits.model_dump(exclude={"timeout"}, exclude_none=True),
        filesystem=parent.filesystem.model_dump(include={"hide", "protect", "workspace_at"})
        | {"read": server.read, "write": server.write, "read_only": True},
        network=parent.network.model_dump(
            include={"resolve", "upstream_ca", "secrets_in_url", "addons", "debug"}, exclude_unset=True
        )
        | _own_capture(parent.network)
        | {"allow": server.allow, "deny": (*parent.network.deny, *domains)},
        secrets=server.secrets,
        env={"set": {key: expand_variables(value, environ) for key, value in server.env.items()}},
    )
    if view := env.sandbox.held_view if with_held else None:
        policy = policy.model_copy(update={"backend": env.sandbox.backend})
    if name not in env.provenance.project_servers:
        run_config = replace(run_config, environ=planted_code.clean_environment(environ, env.taint()))
    run_config = replace(run_config, ask=None, resume=None, cwd=None, name=None, view_of=view)
    try:
        sandbox = InternalSandbox(
            replace(run_config, policy=policy, command=("mcp server", name, env.run_id))
        )
    finally:
        # `--resume last` means the agent, not its server.
        runs.remember_last(Path(env.workspace), env.run_id)
    for match in _VARIABLE.finditer(" ".join(server.command)):
        if len(value := environ.get(match[1], "")) >= 8:
            sandbox.redact(value)
    return sandbox


def _own_capture(network: Network) -> dict[str, object]:
    """A server's sandbox is a run of its own, so its traffic goes into a file beside the agent's."""
    if not network.capture:
        return {}
    stem, suffix = os.path.splitext(network.capture)
    name = network.capture if RUN_FIELD in network.capture else f"{stem}-{RUN_FIELD}{suffix}"
    return {"capture": name, "capture_body": network.capture_body}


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
