"""Reads search paths such as PYTHONPATH and CLASSPATH, and tells the code in their folders from other files."""

import os
import re
from collections import deque
from contextlib import suppress

from sandbox.util import regex

# Lua's `?.lua`, Java's `*` and R's `%v` stand for what is in the folder before them.
_TEMPLATE = regex.lazy(r"/[^/]*[?*%].*")
_LIBRARY_VERSION = regex.lazy(r"(?<=\.so)(\.\d+)+$")
_MAX_FOLDERS = 12


def entries(value: str, home: str) -> list[str]:
    """The absolute entries that exist. A relative one is in the workspace."""
    names = (f"{home}{name[1:]}" if name.startswith("~/") else name for name in re.split("[:;]", value))
    paths = dict.fromkeys(_TEMPLATE.sub("", name) for name in names if name.startswith("/"))
    return list(filter(os.path.exists, paths))


def is_code(path: str, endings: tuple[str, ...]) -> bool:
    return path.endswith(endings) or _LIBRARY_VERSION.sub("", path).endswith(endings)


def find_code(top: str, endings: tuple[str, ...]) -> str | None:
    """A file of code in a folder, or in the first few folders below it."""
    pending = deque([top])
    for _ in range(_MAX_FOLDERS):
        with suppress(OSError, IndexError), os.scandir(pending.popleft()) as found:
            for entry in found:
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
                elif is_code(entry.path, endings):
                    return entry.path
    return None
