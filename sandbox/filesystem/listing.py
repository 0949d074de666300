"""Find which of many listed paths exist below a folder. Every start does this, so it makes few system calls."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import filter as matching
from functools import cache


def existing(folder: str, patterns: tuple[str, ...]) -> Iterator[str]:
    """The paths that relative globs match, in which only `*` and `?` are special."""
    names, globs = _by_first_name(patterns)
    found = [(name, rests) for name, rests in names if os.access(f"{folder}/{name}", os.F_OK)]
    if globs:
        with suppress(OSError):
            entries = sorted(os.listdir(folder))
            found += ((name, rests) for glob, rests in globs for name in matching(entries, glob))
    for name, rests in found:
        yield from [f"{folder}/{name}"] if "" in rests else existing(f"{folder}/{name}", rests)


_Groups = list[tuple[str, tuple[str, ...]]]


@cache
def _by_first_name(patterns: tuple[str, ...]) -> tuple[_Groups, _Groups]:
    below: dict[str, list[str]] = defaultdict(list)
    for pattern in patterns:
        first, _, rest = pattern.partition("/")
        below[first].append(rest)
    groups = [(first, tuple(rests)) for first, rests in below.items()]
    globs = [group for group in groups if "*" in group[0] or "?" in group[0]]
    return [group for group in groups if group not in globs], globs
