"""Finds and removes what old runs have left in the state folder."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from sandbox.audit import reader, run_state, runs, times
from sandbox.review import store
from sandbox.review.size import held_size
from sandbox.util import names, paths
from sandbox.util.errors import SandboxError
from sandbox.util.files import remove_tree

# In the order of removal. An audit log goes after its marker: if a prune were interrupted, a marker without
# its log would look like tampering.
_FOLDERS = (
    "held",
    "resumed",
    "conversations",
    "quarantine",
    "rescued",
    "captures",
    "scratch",
    "marks",
    "runs",
)
_RUN_FILE_NAME = re.compile(r"([0-9a-f]{12})(?:[.-].*)?")


@dataclass(frozen=True)
class OldRun:
    run: str
    paths: tuple[Path, ...]
    held_bytes: int | None  # The size of the changes that wait to be applied.


def older_than(cutoff: str) -> list[OldRun]:
    """The runs that have ended and were last active no later than the timestamp `cutoff`.

    The latest run of a named sandbox is not among them, since that may be started again.
    """
    named = names.by_run()
    files_by_run: dict[str, list[Path]] = defaultdict(list)
    for name in _FOLDERS:
        for path in (paths.state() / name).glob("*"):
            if match := _RUN_FILE_NAME.fullmatch(path.name):
                files_by_run[match[1]].append(path)
    return [
        OldRun(run, tuple(files), held_size(run))
        for run, files in sorted(files_by_run.items())
        if run not in named and _last_active(run, files) <= cutoff and not run_state.is_live(run)
    ]


def _last_active(run: str, files: list[Path]) -> str:
    with suppress(SandboxError):
        if last := reader.last_event(runs.log_path(run)):
            return min(str(last["time"]), _modified(runs.log_path(run)))
    return max(map(_modified, files))


def _modified(path: Path) -> str:
    try:
        return times.stamp(datetime.fromtimestamp(path.lstat().st_mtime, UTC))
    except FileNotFoundError:  # A marker was renamed as its run ended.
        return times.stamp(datetime.now(UTC))


def remove(old_run: OldRun) -> None:
    store.remove(old_run.run)  # This refuses while the changes are in use or half applied.
    for path in old_run.paths:
        if path.is_dir():
            remove_tree(path)
        else:
            path.unlink(missing_ok=True)


def remove_last_links(removed: set[str]) -> None:
    """Remove each workspace's `last` link if it points to a removed run."""
    for link in paths.state().glob("workspaces/*/last"):
        with suppress(OSError):
            if os.readlink(link) in removed:
                link.unlink()
