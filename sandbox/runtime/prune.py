"""Finding and removing all that old runs have left in the state folder."""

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
from sandbox.util import paths
from sandbox.util.errors import SandboxError
from sandbox.util.files import remove_tree

# In the order of removal. A record goes after its mark, or an interrupted prune would look like tampering.
_FOLDERS = ("held", "conversations", "quarantine", "marks", "runs")
_NAME = re.compile(r"([0-9a-f]{12})(?:[.-].*)?")


@dataclass(frozen=True)
class Old:
    run: str
    paths: tuple[Path, ...]
    held: int | None  # The size of the changes that wait to be applied.


def older_than(limit: str) -> list[Old]:
    """The runs that are over, and did nothing after the time `limit`."""
    left: dict[str, list[Path]] = defaultdict(list)
    for name in _FOLDERS:
        for path in (paths.state() / name).glob("*"):
            if match := _NAME.fullmatch(path.name):
                left[match[1]].append(path)
    return [
        Old(run, tuple(files), held_size(run))
        for run, files in sorted(left.items())
        if _last_active(run, files) <= limit and not run_state.is_live(run)
    ]


def _last_active(run: str, paths: list[Path]) -> str:
    with suppress(SandboxError):
        if last := reader.last_event(runs.record_path(run)):
            return min(str(last["time"]), _changed(runs.record_path(run)))
    return max(map(_changed, paths))


def _changed(path: Path) -> str:
    try:
        return times.stamp(datetime.fromtimestamp(path.lstat().st_mtime, UTC))
    except FileNotFoundError:  # A mark was renamed as its run ended.
        return times.stamp(datetime.now(UTC))


def remove(old: Old) -> None:
    store.remove(old.run)  # This refuses while anything is using the changes.
    for path in old.paths:
        if path.is_dir() and not path.is_symlink():
            remove_tree(path)
        else:
            path.unlink(missing_ok=True)


def forget_last(removed: set[str]) -> None:
    for link in paths.state().glob("workspaces/*/last"):
        with suppress(OSError):
            if os.readlink(link) in removed:
                link.unlink()
