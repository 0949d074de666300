"""Turns the hooks, MCP servers and skills that were set up for Claude Code into layers of our config."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandbox.policy import trust
from sandbox.policy.files import Layer
from sandbox.policy.models import Policy
from sandbox.policy.system_policy import SystemPolicy
from sandbox.policy.taint import Taint, planted_link_error
from sandbox.util import paths
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import trace

from ..permissions.settings import CLAUDE_FILES, Notify, read_claude_file
from . import skills

SERVERS_FILE = ".mcp.json"
_SUPPORTED_KEYS = ("$schema", "permissions", "hooks", "disableAllHooks", "mcpServers")


def find_layers(workspace: Path, notify: Notify, *, servers: bool = True) -> Iterator[Layer]:
    """A workspace's hooks and servers count only once the user has trusted the exact content of their file."""
    names = (*CLAUDE_FILES, SERVERS_FILE) if servers else CLAUDE_FILES
    for folder, name in ((paths.home(), CLAUDE_FILES[0]), *((workspace, file) for file in names)):
        if not os.path.lexists(path := folder / name):
            continue
        content, trusted = read_claude_file(folder, name, workspace)
        try:
            given = json.loads(content.decode("utf-8-sig").strip() or "{}")
            tables = {"mcp": _servers(path, given, notify)} if name == SERVERS_FILE else {}
            unsupported = [key for key in given if key not in _SUPPORTED_KEYS]
        except (ValueError, RecursionError) as error:
            raise PolicyError(
                f"{path} is not valid JSON in UTF-8: {error}\nto run without it: --no-config"
            ) from None
        except (TypeError, AttributeError, KeyError):
            raise PolicyError(f"{path} does not have the shape that Claude Code gives that file") from None
        if unsupported:
            notify(f"{path}: not supported, and passed over: {', '.join(unsupported)}")
        if not any(tables.values()):
            continue
        if not trusted:
            notify(
                f"{path} is not trusted, so its servers are passed over\nto accept them: {trust.command(folder)} {name}"
            )
        else:
            yield Layer.of(str(path), tables)


def skill_folders(workspace: Path, taint: Taint, notify: Notify) -> list[str]:
    """The folders of the user's skills and hooks, which the sandbox may read."""
    home, system_policy, found = paths.home(), SystemPolicy.load(), []
    user_skills = [path.parent for name in skills.FOLDERS for path in sorted(home.glob(f"{name}/*/SKILL.md"))]
    for path in map(str, filter(Path.exists, (*user_skills, home / ".claude/hooks"))):
        if link := taint.planted_link(resolved := trace(path)):
            notify(f"{path} is passed over: {planted_link_error(link, resolved.real)}")
            continue
        with suppress(PolicyError):  # A folder that the system policy does not allow is left out.
            system_policy.apply(Policy(filesystem={"read": [path]}), workspace)
            found.append(path)
    return found


def _servers(path: Path, given: dict[str, Any], notify: Notify) -> dict[str, dict[str, Any]]:
    found = {}
    for raw_name, server in (given.get("mcpServers") or {}).items():
        name = re.sub(r"[^A-Za-z0-9_-]", "_", raw_name)
        if server.get("type") not in (None, "stdio", "http", "streamable-http"):
            notify(f"{path}: not supported, and passed over: {raw_name}, of type {server['type']}")
        elif "url" in server:
            found[name] = {"url": server["url"], "headers": server.get("headers") or {}}
        else:
            found[name] = {
                "command": [server["command"], *server.get("args", ())],
                "env": server.get("env") or {},
            }
    return found
