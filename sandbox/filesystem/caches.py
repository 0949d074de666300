"""Finds the host's package caches, and tells caches from work in a private home. `home.toml` names them."""

import os
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from sandbox.util import facts


def _data() -> dict[str, Any]:
    return facts.load("filesystem/home.toml")


def host_caches(environ: Mapping[str, str], home: str) -> Iterator[tuple[str, str]]:
    """For each cache that exists: where its tool looks in a sandbox, and where it is on the host."""
    for name, entry in _data()["caches"].items():
        usual = found = f"{home}/{name}"
        for template in reversed(entry.get("moved", ())):
            variable, slash, rest = template[1:].partition("/")
            # Of a list of folders, a tool writes to the first.
            if os.path.isabs(value := re.split("[:,]", environ.get(variable, ""))[0]):
                found = value + slash + rest
        if os.path.isdir(found):
            yield usual, found


def install_folders(home: str) -> list[str]:
    return [f"{home}/{name}" for name in _data()["install_folders"]]


@cache
def _patterns() -> tuple[re.Pattern[str], re.Pattern[str]]:
    names = [re.escape(name).replace(r"\*", "[^/]*") for name in (*_data()["disposable"], *_data()["caches"])]
    parents = {name[: slash.start()] for name in names for slash in re.finditer(r"(?<!\^)/", name)}
    return re.compile("|".join(names)), re.compile("|".join(parents))


def is_disposable(name: str) -> bool:
    """`name` is a path relative to home."""
    return bool(_patterns()[0].fullmatch(name))


def is_package_cache(name: str) -> bool:
    """Whether a path relative to home is in one of the caches of `--host-caches`."""
    return any(f"{name}/".startswith(f"{folder}/") for folder in _data()["caches"])


def is_temporary(name: str) -> bool:
    """Whether a name in /tmp is one that a program makes up."""
    return any(fnmatchcase(name, pattern) for pattern in _data()["temporary"])


def needed_by(workspace: str) -> list[str]:
    """The caches without which what is installed in `workspace` does not run."""
    return [name for name, marker in _data()["needed"].items() if os.path.lexists(f"{workspace}/{marker}")]


def holds_disposable(name: str) -> bool:
    return bool(_patterns()[1].fullmatch(name))


def preload() -> None:
    _patterns()
