"""The kernel's list of a process's mounts."""

import os
import re
from dataclasses import dataclass

_ESCAPE = re.compile(rb"\\([0-7]{3})")


@dataclass(frozen=True, slots=True)
class Mounted:
    root: str  # Which part of its file system.
    path: str
    read_only: bool
    kind: str
    options: list[str]  # The file system's.


def read(pid: int | str) -> list[Mounted]:
    with open(f"/proc/{pid}/mountinfo", "rb") as table:
        return [_parse(line.rstrip(b"\n").split(b" ")) for line in table]


def _parse(fields: list[bytes]) -> Mounted:
    kind, _, options = fields[fields.index(b"-", 6) + 1 :]
    return Mounted(
        _text(fields[3]), _text(fields[4]), fields[5][:2] == b"ro", _text(kind), _text(options).split(",")
    )


def _text(field: bytes) -> str:
    return os.fsdecode(_ESCAPE.sub(lambda match: bytes([int(match[1], 8)]), field))
