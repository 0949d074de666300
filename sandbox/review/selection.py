"""Selecting which changes to apply, from the paths that the user named and the flags."""

import os
from collections.abc import Iterable

from sandbox.review.classify import ClassifiedChanges
from sandbox.review.collect import is_under_any
from sandbox.review.entries import Change, is_a
from sandbox.util.errors import SandboxError
from sandbox.util.pathnames import ancestors, within


def resolve(paths: Iterable[str | os.PathLike[str]], classified: ClassifiedChanges) -> set[str]:
    """Make workspace-relative paths absolute. Each must have a change at or below it."""
    named = set()
    for path in paths:
        full = os.path.normpath(os.path.join(classified.workspace, path))
        if not path or not any(within(changed, full) for changed in classified.changes):
            raise SandboxError(
                f"the run has no such change at {classified.display_path(full) if path else 'an empty path'}"
            )
        named.add(full)
    return named


def select(
    classified: ClassifiedChanges, named: set[str], flagged: bool
) -> tuple[list[Change], list[Change]]:
    """The changes to apply, and the flagged ones that are held back.

    Naming a folder above a flagged path does not select that path.
    """
    changes = classified.changes
    wanted = {path for path in changes if not named or is_under_any(path, named)}
    # Commits need their objects and their index, so a repository's git data is selected as a whole.
    git_data = {
        path: classified.git.common_dir_of(c) for path, c in changes.items() if classified.is_git_data(c)
    }
    repositories = {git_data[path] for path in wanted & git_data.keys() if path not in classified.flags}
    wanted |= {path for path, repository in git_data.items() if repository in repositories}

    def is_allowed(path: str) -> bool:
        if not (flag := classified.flags.get(path)):
            return True
        by_name = any(within(name, flag.path) and within(path, name) for name in named)
        # If all of a repository's git data is flagged, naming a part of it is not enough.
        not_partial = path not in git_data or flag.path != git_data[path] or flag.path in named
        return not flag.refused and (flagged or (by_name and not_partial))

    selected = set(filter(is_allowed, wanted))
    held_back = wanted - selected
    # An interrupted apply is always finished, whatever was named this time.
    selected |= {path for path, change in changes.items() if change.stage == "applying"}
    # Create the new folders above a selected path, and keep the folders above one that is not selected.
    needed = {folder for path in selected if changes[path].after for folder in ancestors(path)}
    selected |= {path for path in needed & changes.keys() if _makes_folder(changes[path])}
    staying = {folder for path in changes.keys() - selected for folder in ancestors(path)}
    selected -= {path for path in selected & staying if changes[path].removes_folder}
    to_apply = [change for path, change in changes.items() if path in selected]
    return to_apply, [changes[path] for path in sorted(held_back - selected)]


def _makes_folder(change: Change) -> bool:
    return is_a("folder", change.after) and not is_a("folder", change.before)
