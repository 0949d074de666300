"""Ties the relative paths of a config or of flags to a folder other than the workspace.

An anchored glob is written `FOLDER/./GLOB`. The folder is taken literally, and the glob means what it would mean
if that folder were the workspace.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from sandbox.policy.agent_tables import PATH_TOOLS, rule_glob, split_rule
from sandbox.util import regex

_MARK = "/./"
# A plain wildcard for every depth. From the workspace it covers all that it would from a subfolder.
_EVERYWHERE = regex.lazy(r"(\*\*/[^\[{]*|[^/\[{]*[*?][^/\[{]*)/?")

Rewrite = Callable[[str], Iterable[str]]


def anchored(folder: str | Path, pattern: str) -> str:
    return pattern if split(pattern)[0] else f"{str(folder).rstrip('/')}{_MARK}{pattern}"


def split(pattern: str) -> tuple[str | None, str]:
    """The folder that a glob is anchored at, if any, and the glob itself."""
    folder, mark, rest = pattern.partition(_MARK)
    return (folder or "/", rest) if mark and rest and pattern.startswith("/") else (None, pattern)


def rewrite_denials(tables: Mapping[str, Any], rewrite: Rewrite) -> dict[str, Any]:
    """`tables` with each glob of a denial, also in a rule for the agent, replaced by what `rewrite` gives."""
    tables = _rewritten(tables, "filesystem", ("hide", "protect"), rewrite)
    return _rewritten(tables, "permissions", ("deny", "ask"), lambda rule: _rewrite_rule(rule, rewrite))


def of_file_in(folder: Path, tables: Mapping[str, Any]) -> dict[str, Any]:
    """The denials of a file that lies in `folder`, for a run with another workspace."""
    return rewrite_denials(tables, lambda pattern: [anchored(folder, pattern)])


def moved(tables: Mapping[str, Any], old: str, new: Path) -> dict[str, Any]:
    """The denials for a copy at `new` of the folder `old`, which holds each anchor."""

    def move(pattern: str) -> list[str]:
        folder, glob = split(pattern)
        return [anchored(new / os.path.relpath(folder, old), glob) if folder else pattern]

    return rewrite_denials(tables, move)


def also_from(cwd: Path, tables: Mapping[str, Any]) -> dict[str, Any]:
    """The user's own denials hold from the starting folder too, so that --project lifts none."""
    return rewrite_denials(tables, lambda pattern: [pattern, _from(cwd, pattern)])


def typed_in(cwd: Path, tables: Mapping[str, Any]) -> dict[str, Any]:
    """Flags, whose relative paths start at the starting folder."""

    def absolute(path: str) -> list[str]:
        return [os.path.join(cwd, path) if _is_relative(path) else path]

    def denial(pattern: str) -> list[str]:
        everywhere = _EVERYWHERE.fullmatch(re.sub(r"[\[{]", "*", pattern))
        return [*([pattern] if everywhere else []), _from(cwd, pattern)]

    def rule(text: str) -> Iterable[str]:
        # In a rule, one leading slash means the workspace.
        return [text] if (split_rule(text)[1] or "").startswith("/") else _rewrite_rule(text, denial)

    tables = _rewritten(tables, "filesystem", ("read", "write", "sockets"), absolute)
    tables = _rewritten(tables, "filesystem", ("hide", "protect"), denial)
    tables = _rewritten(tables, "network", ("addons",), absolute)
    for key in ("upstream_ca", "capture"):
        if path := tables.get("network", {}).get(key):
            tables["network"] = {**tables["network"], key: absolute(path)[0]}
    return _rewritten(tables, "permissions", ("deny", "ask", "allow"), rule)


def _from(cwd: Path, pattern: str) -> str:
    return anchored(cwd, pattern) if _is_relative(pattern) and not _EVERYWHERE.fullmatch(pattern) else pattern


def _is_relative(path: str) -> bool:
    return not os.path.isabs(os.path.expanduser(path))


def _rewrite_rule(text: str, rewrite: Rewrite) -> list[str]:
    tool, specifier = split_rule(text)
    if not specifier or tool.lower() not in PATH_TOOLS:
        return [text]
    glob = rule_glob(specifier)
    return [text if pattern == glob else f"{tool}(/{pattern})" for pattern in rewrite(glob)]


def _rewritten(tables: Mapping[str, Any], name: str, keys: Iterable[str], rewrite: Rewrite) -> dict[str, Any]:
    table = tables.get(name, {})
    lists = {
        key: tuple(dict.fromkeys(new for old in table[key] for new in rewrite(old)))
        for key in keys
        if table.get(key)
    }
    return {**tables, name: {**table, **lists}} if lists else dict(tables)
