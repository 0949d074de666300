"""Chooses the dotenv files to hide: all but those that git tracks, which are no secret."""

import os
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from sandbox.filesystem import git
from sandbox.filesystem.gitindex import GitIndex
from sandbox.filesystem.mounts import Access
from sandbox.policy.taint import Taint
from sandbox.policy.taint_store import Guards
from sandbox.util.pathnames import ancestors

_USUAL_NAMES = (".env", ".env.local")


class Mask(NamedTuple):
    access: Access
    why: str


_UNTRACKED = Mask("blank", "an untracked dotenv file")
# Not blank, or `git commit -a` would commit it as empty.
_UNSTAGED = Mask("hide", "a dotenv file whose content git's index does not have")


def candidates(found: Iterable[str], workspace: str, taint: Taint) -> list[str]:
    """The dotenv files that the scan `found`, those that earlier runs know of, and those above the workspace.

    The last may be links to a file in the workspace.
    """
    known = (path for kind, path in taint.guards if kind == "dotenv")
    above = (f"{folder.rstrip('/')}/{name}" for folder in ancestors(workspace) for name in _USUAL_NAMES)
    return list(dict.fromkeys((*found, *known, *filter(os.path.lexists, above))))


def masks(names: Iterable[str], taint: Taint) -> Iterator[tuple[str, Mask]]:
    """Each of `names` that must be hidden, and how.

    A sandbox can add a name to the index, to have a later file of that name shown. So a name counts as tracked
    only if the index listed it before any sandbox could write there. Otherwise the index must have the id of the
    file's content, which a sandbox cannot know without the content.
    """
    index_of, tracked = cache(GitIndex), Guards()
    for name in names:
        real, known = os.path.realpath(name), taint.guards.get(("dotenv", name))
        checkout = git.enclosing_checkout(os.path.dirname(real)) if os.path.isfile(real) else None
        index = index_of(git_dir) if checkout and (git_dir := git.git_dir(f"{checkout}/.git")) else None
        staged = index and index.content_id(os.path.relpath(real, checkout))
        is_tracked = False
        if index and staged:
            first_seen = known is None and not any(map(taint.past_roots, (real, index.path)))
            is_tracked = first_seen or known == real
            if not is_tracked and staged not in git.blob_ids(real):
                yield name, _UNSTAGED
        elif os.path.isfile(real):
            yield name, _UNTRACKED
        if taint.is_current(name):
            tracked["dotenv", name] = real if is_tracked else ""
    taint.remember(tracked)
