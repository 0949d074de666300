"""Decide whether a workspace's config file needs the user's consent, and remember that consent.

A cloned repository or an earlier run may have written the file. Untrusted, it may only narrow the policy.
`sandbox trust` stores the SHA-256 of its content, by path, in the state folder, which no sandbox can reach.
Any edit then makes it untrusted again.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sandbox.policy import agent_tables
from sandbox.policy.files import Layer, dotted_items
from sandbox.util import paths

_FORMAT_VERSION = 1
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
    "limits.allow_weaker": False,
}
# Numeric limits, for which a lower value is stricter.
LIMIT_KEYS = ("limits.timeout", "limits.memory", "limits.pids", "limits.cpus", "limits.upload")


def widenings(layer: Layer, below: Mapping[str, Any]) -> list[str]:
    """The settings of `layer` that may add access to the layers `below` it, as lines to show the user.

    This is an allowlist: a key counts as widening unless it is known not to be.
    """
    earlier = dict(dotted_items(below))
    lines = []
    for key, value in dotted_items(layer.tables):
        if key in LIMIT_KEYS:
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


def trust(path: Path, content: bytes) -> None:
    """Accept exactly this content at this path."""
    entry = {"v": _FORMAT_VERSION, "path": str(path), "sha256": hashlib.sha256(content).hexdigest()}
    paths.replace_file(_entry_path(path), json.dumps(entry).encode())


def revoke(path: Path) -> None:
    _entry_path(path).unlink(missing_ok=True)


def _entry_path(path: Path) -> Path:
    return paths.state() / "trust" / f"{hashlib.sha256(os.fsencode(path)).hexdigest()}.json"
