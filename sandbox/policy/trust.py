"""Which files of a workspace the user has read and accepted. The hashes live outside the workspace."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sandbox.policy import agent_tables
from sandbox.policy.files import Layer, settings
from sandbox.util import paths

VERSION = 1
_NARROWING = {"version", "filesystem.hide", "filesystem.protect", "network.deny", *agent_tables.NARROWING}
_SAFE_VALUES = {
    "filesystem.read_only": True,
    "filesystem.review": True,
    "filesystem.keep_home": False,
    "limits.allow_weaker": False,
}
MAXIMA = ("limits.timeout", "limits.memory", "limits.pids", "limits.cpus", "limits.upload")


def widenings(layer: Layer, below: Mapping[str, Any]) -> list[str]:
    """What `layer` asks for beyond the tables `below` it. A key widens unless it is known not to."""
    earlier = dict(settings(below))
    asked = []
    for key, value in settings(layer.tables):
        if key in MAXIMA:
            widens = earlier.get(key) is not None and value > earlier[key]
        else:
            widens = key not in _NARROWING and value != () and value is not _SAFE_VALUES.get(key)
        if widens:
            asked.append(f"{key} = {json.dumps(value, ensure_ascii=False)}")
    return asked


def is_trusted(path: Path, content: bytes) -> bool:
    try:
        return bool(json.loads(_entry(path).read_bytes())["sha256"] == hashlib.sha256(content).hexdigest())
    except (OSError, ValueError, KeyError, TypeError):
        return False


def trust(path: Path, content: bytes) -> None:
    """Accept exactly this content at this path."""
    entry = {"v": VERSION, "path": str(path), "sha256": hashlib.sha256(content).hexdigest()}
    paths.replace_file(_entry(path), json.dumps(entry).encode())


def revoke(path: Path) -> None:
    _entry(path).unlink(missing_ok=True)


def _entry(path: Path) -> Path:
    return paths.state() / "trust" / f"{hashlib.sha256(os.fsencode(path)).hexdigest()}.json"
