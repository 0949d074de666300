"""The hooks, MCP servers and skills that were set up for Claude Code, as layers of our config."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandbox.policy import trust
from sandbox.policy.extension_tables import Hooks
from sandbox.policy.files import Layer, read_small
from sandbox.policy.layers import combine
from sandbox.policy.system_policy import SystemPolicy
from sandbox.util import paths
from sandbox.util.errors import PolicyError

from ..permissions.settings import CLAUDE_FILES, Tell
from . import skills

_UNDERSTOOD = ("$schema", "permissions", "hooks", "mcpServers")


def found_layers(workspace: Path, tell: Tell) -> Iterator[Layer]:
    home = paths.home()
    for folder, name in (
        (home, CLAUDE_FILES[0]),
        *((workspace, each) for each in (*CLAUDE_FILES, ".mcp.json")),
    ):
        if not os.path.lexists(path := folder / name):
            continue
        content = read_small(path)
        try:
            given = json.loads(content.decode("utf-8-sig").strip() or "{}")
            tables = (
                {"mcp": _servers(path, given, tell)}
                if name == ".mcp.json"
                else {"hooks": _hooks(path, given, tell)}
            )
            unused = [key for key in given if key not in _UNDERSTOOD]
        except (ValueError, RecursionError) as error:
            raise PolicyError(
                f"{path} is not valid JSON in UTF-8: {error}\nto run without it: --no-config"
            ) from None
        except (TypeError, AttributeError, KeyError):
            raise PolicyError(f"{path} does not have the shape that Claude Code gives that file") from None
        if unused:
            tell(f"{path}: not supported, and passed over: {', '.join(unused)}")
        if not any(tables.values()):
            continue
        if folder == workspace and not trust.is_trusted(path, content):
            what = "servers" if "mcp" in tables else "hooks"
            tell(
                f"{path} is not trusted, so its {what} are passed over\nto accept them: sandbox trust {name}"
            )
        else:
            yield Layer.of(str(path), tables)
    own = [path.parent for name in skills.FOLDERS for path in sorted(home.glob(f"{name}/*/SKILL.md"))]
    ceiling = SystemPolicy.load()
    for path in (*own, *home.glob(".claude/hooks")):
        with suppress(PolicyError):  # What the ceiling does not let in is not found.
            layer = Layer.of("your skills and hooks", {"filesystem": {"read": [path]}})
            ceiling.apply(combine([layer]), workspace)
            yield layer


def _hooks(path: Path, given: dict[str, Any], tell: Tell) -> dict[str, list[dict[str, Any]]]:
    found: dict[str, list[dict[str, Any]]] = {}
    for event, groups in (given.get("hooks") or {}).items():
        for group in groups:
            for hook in group["hooks"]:
                if event not in Hooks.model_fields or hook.get("type", "command") != "command":
                    tell(f"{path}: not supported, and passed over: a {event} hook of type {hook.get('type')}")
                    continue
                timeout = {"timeout": hook["timeout"]} if "timeout" in hook else {}
                matcher = group.get("matcher") or ""
                found.setdefault(event, []).append(
                    {"command": hook["command"], "matcher": matcher, **timeout}
                )
    return found


def _servers(path: Path, given: dict[str, Any], tell: Tell) -> dict[str, dict[str, Any]]:
    found = {}
    for written, server in (given.get("mcpServers") or {}).items():
        name = re.sub(r"[^A-Za-z0-9_-]", "_", written)
        if server.get("type") not in (None, "stdio", "http", "streamable-http"):
            tell(f"{path}: not supported, and passed over: {written}, of type {server['type']}")
        elif "url" in server:
            found[name] = {"url": server["url"], "headers": server.get("headers") or {}}
        else:
            found[name] = {
                "command": [server["command"], *server.get("args", ())],
                "env": server.get("env") or {},
            }
    return found
