"""Reads the layouts of `toolchains.toml`, each of which names the parts of a folder that a toolchain needs."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache

from sandbox.util import facts
from sandbox.util.pathnames import is_executable

DATA = facts.load("filesystem/toolchains.toml")


@dataclass(frozen=True, eq=False)
class Layout:
    """The needed parts of a folder."""

    whole: bool
    programs: bool
    is_open: bool
    masks: bool
    names: Mapping[str, "Layout"]
    globs: tuple[tuple[str, "Layout"], ...]

    def of(self, entry: os.DirEntry[str]) -> "Layout | None":
        if layout := self.names.get(entry.name):
            return layout
        if self.programs and not entry.name.startswith(".") and is_executable(entry.path):
            return WHOLE
        for pattern, layout in self.globs:
            if fnmatchcase(entry.name, pattern):
                return layout
        return None


@cache
def layout_of_parts(*parts: str) -> Layout:
    below: dict[str, list[str]] = defaultdict(list)
    pending = list(parts)
    while pending:
        name, _, rest = pending.pop(0).partition("/")
        if name.startswith("@") and not rest:
            pending[:0] = DATA["layouts"][name[1:]]
        else:
            below[name].append(rest)
    whole, programs, is_open, masks = (
        bool(below.pop(mark, None)) for mark in ("", "<programs>", "<open>", "<masks>")
    )
    names = {name: layout_of_parts(*dict.fromkeys(rests)) for name, rests in below.items()}
    globs = tuple((name, names[name]) for name in names if "*" in name)
    return Layout(whole, programs, is_open, masks, names, globs)


WHOLE = layout_of_parts("")
LAYOUTS = {name: layout_of_parts(f"@{name}") for name in DATA["layouts"]}


def entries_of(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []


def matching_paths(folder: str, layout: Layout) -> Iterator[str]:
    for entry in entries_of(folder):
        if (part := layout.of(entry)) and not entry.is_symlink():
            yield from [entry.path] if part.whole else matching_paths(entry.path, part)
