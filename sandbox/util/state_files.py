"""Files in the state folder that several runs use at once: locks, and small JSON tables."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sandbox.util import paths
from sandbox.util.errors import SandboxError

_VERSION = 1


def is_locked(path: Path) -> bool:
    """Whether a process has an exclusive lock on a file. The kernel drops one however its holder ends."""
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


@contextmanager
def editing(path: Path, key: str) -> Iterator[dict[str, Any]]:
    """The table at `key`, under a lock. It is written back if the block has changed it."""
    with open(paths.make_private(path.parent) / f"{path.stem}.lock", "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            stored = json.loads(path.read_bytes())
            if stored["v"] != _VERSION:
                raise SandboxError(f"{path} was written by a newer release: upgrade to use it")
            table = dict(stored[key])
        except FileNotFoundError:
            table = {}
        except (ValueError, KeyError, TypeError):
            raise SandboxError(f"{path} is damaged: remove it") from None
        before = json.dumps(table)
        yield table
        if json.dumps(table) != before:
            paths.replace_file(path, json.dumps({"v": _VERSION, key: table}).encode(), durable=True)
