"""Comparing changes with the workspace as it is now."""

from dataclasses import dataclass

from sandbox.filesystem.mounts import ancestors
from sandbox.review.classify import Assessment
from sandbox.review.entries import Change, Entry, is_a
from sandbox.review.git import refs


@dataclass
class ConflictState:
    current: Entry | None
    done: bool = False  # The workspace has the result already.
    conflict: str = ""
    firm: bool = False  # Overwriting cannot settle the conflict.


class Comparison:
    """`changes` are those to be made together. For an undo they have been reversed."""

    def __init__(self, found: Assessment, changes: list[Change], *, undoing: bool = False) -> None:
        self._found, self._host, self._undoing = found, found.host, undoing
        self._changes = {change.path: change for change in changes}
        self._refs = refs.HostRefs(found.host)
        self._ways: dict[str, tuple[str, bool]] = {}

    def standing(self, change: Change) -> ConflictState:
        standing = self._compare(change)
        if standing.done:
            return standing
        if self._found.roles[change.path] in ("ref", "index") and self._host.status(f"{change.path}.lock"):
            return ConflictState(
                standing.current, False, "git is using it (there is a .lock file beside it)", True
            )
        if change.after:
            why, firm = self._way_to(change.path.rpartition("/")[0])
            if firm or (why and not self._found.roles[change.path]):  # Git removes its empty folders.
                return ConflictState(standing.current, False, why, firm)
        if is_a("folder", standing.current) and not is_a("folder", change.after) and not standing.firm:
            return self._emptied(change, standing)
        return standing

    def _compare(self, change: Change) -> ConflictState:
        path, role = change.path, self._found.roles[change.path]
        current = self._refs.entry(path) if change.kinds == {"ref"} else self._host.entry(path)
        if is_merged(change, self._found) and (not current or is_a("file", current)):
            staged = self._found.staging(change).conflicts() if role == "index" else []
            return ConflictState(
                current, conflict=f"{', '.join(staged[:3])} was also staged outside" if staged else ""
            )
        if current and current.kind == "file":
            current = current._replace(value=self._host.digest(path))
        fresh = change.stage in ("held", "applied")
        both_made = (
            is_a("folder", current) and is_a("folder", change.after) and not is_a("folder", change.before)
        )
        if self._same(current, change.after) or (both_made and fresh):
            return ConflictState(current, done=True)
        if role == "object" and current and change.after:
            return ConflictState(current, done=True)
        if role == "note" and self._found.is_bookkeeping(change) and change.kinds == {"file"}:
            return ConflictState(current)
        if change.contested and change.stage == "held":
            return ConflictState(current, conflict="it also changed outside while the run was going")
        half_way = not fresh and (both_made or (current is None and len(change.kinds) > 1))
        removable = change.removes_folder and is_a("folder", current)
        if self._same(current, change.before) or half_way or removable:
            return ConflictState(current)
        verb = "deleted" if not current else "changed" if change.before else "made"
        return ConflictState(
            current, conflict=f"it was {verb} outside since {'then' if self._undoing else 'the run'}"
        )

    def _same(self, current: Entry | None, other: Entry | None) -> bool:
        if not (current and other):
            return current == other
        value = (
            self._found.blobs.digest(other)
            if other.kind == "file" and current[:3] == other[:3]
            else other.value
        )
        return current[:4] == (*other[:3], value)

    def _way_to(self, folder: str) -> tuple[str, bool]:
        """What is wrong with the folders that a file is to go in, and whether that is firm."""
        if folder not in self._ways:
            self._ways[folder] = "", False
            for step in filter(self._host.has, (folder, *ancestors(folder))):
                change, entry = self._changes.get(step), self._host.entry(step)
                if change and (
                    is_a("folder", change.after) or (change.kinds == {"ref"} and not change.after)
                ):
                    continue
                if is_a("folder", entry):
                    break
                what = f"is a {'symlink' if is_a('link', entry) else 'file'} now" if entry else "is gone"
                self._ways[folder] = f"its folder {self._found.shown(step)} {what}", bool(entry)
        return self._ways[folder]

    def _emptied(self, change: Change, standing: ConflictState) -> ConflictState:
        """A folder can go only if all that is in it goes."""
        paths = [f"{change.path}/{name}" for name in self._host.names(change.path)]
        others = [path for path in paths if path not in self._changes or self._changes[path].after]
        harmless = self._undoing or self._found.roles[change.path]  # Then the folder just stays.
        if others and (
            change.after or not (harmless or all(is_a("special", self._host.entry(p)) for p in others))
        ):
            why = f"{self._found.shown(others[0])} was put in it outside"
            return ConflictState(standing.current, False, why, bool(change.after))
        return standing


def is_merged(change: Change, found: Assessment) -> bool:
    return found.roles[change.path] in ("index", "log") and found.is_bookkeeping(change)
