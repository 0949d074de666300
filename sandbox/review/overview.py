"""What `sandbox diff` shows: held changes grouped into flagged paths, commits, files and ignored folders."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from sandbox.review import hunks, patches, selection, writes
from sandbox.review.classify import ClassifiedChanges
from sandbox.review.conflicts import ConflictChecker, ConflictState
from sandbox.review.content import MAX_SHOWN_BYTES
from sandbox.review.entries import Change, Entry, is_a
from sandbox.review.git_overview import GitOverview
from sandbox.review.patches import FileDiff, PatchSide
from sandbox.util.errors import SandboxError
from sandbox.util.pathnames import folders_above, topmost_of

_MAX_PATCH_BYTES = 256 << 20
_ORDINARY_FOLDER_MODES = frozenset({0o700, 0o750, 0o755, 0o770, 0o775})
JsonObject = dict[str, Any]


class Overview:
    """The changes at or below the `named` paths, or all of them if none is named.

    Each change is listed as a file, unless it is git's data, lies in an ignored folder, or is an ordinary folder
    that other paths imply.
    """

    def __init__(self, classified: ClassifiedChanges, named: set[str], *, is_live: bool) -> None:
        self._is_live, self._hunks = is_live, hunks.HunkFinder(lambda: classified.scratch_repo(""))
        self._classified, self._named, is_named = classified, named, topmost_of(named)
        self._changes = [c for c in classified.changes.values() if not named or is_named(c.path)]
        self._left_out = [path for path in classified.left_out if not named or is_named(path)]
        parents, expanded = folders_above(c.path for c in self._changes), {*named, *folders_above(named)}
        deleted = {c.path for c in self._changes if c.removes_folder and classified.roles[c.path]}
        listed = [
            change
            for change in self._changes
            if not classified.is_shown_as_history(change)
            # In a git folder a deleted folder stands for its files. Elsewhere the files stand for their folder.
            and (change.after or os.path.dirname(change.path) not in deleted)
            and (change.path in deleted or not (change.path in parents and _is_implied(change)))
        ]
        self._deleted_folder = topmost_of(change.path for change in self._changes if change.removes_folder)
        self._ignored = defaultdict[str, list[Change]](list)
        self.files = [change for change in listed if change.path in classified.flags]
        for change in (change for change in listed if change.path not in classified.flags):
            folder = classified.ignored_folder(change)
            (self._ignored[folder] if folder and folder not in expanded else self.files).append(change)
        # Naming any of a repository's data applies all of its objects, so all of it is shown.
        repositories = {classified.git.common_dir_of(c) for c in self._changes if classified.is_git_data(c)}
        histories = [history for history in classified.histories if history.folder in repositories]
        self._git = GitOverview(classified, histories, self.files)

    def data(self) -> JsonObject:
        classified = self._classified
        flags = dict.fromkeys(classified.flags[c.path] for c in self._changes if c.path in classified.flags)
        versions = self._git.versions
        return {
            "workspace": classified.workspace,
            "live": self._is_live,
            "flagged": [
                {"path": classified.display_path(f.path), "reason": f.reason, "refused": f.refused}
                for f in flags
            ],
            "conflicts": [
                {"path": classified.display_path(change.path), "reason": reason}
                for change in self._changes
                if (reason := self._states[change.path].conflict)
            ],
            "refs": self._git.refs(),
            "staged": self._git.staged(),
            "files": [
                file | {"flag": (flag := classified.flags.get(change.path)) and flag.reason}
                for change, file in zip(self.files, self._described(self.files), strict=True)
            ],
            "only_in_git": [
                {
                    "repository": classified.display_path(version.repository),
                    "commit": version.commit,
                    "ref": version.ref,
                    **file,
                }
                for version, file in zip(versions, self._described(v.change for v in versions), strict=True)
            ],
            "ignored": [self._ignored_folder(folder, changes) for folder, changes in self._ignored.items()],
            "left_out": [classified.display_path(path) for path in self._left_out],
            "writes": self._writes(),
        }

    @cached_property
    def _states(self) -> dict[str, ConflictState]:
        return ConflictChecker(self._classified, list(self._classified.changes.values())).check_all()

    def _writes(self) -> list[JsonObject]:
        """Every path that `apply --flagged` would write, and whether a plain `apply` would hold it back."""
        classified = self._classified

        def plan(flagged: bool) -> list[Change]:
            selected, _ = selection.select(classified, self._named, flagged)
            return writes.plan(
                classified, [c for c in selected if not self._states[c.path].is_unreadable], self._states
            )

        steps = plan(flagged=True)
        plain = {step.path for step in (plan(flagged=False) if classified.flags else steps)}
        return [self._entries(step) | {"flagged": step.path not in plain} for step in steps]

    def _entries(self, change: Change) -> JsonObject:
        return {
            "path": self._classified.display_path(change.path),
            "status": _status(change),
            "old": _entry(change.before),
            "new": _entry(change.after),
        }

    def _described(self, changes: Iterable[Change]) -> Iterator[JsonObject]:
        for file, lines in self._with_hunks(changes, MAX_SHOWN_BYTES):
            counts = Counter(line[0] for line in lines) if file.is_text else None
            yield self._entries(file.change) | {
                "lines_added": None if counts is None else counts["+"],
                "lines_removed": None if counts is None else counts["-"],
            }

    def _ignored_folder(self, folder: str, changes: list[Change]) -> JsonObject:
        """Its content is not shown, but whatever of the user's it destroys is named."""
        held = self._classified.changes
        destroyed = dict.fromkeys(self._deleted_folder(c.path) or c.path for c in changes if c.before)
        return {
            "path": self._classified.display_path(folder),
            "files": len(changes),
            **Counter(map(_status, changes)),
            "replaces": [self._entries(held[path]) for path in destroyed],
        }

    def lines(self) -> Iterator[str]:
        """The unified diff, for reading. It has not been escaped."""
        git = self._classified.git
        for lines in self._diffs(
            change for change in self.files if git.git_dir_of(change) not in git.removed
        ):
            yield from lines
        yield from self._git.lines(self._diffs(version.change for version in self._git.versions))

    def _diffs(self, changes: Iterable[Change]) -> Iterator[list[str]]:
        for file, lines in self._with_hunks(changes, MAX_SHOWN_BYTES):
            name = patches.quote(file.name)
            if file.is_shown:
                notes = [f"Not shown: the old content of {name}"] if file.lacks_old else []
                yield [*notes, *patches.lines(file, lines, exact=False)]
            else:
                yield [f"Not shown: {name} is too large, or its old content is gone"]

    def patch(self) -> Iterator[str]:
        """The patch for `git apply`. Git accepts no path inside a git folder, so those are left out."""
        classified = self._classified
        changes = (
            change
            for change in self.files
            if not classified.roles[change.path]
            and ".git" not in classified.display_path(change.path).lower().split("/")
        )
        for file, lines in self._with_hunks(changes, _MAX_PATCH_BYTES):
            if file.lacks_old or not file.is_shown:
                raise SandboxError(
                    f"{file.name} is too large for a patch, or its old content is gone; name other paths"
                )
            yield from patches.lines(file, lines, exact=True)

    def _with_hunks(self, changes: Iterable[Change], max_bytes: int) -> Iterator[tuple[FileDiff, list[str]]]:
        def read(change: Change) -> FileDiff:
            sides = (
                entry and self._side(change.path, entry, max_bytes) for entry in (change.before, change.after)
            )
            return FileDiff(self._classified.display_path(change.path), change, *sides)

        return self._hunks.for_each(map(read, changes))

    def _side(self, path: str, entry: Entry, max_bytes: int) -> PatchSide | None:
        host = self._classified.host
        if entry.kind == "link":
            return PatchSide(entry, os.fsencode(entry.value))
        if entry.kind == "file" and entry.size <= max_bytes:
            with suppress(PermissionError):
                if entry.blob:
                    return PatchSide(entry, self._classified.blobs.read(entry, entry.size))
                if entry.value and is_a("file", host.entry(path)) and host.digest(path) == entry.value:
                    return PatchSide(entry, host.read(path, entry.size))
        return None


def _is_implied(change: Change) -> bool:
    """Whether it makes or deletes a folder, with nothing more to say about it."""
    is_plain = not change.after or (not change.before and change.after.mode in _ORDINARY_FOLDER_MODES)
    return change.kinds == {"folder"} and is_plain


def _status(change: Change) -> str:
    return "added" if not change.before else "changed" if change.after else "deleted"


def _entry(entry: Entry | None) -> JsonObject | None:
    if not entry:
        return None
    if entry.kind == "link":
        return {"kind": "symlink", "target": entry.value}
    return {"kind": entry.kind, "mode": f"{entry.mode:03o}"} | (
        {"size": entry.size} if entry.kind == "file" else {}
    )
