"""Turns Claude Code's .mcp.json into our [mcp] table, and names the servers that only Claude Code starts."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandbox.policy.files import parse_json, read_small
from sandbox.policy.layers import user_file
from sandbox.util import paths
from sandbox.util.errors import PolicyError

from ..permissions.settings import Notify

_TYPES = ("stdio", "http", "streamable-http")
_KEYS = ("type", "command", "args", "env", "url", "headers", "disabled", "description")
_MAX_STATE_BYTES = 16 << 20


def table(path: Path, given: dict[str, Any], disabled: Collection[str], notify: Notify) -> dict[str, Any]:
    """Raises TypeError, AttributeError or KeyError for a file of another shape."""
    found: dict[str, Any] = {}
    left_out = []
    for raw_name, server in (given.get("mcpServers") or {}).items():
        name = _table_name(raw_name)
        if raw_name in disabled or server.get("disabled"):
            left_out.append(f"{raw_name}, which is disabled")
        elif str(server.get("type") or "stdio").strip().lower() not in _TYPES:
            left_out.append(f"{raw_name}, of type {server['type']}")
        elif name in found:
            left_out.append(f"{raw_name}, as another server has the name {name} too")
        else:
            left_out += (f"{raw_name}.{key}" for key in server if key not in _KEYS)
            if "url" in server:
                found[name] = {"url": server["url"], "headers": server.get("headers") or {}}
            else:
                if not isinstance(arguments := server.get("args") or [], list):
                    raise TypeError
                found[name] = {"command": [server["command"], *arguments], "env": server.get("env") or {}}
    if left_out:
        notify(f"{path}: passed over: {'; '.join(left_out)}")
    return found


def name_own_servers(workspace: Path, started: Collection[str], notify: Notify) -> None:
    """`claude mcp add` keeps its servers among Claude Code's own state, which is not used."""
    path = paths.home() / ".claude.json"
    with suppress(PolicyError, TypeError, AttributeError):
        state = parse_json(path, read_small(path, _MAX_STATE_BYTES))
        scopes = (state, state.get("projects", {}).get(str(workspace), {}))
        names = (_table_name(name) for scope in scopes for name in scope.get("mcpServers") or ())
        if missing := [name for name in names if name not in started]:
            notify(
                f"{path}: its MCP servers are passed over: {', '.join(missing)}\n"
                f"to use one, write a table such as [mcp.{missing[0]}] in {user_file()}"
            )


def _table_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)
