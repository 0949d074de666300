"""Find which of many listed paths exist below a folder. Every start does this, so it makes few system calls."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase, translate
from functools import cache


def existing(folder: str, patterns: tuple[str, ...]) -> Iterator[str]:
    """The paths that relative globs match."""
    below, globs, any_glob = _by_first_name(patterns)
    names = []
    if not globs:
        names = [name for name in below if os.access(f"{folder}/{name}", os.F_OK)]
    else:
        with suppress(OSError):
            names = sorted(
                name for name in os.listdir(folder or "/") if name in below or any_glob.match(name)
            )
    for name in names:
        rests = below.get(name) or next(below[glob] for glob in globs if fnmatchcase(name, glob))
        yield from [f"{folder}/{name}"] if "" in rests else existing(f"{folder}/{name}", rests)


@cache
def _by_first_name(
    patterns: tuple[str, ...],
) -> tuple[dict[str, tuple[str, ...]], list[str], re.Pattern[str]]:
    """The rest of the patterns for each first name, those names that are globs, and an expression for them."""
    below: dict[str, tuple[str, ...]] = {}
    for pattern in patterns:
        first, _, rest = pattern.partition("/")
        below[first] = (*below.get(first, ()), rest)
    globs = [name for name in below if "*" in name or "?" in name]
    return below, globs, re.compile("|".join(map(translate, globs)))
