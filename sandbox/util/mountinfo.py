"""Parses /proc/PID/mountinfo, the kernel's list of a process's mounts."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from sandbox.util import regex

_ESCAPE = regex.lazy(rb"\\([0-7]{3})")


class MountEntry(NamedTuple):
    root: str  # The path, within its file system, of what is mounted.
    path: str  # The mount point.
    read_only: bool
    kind: str  # The file system's type.
    options: list[str]  # The file system's options, not the mount's.


def read(pid: int | str, kind: bytes = b"") -> list[MountEntry]:
    """All mounts, or those whose file system's type starts with `kind`."""
    with open(f"/proc/{pid}/mountinfo", "rb") as table:
        return parse(line for line in table if b" - " + kind in line)


def parse(lines: Iterable[bytes]) -> list[MountEntry]:
    return [_parse(line.rstrip(b"\n").split(b" ")) for line in lines]


def _parse(fields: list[bytes]) -> MountEntry:
    kind, _, options = fields[fields.index(b"-", 6) + 1 :]
    return MountEntry(
        _unescape(fields[3]),
        _unescape(fields[4]),
        fields[5][:2] == b"ro",
        _unescape(kind),
        _unescape(options).split(","),
    )


def _unescape(field: bytes) -> str:
    return os.fsdecode(
        _ESCAPE.sub(lambda match: bytes([int(match[1], 8)]), field) if b"\\" in field else field
    )
