"""Find the audit logs that a command names: one run's, every run's, or copies from other machines."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sandbox.audit import reader, runs
from sandbox.util.errors import SandboxError
from sandbox.util.names import run_of
from sandbox.util.text import say


@dataclass(frozen=True, slots=True)
class Source:
    """An audit log, with the time and the run id of its first event."""

    started: str
    run: str
    path: Path


def paths(name: str | None, workspace: Path) -> list[Path]:
    """Return the logs for a run's name, a file or a folder, or all of this user's logs for None.

    A run's name takes precedence, so that a sandbox cannot forge a log by writing a file with that name.
    """
    if name is None:
        return list(_find_logs(runs.folder()))
    is_run = re.fullmatch("last|[0-9a-f]+", name.strip().lower()) or run_of(name.strip())
    if is_run or not (os.path.lexists(name) or "/" in name):
        return [runs.log_path(runs.find(name, Path(os.path.realpath(workspace))))]
    if not os.path.isdir(name):
        return [Path(name)]
    if found := list(_find_logs(Path(name))):
        return found
    raise SandboxError(f"there are no records (*.jsonl) in {name}")


def in_order(files: list[Path]) -> list[Source]:
    """Sort logs by start time. Of two copies of one log, only the longer is kept."""
    found: dict[tuple[str, str], Source] = {}
    for path in files:
        try:
            first = reader.first_line(path)
            event = reader.parse(first) or reader.last_event(path)
        except SandboxError:
            if len(files) > 1 and not os.path.lexists(path):
                continue  # It was pruned after it was listed.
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
    """Whether the log is in this user's state folder, where run markers apply, rather than a copy."""
    return os.path.realpath(path.parent) == os.path.realpath(runs.folder())


def _find_logs(folder: Path) -> Iterator[Path]:
    def on_error(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise SandboxError(f"cannot read {error.filename}: {error.strerror}")

    for parent, folders, names in os.walk(folder, onerror=on_error):
        # A whole state folder also holds conversations and held changes, which are not audit logs.
        folders[:] = ["runs"] if {"runs", "marks"} <= set(folders) else sorted(folders)
        for name in sorted(names):
            if name.lower().endswith(".jsonl") and not name.startswith("."):
                yield Path(parent, name)
