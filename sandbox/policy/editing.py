"""Add to a config file while keeping its comments and layout."""

import codecs
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import tomlkit
from tomlkit.exceptions import TOMLKitError

from sandbox.policy import trust
from sandbox.policy.config_files import ConfigFile
from sandbox.policy.files import parse_layer, parse_toml
from sandbox.policy.taint import Taint
from sandbox.util import paths
from sandbox.util.errors import PolicyError


def append(path: Path, table: str, key: str, value: str) -> None:
    """Add `value` to the list `table.key`, creating the file or the list if need be."""
    real = Path(Taint().resolve(path))  # Config files are often links into a dotfiles repository.
    content = ConfigFile.read(path).accepted() if real.exists() else b""
    parse_layer(path, content)  # Refuse to edit an invalid file.
    if (edited := extended(path, content, table, {key: [value]})) != content:
        paths.replace_file(real, edited)
        if Taint().is_being_written(str(real)):  # Otherwise this edit would look like the sandbox's.
            trust.trust(real, edited)


def extended(path: Path, content: bytes, table: str, lists: Mapping[str, Iterable[str]]) -> bytes:
    """A valid config's `content`, with those values added to the lists in `table` that they do not have yet."""
    wanted, text = parse_toml(path, content), content.decode("utf-8-sig")
    is_crlf = "\r\n" in text and not re.search(r"(?<!\r)\n", text)
    text = text.replace("\r\n", "\n") if is_crlf else text
    try:
        document = tomlkit.parse(text if text.endswith("\n") or not text else text + "\n")
        for key, values in lists.items():
            before = wanted.get(table, {}).get(key, [])
            if new := [value for value in dict.fromkeys(values) if value not in before]:
                wanted.setdefault(table, {})[key] = [*before, *new]
                section = document.setdefault(table, tomlkit.table())
                if key in section:
                    section[key].extend(new)
                else:
                    is_inline = isinstance(section, tomlkit.items.InlineTable)
                    section[key] = tomlkit.item(new).multiline(len(new) > 1 and not is_inline)
        if wanted == parse_toml(path, content):
            return content
        edited = document.as_string().replace("\n", "\r\n" if is_crlf else "\n").encode()
        # The editor must have changed nothing else, such as the table that a later key belongs to.
        if parse_toml(path, edited) == wanted:
            return codecs.BOM_UTF8 * content.startswith(codecs.BOM_UTF8) + edited
    except (TOMLKitError, PolicyError):
        pass
    raise PolicyError(f"{path} is laid out in a way that cannot be edited safely; add to [{table}] by hand")
