"""Turns the MCP servers and skills that were set up for Claude Code into layers of our config."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sandbox.policy import trust
from sandbox.policy.files import Layer
from sandbox.policy.models import Policy
from sandbox.policy.system_policy import SystemPolicy
from sandbox.policy.taint import Taint, planted_link_error
from sandbox.util import paths
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import trace

from ..permissions.settings import CLAUDE_FILES, Notify, claude_files
from . import claude_servers
from .instructions import skills

SERVERS_FILE = ".mcp.json"
_SERVERS_KEYS = ("$schema", "mcpServers")
_SETTINGS_KEYS = ("$schema", "permissions", "hooks", "disableAllHooks", "sandbox", "disabledMcpjsonServers")
_MANAGED_SETTINGS = [
    f"{folder}/managed-settings.{suffix}"
    for folder in ("/etc/claude-code", "/Library/Application Support/ClaudeCode")
    for suffix in ("json", "d")
]


def find_layers(workspace: Path, notify: Notify, *, servers: bool = True) -> Iterator[Layer]:
    """A workspace's servers count only once the user has trusted the exact content of their file."""
    names = (*CLAUDE_FILES, SERVERS_FILE) if servers else CLAUDE_FILES
    disabled: list[str] = []
    for folder, name, given, trusted in claude_files(workspace, names):
        path = folder / name
        try:
            disabled += given.get("disabledMcpjsonServers") or ()
            tables = (
                {"mcp": claude_servers.table(path, given, disabled, notify)} if name == SERVERS_FILE else {}
            )
        except (TypeError, AttributeError, KeyError):
            raise PolicyError(f"{path} does not have the shape that Claude Code gives that file") from None
        supported = _SERVERS_KEYS if name == SERVERS_FILE else _SETTINGS_KEYS
        if unsupported := [key for key in given if key not in supported]:
            hint = "\nto give commands and hooks a variable, put it in env.set in the config" * (
                "env" in unsupported
            )
            notify(f"{path}: not supported, and passed over: {', '.join(unsupported)}{hint}")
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


def name_unread_settings(notify: Notify) -> None:
    """These may hold denials, which the user must not believe to be in force."""
    for path in filter(os.path.lexists, _MANAGED_SETTINGS):
        notify(f"{path} is not read; an organisation's rules go in {paths.SYSTEM_POLICY}")
    if (moved := os.environ.get("CLAUDE_CONFIG_DIR")) and Path(moved) != paths.home() / ".claude":
        notify("CLAUDE_CONFIG_DIR is passed over: your own files are read from ~/.claude")
