"""Which records a command is about: one run, all of them, or files copied from other machines."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sandbox.audit import reader, runs
from sandbox.util.errors import SandboxError
from sandbox.util.text import say


@dataclass(frozen=True, slots=True)
class Source:
    began: str
    run: str
    path: Path


def paths(name: str | None, workspace: Path) -> list[Path]:
    """The files that `name` stands for. A run's name wins, so that no file in a workspace can pose as one."""
    if name is None:
        return list(_files(runs.folder()))
    if re.fullmatch("last|[0-9a-f]+", name.strip().lower()) or not (os.path.lexists(name) or "/" in name):
        return [runs.record_path(runs.find(name, Path(os.path.realpath(workspace))))]
    if not os.path.isdir(name):
        return [Path(name)]
    if found := list(_files(Path(name))):
        return found
    raise SandboxError(f"there are no records (*.jsonl) in {name}")


def in_order(files: list[Path]) -> list[Source]:
    """The records by their start. Of a record that was copied twice, only the longer copy counts."""
    found: dict[tuple[str, str], Source] = {}
    for path in files:
        try:
            first = reader.first_line(path)
            event = reader.parse(first) or reader.last_event(path)
        except SandboxError:
            if len(files) > 1 and not os.path.lexists(path):
                continue  # It was pruned just now.
            raise
        if event:
            key = event["time"], event["run"]
            if key not in found or path.stat().st_size > found[key].path.stat().st_size:
                found[key] = Source(*key, path)
        elif first and len(files) == 1:
            raise SandboxError(f"{path} is not a record: expected UTF-8 text with one JSON event a line")
        elif first:
            say(f"passed over {path}: it is not a record")
    return [found[key] for key in sorted(found)]


def is_own(path: Path) -> bool:
    """Whether this is the file that our own run wrote, rather than a copy."""
    return os.path.realpath(path.parent) == os.path.realpath(runs.folder())


def _files(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise SandboxError(f"cannot read {error.filename}: {error.strerror}")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        # A whole state folder also holds conversations and held changes, which are no records.
        folders[:] = ["runs"] if {"runs", "marks"} <= set(folders) else sorted(folders)
        for name in sorted(names):
            if name.lower().endswith(".jsonl") and not name.startswith("."):
                yield Path(parent, name)
