"""The role of each file in a git folder. Anything not known to be plain data is `other`, and is flagged."""

import os
import re
from collections.abc import Iterable
from typing import Literal

from sandbox.filesystem import git
from sandbox.review.entries import Change, is_a
from sandbox.review.safe_fs import NoFollowTree
from sandbox.util.pathnames import Inherited

# `initial` is what git writes for a new repository, and `ended` is the deletion of an unfinished operation's state.
Role = Literal[
    "object", "lfs", "cache", "ref", "packed", "index", "log", "inert", "initial", "ended", "other"
]

_ROLES: dict[Role, str] = {
    # Caches, locks and temporary files. They are never needed, and git trusts them without verification.
    "cache": r"objects/info/(packs|commit-graph|commit-graphs/.*)"
    r"|objects/pack/(multi-pack-index.*|.*\.(rev|bitmap))"
    r"|objects/(.*/)?\.?tmp[_-].*|.*\.lock|gc\.(log|pid)|info/refs|rr-cache/.*|lfs/tmp/.*",
    "object": r"objects/[0-9a-f]{2}/([0-9a-f]{38}|[0-9a-f]{62})|sharedindex\.[0-9a-f]+"
    r"|objects/pack/pack-[0-9a-f]+\.(pack|idx|keep|promisor|mtimes)",
    "lfs": r"lfs/objects/../../[0-9a-f]{64}",
    "ref": r"HEAD|(?!.*(\.\.|@\{|\.\Z|\.lock/))refs(/(?!\.)[^\x00-\x20\x7f~^:?*\[\\/]+)+",
    "packed": r"packed-refs",
    "index": r"index",
    "log": r"logs/(HEAD|refs/.+)",
    # Messages, samples and notes of the last command. Git needs none of them, so they are left out.
    "inert": r"(ORIG|FETCH|REBASE)_HEAD|(COMMIT|TAG)_EDITMSG|AUTO_MERGE|MERGE_RR"
    r"|description|hooks/[\w-]+\.sample",
}
_PATTERNS = {role: re.compile(pattern) for role, pattern in _ROLES.items()}
_PLAIN_FOLDERS = re.compile(r"|branches|hooks|info|modules|worktrees|(objects|refs|logs|lfs|rr-cache)(/.*)?")
# Git's state while a merge, a rebase or the like is unfinished.
_UNFINISHED = re.compile(r"(MERGE|CHERRY_PICK|REVERT)_HEAD|(rebase-(merge|apply)|sequencer)(/.*)?")
_UNFINISHED_NOTES = ("MERGE_MSG", "MERGE_MODE", "MERGE_AUTOSTASH", "SQUASH_MSG", "REBASE_HEAD")
_MERGED = re.compile(r"/(refs|logs)/|/(HEAD|index|packed-refs)\Z")


def role_of_name(name: str) -> Role:
    return next((role for role, pattern in _PATTERNS.items() if pattern.fullmatch(name)), "other")


def is_unfinished(name: str) -> bool:
    return bool(_UNFINISHED.fullmatch(name))


def may_be_merged(path: str) -> bool:
    """Whether this may be one of the files that are merged by content, so that the old content is needed."""
    return bool(_MERGED.search(path))


class GitFiles:
    """Finds a change's git folder and role. A git folder is any `.git`, or an existing one of any name."""

    def __init__(self, host: NoFollowTree, changes: Iterable[Change]) -> None:
        self.host = host
        self._owner = Inherited[str | None](None, self._find_owner)
        heads = [change for change in changes if change.path.endswith("/HEAD")]
        self.removed = {change.path[:-5] for change in heads if not change.after}
        self.created = {change.path[:-5] for change in heads if not change.before}

    def git_dir_of(self, change: Change) -> str | None:
        return self._owner(change.path if change.kinds == {"folder"} else change.path.rpartition("/")[0])

    def common_dir_of(self, change: Change) -> str | None:
        """The folder with the objects and branches, which linked worktrees share."""
        folder = self.git_dir_of(change)
        if (
            folder
            and os.path.dirname(folder).endswith("/worktrees")
            and self.host.status(f"{folder}/commondir")
        ):
            return os.path.dirname(os.path.dirname(folder))
        return folder

    def role(self, change: Change) -> Role | None:
        if not (folder := self.git_dir_of(change)):
            return None
        name, kinds = change.path[len(folder) + 1 :], change.kinds
        if not change.after and (is_unfinished(name) or name in _UNFINISHED_NOTES):
            return "ended"
        if kinds == {"folder"}:
            plain = _PLAIN_FOLDERS.fullmatch(name) and not (change.before and change.after)
            return "inert" if plain else "other"
        role = role_of_name(name)
        if kinds == {"file", "folder"} and role in ("ref", "log") and name != "HEAD":
            # The branch `a` was replaced by `a/b`, or the reverse.
            return "ref" if role == "ref" else "inert"
        return role if kinds == {"file"} or (kinds == {"ref"} and role == "ref") else "other"

    def is_dropped(self, change: Change) -> bool:
        """Whether to drop it as housekeeping. The host keeps its objects, even after a run's `git gc`."""
        folder, role = self.git_dir_of(change), self.role(change)
        if folder in self.removed:
            return False
        is_housekeeping = role in ("object", "lfs") or (is_a("folder", change.before) and role == "inert")
        return role == "cache" or (
            is_housekeeping and not change.after and not change.path.startswith(f"{folder}/logs")
        )

    def _find_owner(self, owner: str | None, folder: str) -> str | None:
        if owner is None or folder.startswith((f"{owner}/modules/", f"{owner}/worktrees/")):
            named = owner is None and folder.endswith("/.git")
            if named or (self._exists_on_host(folder) and git.is_git_dir(folder)):
                return folder
        return owner

    def _exists_on_host(self, folder: str) -> bool:
        return is_a("file", self.host.entry(f"{folder}/HEAD"))
