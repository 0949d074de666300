"""Reduces a version manager's file to what chooses a version, since the rest may hold secrets."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sandbox.util import regex
from sandbox.util.errors import PolicyError

_STRING_OR_COMMENT = regex.lazy(r'(?s)("(?:[^"\\]|\\.)*"?)|//[^\n]*|/\*.*?(?:\*/|\Z)')


def keep_lines(content: bytes, pattern: str) -> tuple[bytes, bool]:
    """The lines that match, without comments, and whether that is all. Their bytes stay as the tool would read them."""
    kept, is_whole = [], True
    for line in content.splitlines(keepends=True):
        code, comment, _ = line.partition(b"#")
        text = code.decode("utf-8-sig", "replace").strip()
        if re.fullmatch(pattern, text) and not _has_credential(text):
            kept.append(code + b"#\n" if comment else line)
        else:
            is_whole = False
    return b"".join(kept), is_whole


def keep_keys(value: Any, keys: Iterable[Sequence[str]]) -> Any:
    """What `keys` name in parsed TOML or JSON, or None. Each is a path, in which `*` is any one key."""
    keys = list(keys)
    if isinstance(value, dict):
        parts = {
            name: keep_keys(inner, below)
            for name, inner in value.items()
            if not _has_credential(name)
            and (below := [key[1:] for key in keys if key and key[0] in (name, "*")])
        }
        return {name: part for name, part in parts.items() if part is not None} or None
    if isinstance(value, list):
        items = [item for item in (keep_keys(inner, keys) for inner in value) if item is not None]
        return items if items or not all(keys) else None
    is_plain = isinstance(value, str | int | float) and not _has_credential(str(value))
    return value if is_plain and not all(keys) else None


def parse_json(path: Path, content: bytes) -> Any:
    """With comments, which .NET allows."""
    text = _STRING_OR_COMMENT.sub(r"\1", content.decode("utf-8-sig", "replace"))
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise PolicyError(f"{path} is not valid JSON: {error}") from None


def to_toml(tables: Mapping[str, Any]) -> bytes:
    """In the same order, which decides between two tools that have a program of one name."""
    lines = [_pair(name, value) for name, value in tables.items() if not isinstance(value, dict)]
    for name, table in tables.items():
        if isinstance(table, dict):
            lines += [f"[{_key(name)}]", *(_pair(*item) for item in table.items())]
    return "".join(f"{line}\n" for line in lines).encode()


def _has_credential(text: str) -> bool:
    """Whether it may have a password or a token in a URL."""
    return not set("@?#").isdisjoint(text.partition("://")[2])


def _pair(name: str, value: Any) -> str:
    return f"{_key(name)} = {_inline(value)}"


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _inline(name)


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(_pair(*item) for item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_inline, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
