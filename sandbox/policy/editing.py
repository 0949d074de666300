"""Add to a config file while keeping its comments and layout."""

from pathlib import Path

import tomlkit

from sandbox.policy.files import parse_layer, read_small
from sandbox.util import paths


def append(path: Path, table: str, key: str, value: str) -> None:
    """Add `value` to the list `table.key`, creating the file or the list if need be."""
    path = path.resolve()  # Config files are often links into a dotfiles repository.
    content = read_small(path) if path.exists() else b""
    parse_layer(path, content)  # Refuse to edit an invalid file.
    document = tomlkit.parse(content.decode("utf-8-sig"))
    items = document.setdefault(table, tomlkit.table()).setdefault(key, tomlkit.array())
    if value not in items:
        items.append(value)
        paths.replace_file(path, document.as_string().encode())
