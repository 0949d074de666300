"""Detecting conflicts between held changes and the workspace as it is now."""

from dataclasses import dataclass

from sandbox.review.classify import ClassifiedChanges
from sandbox.review.entries import Change, Entry, is_a
from sandbox.review.git import refs
from sandbox.util.pathnames import ancestors


@dataclass
class ConflictState:
    current: Entry | None
    up_to_date: bool = False  # The workspace already has the change's result.
    conflict: str = ""
    blocks_overwrite: bool = False  # Not even --overwrite resolves the conflict.


class ConflictChecker:
    """`changes` are those to be made together. For an undo they have been reversed."""

    def __init__(
        self, classified: ClassifiedChanges, changes: list[Change], *, undoing: bool = False
    ) -> None:
        self._classified, self._host, self._undoing = classified, classified.host, undoing
        self._changes = {change.path: change for change in changes}
        self._refs = refs.HostRefs(classified.host)
        self._parent_conflicts: dict[str, tuple[str, bool]] = {}

    def check(self, change: Change) -> ConflictState:
        state = self._compare(change)
        if state.up_to_date:
            return state
        role = self._classified.roles[change.path]
        if role in ("ref", "index") and self._host.status(f"{change.path}.lock"):
            return ConflictState(
                state.current, False, "git is using it (there is a .lock file beside it)", True
            )
        if change.after:
            reason, blocks_overwrite = self._check_parents(change.path.rpartition("/")[0])
            # In a git folder a missing parent is no conflict, since git removes its empty folders.
            if blocks_overwrite or (reason and not role):
                return ConflictState(state.current, False, reason, blocks_overwrite)
        if is_a("folder", state.current) and not is_a("folder", change.after) and not state.blocks_overwrite:
            return self._check_folder_removal(change, state)
        return state

    def _compare(self, change: Change) -> ConflictState:
        path, role = change.path, self._classified.roles[change.path]
        current = self._refs.entry(path) if change.kinds == {"ref"} else self._host.entry(path)
        if is_merged(change, self._classified) and (not current or is_a("file", current)):
            staged = self._classified.index_change(change).conflicts() if role == "index" else []
            return ConflictState(
                current, conflict=f"{', '.join(staged[:3])} was also staged outside" if staged else ""
            )
        if current and current.kind == "file":
            current = current._replace(value=self._host.digest(path))
        uninterrupted = change.stage in ("held", "applied")
        both_created = (
            is_a("folder", current) and is_a("folder", change.after) and not is_a("folder", change.before)
        )
        if self._same(current, change.after) or (both_created and uninterrupted):
            return ConflictState(current, up_to_date=True)
        if role == "object" and current and change.after:
            return ConflictState(current, up_to_date=True)
        if role == "inert" and self._classified.is_git_data(change) and change.kinds == {"file"}:
            return ConflictState(current)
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

    def _check_parents(self, folder: str) -> tuple[str, bool]:
        """Why nothing can be written in `folder` (or ""), and whether that blocks --overwrite too."""
        if folder not in self._parent_conflicts:
            self._parent_conflicts[folder] = "", False
            for parent in filter(self._host.contains, (folder, *ancestors(folder))):
                change, entry = self._changes.get(parent), self._host.entry(parent)
                if change and (
                    is_a("folder", change.after) or (change.kinds == {"ref"} and not change.after)
                ):
                    continue
                if is_a("folder", entry):
                    break
                what = f"is a {'symlink' if is_a('link', entry) else 'file'} now" if entry else "is gone"
                self._parent_conflicts[folder] = (
                    f"its folder {self._classified.display_path(parent)} {what}",
                    bool(entry),
                )
        return self._parent_conflicts[folder]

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
    """Whether the change is to an index or a reflog, which is merged instead of replaced."""
    return classified.roles[change.path] in ("index", "log") and classified.is_git_data(change)
