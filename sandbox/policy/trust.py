"""Decide whether a workspace's config file needs the user's consent, and remember consent to any file.

A cloned repository or an earlier run may have written the config. Untrusted, it may only narrow the policy.
`sandbox trust` stores the SHA-256 of a file's content, by path, in the state folder, which no sandbox can
reach. Any edit then makes it untrusted again.
"""

import hashlib
import json
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sandbox.policy import agent_tables
from sandbox.policy.files import Layer, dotted_items, read_small
from sandbox.util import paths
from sandbox.util.errors import PolicyError

_FORMAT_VERSION = 1
MAX_PROGRAM_BYTES = 512 << 20
# Keys that cannot add access, whatever their value.
_NARROWING_KEYS = {
    "version",
    "filesystem.hide",
    "filesystem.protect",
    "network.deny",
    *agent_tables.NARROWING,
}
# Keys that cannot add access when they have this value.
_SAFE_VALUES = {
    "filesystem.read_only": True,
    "filesystem.review": True,
    "filesystem.keep_home": False,
    "filesystem.host_caches": False,
    "filesystem.writable_root": False,
    "network.observe": False,
    "network.registries": False,
    "network.remotes": False,
    "limits.allow_weaker": False,
}
# Here the user chooses the keys, so even an empty entry names a variable of the host, a server or a tool.
_NAMED_TABLES = ("secrets", "servers", "programs", "mcp", "tools")
# Numeric limits, for which a lower value is stricter.
LIMIT_KEYS = ("limits.timeout", "limits.memory", "limits.pids", "limits.cpus", "limits.disk", "limits.upload")


def widenings(layer: Layer, below: Mapping[str, Any]) -> list[str]:
    """The settings of `layer` that may add access to the layers `below` it, as lines to show the user.

    This is an allowlist: a key counts as widening unless it is known not to be.
    """
    earlier = dict(dotted_items(below))
    lines = []
    named = {
        f"{table}.{name}": entry
        for table in _NAMED_TABLES
        for name, entry in layer.tables.get(table, {}).items()
    }
    others = {table: keys for table, keys in layer.tables.items() if table not in _NAMED_TABLES}
    for key, value in (*dotted_items(others), *named.items()):
        if key in named:
            widens = True
        elif key in LIMIT_KEYS:
            widens = earlier.get(key) is not None and value > earlier[key]
        else:
            widens = key not in _NARROWING_KEYS and value != () and value is not _SAFE_VALUES.get(key)
        if widens:
            lines.append(f"{key} = {json.dumps(value, ensure_ascii=False)}")
    return lines


def is_trusted(path: Path, content: bytes) -> bool:
    """Pass the very bytes that were parsed. Reading the file again would be a TOCTOU race."""
    try:
        entry = json.loads(_entry_path(path).read_bytes())
        return bool(entry["sha256"] == hashlib.sha256(content).hexdigest())
    except (OSError, ValueError, KeyError, TypeError):
        return False


def was_ever_trusted(path: Path) -> bool:
    """Whether any content is trusted at this path."""
    return _entry_path(path).exists()


def command(folder: Path) -> str:
    """The command that trusts the files of `folder`, from the current folder."""
    return "sandbox trust" + f" -C {shlex.quote(str(folder))}" * (os.path.realpath(".") != str(folder))


def trust(path: Path, content: bytes) -> None:
    """Accept exactly this content at this path."""
    entry = {"v": _FORMAT_VERSION, "path": str(path), "sha256": hashlib.sha256(content).hexdigest()}
    paths.replace_file(_entry_path(path), json.dumps(entry).encode())


def revoke(path: Path) -> None:
    for key in (path, _link_key(path)):
        _entry_path(key).unlink(missing_ok=True)


def trust_link(link: str, target: str) -> None:
    trust(_link_key(Path(link)), os.fsencode(target))


def is_vouched_for(real: str) -> bool:
    """Whether the file or symlink at `real`, with no symlink above it, is trusted as it is now."""
    path = Path(real)
    try:
        if path.is_symlink():
            return is_trusted(_link_key(path), os.fsencode(os.readlink(path)))
        return _entry_path(path).exists() and is_trusted(path, read_small(path, MAX_PROGRAM_BYTES))
    except (OSError, PolicyError):
        return False


def _link_key(link: Path) -> Path:
    """A name that no file has. The symlink's own name is the key for the content of a linked config."""
    return link / ".."


def _entry_path(path: Path) -> Path:
    return paths.state() / "trust" / f"{hashlib.sha256(os.fsencode(path)).hexdigest()}.json"
