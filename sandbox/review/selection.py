"""Selecting which changes to apply, from the paths that the user named and the flags."""

import os
from collections.abc import Iterable

from sandbox.review.classify import ClassifiedChanges
from sandbox.review.entries import Change, is_a
from sandbox.review.git import checkouts
from sandbox.review.git.refs import HostRefs
from sandbox.util.errors import SandboxError
from sandbox.util.pathnames import Inherited, folders_above, within


def resolve(paths: Iterable[str | os.PathLike[str]], classified: ClassifiedChanges) -> set[str]:
    """Make workspace-relative paths absolute. Each must have a change at or below it."""
    named, known = set(), {*classified.changes, *folders_above(classified.changes)}
    for path in paths:
        full = os.path.normpath(os.path.join(classified.workspace, path))
        if not path or full not in known:
            name = classified.display_path(full) if path else "an empty path"
            is_left_out = path and any(within(other, full) for other in classified.left_out)
            raise SandboxError(
                f"{name} is a cache or one of git's notes, which are never applied"
                if is_left_out
                else f"the run has no such change at {name}"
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
    nearest_named = Inherited[str | None](None, lambda above, path: path if path in named else above)
    wanted = {path for path in changes if not named or nearest_named(path) or "/" in named}
    git_data = {
        path: classified.git.common_dir_of(c) for path, c in changes.items() if classified.is_git_data(c)
    }

    def is_allowed(path: str) -> bool:
        if not (flag := classified.flags.get(path)):
            return True
        by_name = within(nearest_named(path) or "/", flag.path)
        # If all of a repository's git data is flagged, naming a part of it is not enough.
        not_partial = path not in git_data or flag.path != git_data[path] or flag.path in named
        return not flag.refused and (flagged or (by_name and not_partial))

    wanted |= _companions(
        classified, {path for path in wanted & git_data.keys() if is_allowed(path)}, git_data
    )
    selected = set(filter(is_allowed, wanted))
    held_back = wanted - selected
    # An interrupted apply is always finished, whatever was named this time.
    selected |= {path for path, change in changes.items() if change.stage == "applying"}
    # Create the new folders above a selected path, and remove those that the selected paths leave empty.
    needed = folders_above(path for path in selected if changes[path].after)
    selected |= {path for path in needed & changes.keys() if _makes_folder(changes[path])}
    emptied = {path for path in folders_above(selected) & changes.keys() if not changes[path].after}
    selected |= set(filter(is_allowed, emptied))
    staying = folders_above(changes.keys() - selected)
    selected -= {path for path in selected & staying if changes[path].removes_folder}
    to_apply = [change for path, change in changes.items() if path in selected]
    return to_apply, [changes[path] for path in sorted(held_back - selected)]


def stands_alone(change: Change, classified: ClassifiedChanges) -> bool:
    """Whether it is to a ref that the user does not have checked out."""
    repository, path = classified.git.common_dir_of(change) or "", change.path
    is_ref = path.startswith(f"{repository}/refs/") and not path.endswith("/refs/stash")
    if not is_ref or repository in classified.git.created:
        return False
    return path not in checkouts.checked_out(repository, HostRefs(classified.host)).values()


def _companions(classified: ClassifiedChanges, wanted: set[str], git_data: dict[str, str | None]) -> set[str]:
    """The git data that goes with the `wanted` part of it.

    A ref that is not checked out needs only the objects and its log. Anything else takes all of its repository's,
    so that the index stays in step with the commits.
    """
    repositories = {git_data[path] for path in wanted}
    whole = {git_data[path] for path in wanted if not stands_alone(classified.changes[path], classified)}
    logs = {f"{git_data[path]}/logs{path.removeprefix(git_data[path] or '')}" for path in wanted}
    return {
        path
        for path, repository in git_data.items()
        if repository in whole
        or (repository in repositories and (path in logs or classified.roles[path] in ("object", "lfs")))
    }


def _makes_folder(change: Change) -> bool:
    return is_a("folder", change.after) and not is_a("folder", change.before)
