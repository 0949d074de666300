"""Detecting conflicts between held changes and the workspace as it is now."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from sandbox.review.classify import ClassifiedChanges
from sandbox.review.entries import Change, Entry, is_a
from sandbox.review.git import checkouts, reflog, refs
from sandbox.review.git.scratch_repo import GitError
from sandbox.util.pathnames import Inherited, ancestors
from sandbox.util.progress import FileCounter


@dataclass
class ConflictState:
    current: Entry | None
    up_to_date: bool = False  # The workspace already has the change's result.
    conflict: str = ""
    blocks_overwrite: bool = False  # Not even --overwrite resolves the conflict.
    is_locked: bool = False
    is_checkout: bool = False  # The conflict is with what the user has checked out.
    is_unreadable: bool = False  # It is an index that git cannot read.


class ConflictChecker:
    """`changes` are those to be made together. For an undo they have been reversed."""

    def __init__(
        self, classified: ClassifiedChanges, changes: list[Change], *, undoing: bool = False
    ) -> None:
        self._classified, self._host, self._undoing = classified, classified.host, undoing
        self._changes = {change.path: change for change in changes}
        self._refs = refs.HostRefs(classified.host)
        self._effective = {change.path for change in changes if change.before != change.after}
        self._were_forced = {change.path for change in classified.manifest.conflicted}
        self._check_parents = Inherited(("", False), self._check_parent)

    def check_all(self) -> dict[str, ConflictState]:
        with FileCounter("checking for conflicts", len(self._changes)) as progress:
            states = {path: self.check(self._changes[path]) for path in progress.counting(self._changes)}
        # A reflog that has no place to go, since the user has a branch in its way, is no reason to stop.
        for path, state in states.items():
            is_log = self._classified.roles[path] == "log" and is_merged(
                self._changes[path], self._classified
            )
            if state.conflict and is_log and not reflog.is_stash(path):
                states[path] = ConflictState(state.current, up_to_date=True)
        return states

    def check(self, change: Change) -> ConflictState:
        if missing := self._missing_objects.get(change.path):
            return ConflictState(
                self._refs.entry(change.path), False, f"git no longer has the commit {missing}", True
            )
        try:
            state = self._compare(change)
        except GitError as error:
            return ConflictState(None, False, str(error), blocks_overwrite=True, is_unreadable=True)
        role = self._classified.roles[change.path]
        if state.up_to_date:
            return state
        locked = reflog.stash_ref(change.path) if reflog.is_stash(change.path) else change.path
        if role in ("ref", "index", "log") and self._host.status(f"{locked}.lock"):
            reason = "git is using it (there is a .lock file beside it)"
            return ConflictState(state.current, False, reason, blocks_overwrite=True, is_locked=True)
        if role == "ref" and (found := self._check_ref(change, state)):
            return found
        if change.after:
            reason, blocks_overwrite = self._check_parents(change.path.rpartition("/")[0])
            # In a git folder a missing parent is no conflict, since git removes its empty folders.
            if blocks_overwrite or (reason and not role):
                return ConflictState(state.current, False, reason, blocks_overwrite)
        if is_a("folder", state.current) and not is_a("folder", change.after) and not state.blocks_overwrite:
            return self._check_folder_removal(change, state)
        return state

    def _check_ref(self, change: Change, state: ConflictState) -> ConflictState | None:
        classified, folder = self._classified, change.path.removesuffix("/HEAD")
        if is_a("ref", change.after) and not state.current and (other := self._ref_in_way(change.path)):
            return ConflictState(None, False, f"{classified.display_path(other)} is in its way", True)
        if self._undoing and folder in classified.git.removed:
            own = [name for name in self._refs.values(folder) if f"{folder}/{name}" not in self._changes]
            return ConflictState(state.current, conflict=f"its repository has {own[0]} now") if own else None
        if state.conflict or (self._undoing and (folder != change.path or change.path in self._were_forced)):
            return None
        common = classified.git.common_dir_of(change) or ""
        reason = checkouts.conflict(change, common, classified.manifest.heads, self._refs, self._effective)
        return (
            ConflictState(state.current, conflict=reason, is_checkout=is_a("ref", change.after))
            if reason
            else None
        )

    @cached_property
    def _missing_objects(self) -> dict[str, str]:
        """The refs and stashes that would lead to an object which the user's `git gc` has removed, each with its id."""
        classified, wanted = self._classified, defaultdict[str, list[tuple[str, str]]](list)
        for path, change in self._changes.items():
            ids = [change.after.value] if change.after and change.after.kind == "ref" else []
            if classified.roles[path] == "log" and reflog.is_stash(path):
                ids, _ = reflog.stash_changes(change, classified.blobs)
            for each in filter(refs.ID.fullmatch, ids):
                wanted[classified.git.common_dir_of(change) or ""].append((path, each))
        missing: dict[str, str] = {}
        for repository, pairs in wanted.items():
            with suppress(GitError):
                found = classified.scratch_repo(repository).describe(each for _, each in pairs)
                missing |= {path: each for path, each in pairs if each not in found}
        return missing

    def _ref_in_way(self, path: str) -> str | None:
        """A ref above or below `path` that the user has or gets."""
        existing = self._refs.clashing(path)
        for other in (*existing, *ancestors(path)):
            change = self._changes.get(other)
            if change.after if change and change.kinds == {"ref"} else other in existing:
                return other
        return None

    def _compare(self, change: Change) -> ConflictState:
        path, role = change.path, self._classified.roles[change.path]
        current = self._refs.entry(path) if change.kinds == {"ref"} else self._host.entry(path)
        if change.kinds == {"ref"} and is_merged(change, self._classified):
            return ConflictState(current, up_to_date=True)  # The stash's ref follows its log.
        if is_merged(change, self._classified) and (not current or is_a("file", current)):
            staged = self._classified.index_change(change).conflicts() if role == "index" else []
            return ConflictState(
                current, conflict=f"{', '.join(staged)} was also staged outside" if staged else ""
            )
        if current and current.kind == "file":
            current = current._replace(value=self._host.digest(path))
        uninterrupted = change.stage in ("held", "applied")
        both_created = (
            is_a("folder", current) and is_a("folder", change.after) and not is_a("folder", change.before)
        )
        if self._same(current, change.after) or (both_created and uninterrupted):
            return ConflictState(current, up_to_date=True)
        if role in ("object", "lfs") and current and change.after:
            return ConflictState(current, up_to_date=True)
        # Where git stores an object, and which folders it has for that, changes with any `git gc`.
        is_storage = role in ("object", "lfs", "inert") and self._classified.is_git_data(change)
        if is_storage and (not current or change.kinds == {current.kind}):
            return ConflictState(current)
        if role == "index" and is_a("file", current) and self._classified.index_change(change).is_untouched():
            return ConflictState(current)  # It goes with its whole repository.
        if change.contested and change.stage == "held":
            return ConflictState(current, conflict="it also changed outside while the run was going")
        partly_replaced = not uninterrupted and (both_created or (current is None and len(change.kinds) > 1))
        removable = change.removes_folder and is_a("folder", current)
        if self._same(current, change.before) or partly_replaced or removable:
            return ConflictState(current)
        verb = "deleted" if not current else "changed" if change.before else "made"
        return ConflictState(
            current, conflict=f"it was {verb} outside since {'then' if self._undoing else 'the run'}"
        )

    def _same(self, current: Entry | None, other: Entry | None) -> bool:
        if not (current and other):
            return current == other
        value = (
            self._classified.blobs.digest(other)
            if other.kind == "file" and current[:3] == other[:3]
            else other.value
        )
        return current[:4] == (*other[:3], value)

    def _check_parent(self, above: tuple[str, bool], folder: str) -> tuple[str, bool]:
        """Why nothing can be written in `folder` (or ""), and whether that blocks --overwrite too."""
        change = self._changes.get(folder)
        if change and (is_a("folder", change.after) or (change.kinds == {"ref"} and not change.after)):
            return above
        if not self._host.contains(folder) or is_a("folder", entry := self._host.entry(folder)):
            return "", False
        if above[0]:
            return above
        what = f"is a {'symlink' if is_a('link', entry) else 'file'} now" if entry else "is gone"
        return f"its folder {self._classified.display_path(folder)} {what}", bool(entry)

    def _check_folder_removal(self, change: Change, state: ConflictState) -> ConflictState:
        """A folder may be removed only if everything in it is being removed too."""
        paths = [f"{change.path}/{name}" for name in self._host.names(change.path)]
        others = [path for path in paths if path not in self._changes or self._changes[path].after]
        # When undoing, or inside a git folder, a folder that is not empty is kept, and is no conflict.
        harmless = self._undoing or self._classified.roles[change.path]
        if others and (
            change.after or not (harmless or all(is_a("special", self._host.entry(p)) for p in others))
        ):
            reason = f"{self._classified.display_path(others[0])} was put in it outside"
            return ConflictState(state.current, False, reason, bool(change.after))
        return state


def is_merged(change: Change, classified: ClassifiedChanges) -> bool:
    """Whether the change is to an index, a reflog or the stash, which is merged instead of replaced."""
    folder, is_stash, rest = change.path.rpartition("/refs/stash")
    has_log = is_stash and not rest and classified.roles.get(f"{folder}/logs/refs/stash") == "log"
    return bool(classified.roles[change.path] in ("index", "log") or has_log) and classified.is_git_data(
        change
    )
