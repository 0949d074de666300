"""Reads and writes the settings files of the programs that profiles describe, as trees."""

import json
import tomllib
from collections.abc import Iterator
from typing import Any

from sandbox.filesystem import settings_formats
from sandbox.policy import env_files
from sandbox.policy.program_tables import format_of

Tree = dict[str, Any]
MAX_BYTES = 32 << 20  # Claude Code keeps years of history in its settings.
_MAX_DEPTH = 50  # A run must not leave a value that other runs cannot write.


def parse(path: str, content: bytes, *, skips_faults: bool = False) -> Tree:
    """`path` tells the format. The ValueError quotes nothing from the file, which may hold credentials."""
    if (name := format_of(path)) == "dotenv":
        return env_files.parse(content, skips_faults=skips_faults)
    if name == "yaml":
        return settings_formats.parse(name, content)
    try:
        text = content.decode("utf-8-sig")
        tree = (json.loads if name == "json" else tomllib.loads)(text) if text.strip() else {}
    except (ValueError, RecursionError):
        tree = None
    if not isinstance(tree, dict):
        raise ValueError(f"it is not valid {name}")
    level: list[Any] = [tree]
    for _ in range(_MAX_DEPTH):
        nested = (each for each in level if isinstance(each, dict | list))
        level = [inner for each in nested for inner in (each.values() if isinstance(each, dict) else each)]
    if level:
        raise ValueError(f"it is nested more than {_MAX_DEPTH} deep")
    return tree


def render(path: str, tree: Tree) -> bytes:
    if (name := format_of(path)) == "toml":
        import tomlkit

        return tomlkit.dumps(tree).encode(errors="replace")
    if name == "dotenv":  # In quotes, so that no value can add a line.
        lines = (f"{key}={json.dumps(str(value), ensure_ascii=False)}\n" for key, value in tree.items())
        return "".join(lines).encode(errors="replace")
    return json.dumps(tree, indent=2).encode() + b"\n"  # That is YAML too.


def leaves(value: object, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each text with the keys that lead to it. In a list, `NAME=TEXT` and `--NAME`, `TEXT` count as one more key."""
    if isinstance(value, str) or value is True:
        yield path, "true" if value is True else str(value)
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from leaves(inner, (*path, key))
    elif isinstance(value, list):
        for before, item in zip([None, *value], value, strict=False):
            if isinstance(before, str) and before.startswith("--") and "=" not in before:
                yield from leaves(item, (*path, before))
            elif isinstance(item, str) and "=" in item:
                yield (*path, item.partition("=")[0].strip()), item.partition("=")[2].strip()
            else:
                yield from leaves(item, path)
