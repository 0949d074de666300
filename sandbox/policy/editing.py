"""Add to a config file while keeping its comments and layout."""

from pathlib import Path

import tomlkit

from sandbox.policy import trust
from sandbox.policy.config_files import ConfigFile
from sandbox.policy.files import parse_layer
from sandbox.policy.taint import Taint
from sandbox.util import paths


def append(path: Path, table: str, key: str, value: str) -> None:
    """Add `value` to the list `table.key`, creating the file or the list if need be."""
    real = Path(Taint().resolve(path))  # Config files are often links into a dotfiles repository.
    content = ConfigFile.read(path).accepted() if real.exists() else b""
    parse_layer(path, content)  # Refuse to edit an invalid file.
    document = tomlkit.parse(content.decode("utf-8-sig"))
    items = document.setdefault(table, tomlkit.table()).setdefault(key, tomlkit.array())
    if value not in items:
        items.append(value)
        paths.replace_file(real, content := document.as_string().encode())
        if Taint().is_being_written(str(real)):  # Otherwise this edit would look like the sandbox's.
            trust.trust(real, content)
