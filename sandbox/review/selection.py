"""Which changes an `apply` takes."""

import os
from collections.abc import Iterable

from sandbox.filesystem.mounts import ancestors, within
from sandbox.review.classify import Assessment
from sandbox.review.collect import is_among
from sandbox.review.entries import Change, is_a
from sandbox.util.errors import SandboxError


def resolve(paths: Iterable[str | os.PathLike[str]], found: Assessment) -> set[str]:
    """The absolute form of paths that start at the workspace. Each must have a change at or below it."""
    named = set()
    for path in paths:
        full = os.path.normpath(os.path.join(found.workspace, path))
        if not path or not any(within(changed, full) for changed in found.changes):
            raise SandboxError(
                f"the run has no such change at {found.shown(full) if path else 'an empty path'}"
            )
        named.add(full)
    return named


def select(found: Assessment, named: set[str], flagged: bool) -> tuple[list[Change], list[Change]]:
    """The changes to apply, and the flagged ones that are held back.

    Naming a folder above a flagged path does not let that path through.
    """
    changes = found.changes
    wanted = {path for path in changes if not named or is_among(path, named)}
    # Commits need their objects and their index, so a repository's bookkeeping goes together.
    bookkeeping = {path: found.git.common_of(c) for path, c in changes.items() if found.is_bookkeeping(c)}
    repositories = {bookkeeping[path] for path in wanted & bookkeeping.keys() if path not in found.flags}
    wanted |= {path for path, repository in bookkeeping.items() if repository in repositories}

    def is_let_through(path: str) -> bool:
        if not (flag := found.flags.get(path)):
            return True
        by_name = any(within(name, flag.top) and within(path, name) for name in named)
        whole = path not in bookkeeping or flag.top != bookkeeping[path] or flag.top in named
        return not flag.final and (flagged or (by_name and whole))

    chosen = set(filter(is_let_through, wanted))
    held_back = wanted - chosen
    chosen |= {path for path, change in changes.items() if change.stage == "applying"}
    needed = {folder for path in chosen if changes[path].after for folder in ancestors(path)}
    chosen |= {path for path in needed & changes.keys() if _makes_folder(changes[path])}
    staying = {folder for path in changes.keys() - chosen for folder in ancestors(path)}
    chosen -= {path for path in chosen & staying if changes[path].removes_folder}
    return [c for path, c in changes.items() if path in chosen], [
        changes[p] for p in sorted(held_back - chosen)
    ]


def _makes_folder(change: Change) -> bool:
    return is_a("folder", change.after) and not is_a("folder", change.before)
