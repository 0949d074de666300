"""Finds the instructions and scripts that a program's own files lead to: by a symlink, an import or a hook.

A hook that cannot be found stops nothing, so a guard of the user's would fail in silence. But a folder of skills may be
someone else's clone, so only what is plainly an instruction or a script is followed.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from sandbox.filesystem import program_formats
from sandbox.filesystem.program_formats import Tree
from sandbox.filesystem.toolchain_layouts import entries_of
from sandbox.policy.files import read_small
from sandbox.util.errors import PolicyError

_ENDINGS = (".md", ".sh", ".bash", ".zsh", ".py", ".js", ".mjs", ".ts", ".rb", ".pl", ".rules")
_COMMAND_KEYS = ("command", "args", "notify")
_PATH = re.compile(r"""(?<![^\s"'=;&|(])(?:~|\$HOME"?|\$\{HOME\}"?)?/[^\s"';&|()<>\0]+""")
_IMPORT = re.compile(r"(?<!\S)@([^\s\0]+\.md)\b")
_MAX_ENTRIES, _MAX_DEPTH, _MAX_IMPORTS = 2000, 3, 100


def is_instruction(path: str) -> bool:
    """Judged by where it really is, since anyone can name a symlink."""
    real = os.path.realpath(path)
    if os.path.isdir(real):
        entries = [entry for entry in entries_of(real) if entry.name != ".DS_Store"]
        has_only_those = all(entry.is_file() and entry.name.endswith(_ENDINGS) for entry in entries)
        return os.path.isfile(f"{real}/SKILL.md") or (bool(entries) and has_only_those)
    with suppress(OSError):
        if os.path.isfile(real):
            with open(real, "rb") as file:
                return real.endswith(_ENDINGS) or file.read(2) == b"#!"
    return False


def symlinks_in(folder: str) -> list[str]:
    """Those that lead out of it."""
    top = os.path.realpath(folder)
    links = (entry.path for entry in islice(_walk(folder, _MAX_DEPTH), _MAX_ENTRIES) if entry.is_symlink())
    return sorted(
        link for link in links if os.path.exists(link) and not os.path.realpath(link).startswith(f"{top}/")
    )


def imported_by(file: str, home: str) -> list[tuple[str, tuple[str, ...]]]:
    """What a Markdown file includes by `@PATH`, at any depth. Each comes with every file on the way to it."""
    found: dict[str, tuple[str, ...]] = {file: (file,)}
    for each in islice(pending := [file], _MAX_IMPORTS):
        with suppress(PolicyError):
            for name in _IMPORT.findall(read_small(each).decode("utf-8-sig", "replace"))[:_MAX_IMPORTS]:
                path = os.path.normpath(os.path.join(os.path.dirname(each), _in_home(name, home)))
                if path not in found and os.path.isfile(path):
                    found[path] = (*found[each], path)
                    pending.append(path)
    return [(path, way[:-1]) for path, way in found.items() if path != file]


def run_by(settings: Tree, home: str) -> Iterable[str]:
    """The files that hooks, status lines and MCP servers name."""
    commands = (
        text for key, text in program_formats.leaves(settings) if not set(key).isdisjoint(_COMMAND_KEYS)
    )
    paths = (os.path.normpath(_in_home(path, home)) for text in commands for path in _PATH.findall(text))
    return filter(os.path.isfile, dict.fromkeys(paths))


def _in_home(path: str, home: str) -> str:
    return re.sub(r'^(?:~|\$HOME"?|\$\{HOME\}"?)(?=/)', lambda _: home, path)


def _walk(folder: str, depth: int) -> Iterator[os.DirEntry[str]]:
    for entry in (
        entry for entry in entries_of(folder) if entry.name[0] != "." and entry.name != "node_modules"
    ):
        yield entry
        if depth > 1 and entry.is_dir(follow_symlinks=False):
            yield from _walk(entry.path, depth - 1)
