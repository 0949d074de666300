"""Regular expressions that are compiled on first use. Compiling all of them would be a tenth of a cold start."""

import re
from typing import Any, cast

_all: list["_LazyPattern"] = []


class _LazyPattern:
    def __init__(self, pattern: str | bytes, flags: int) -> None:
        self._source: tuple[Any, int] = pattern, flags
        _all.append(self)

    def __getattr__(self, name: str) -> object:
        setattr(self, name, found := getattr(re.compile(*self._source), name))
        return found


def lazy[T: (str, bytes)](pattern: T, flags: int = 0) -> re.Pattern[T]:
    """For a module's constants. Use the result's own methods, since the functions of `re` do not take it."""
    return cast("re.Pattern[T]", _LazyPattern(pattern, flags))


def compile_all() -> None:
    """For the fork server."""
    for each in _all:
        _ = each.match, each.fullmatch, each.search, each.sub, each.split, each.findall, each.finditer
