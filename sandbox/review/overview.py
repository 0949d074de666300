"""What `sandbox diff` shows: held changes grouped into flagged paths, commits, files and ignored folders."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from sandbox.review import ignored, patches
from sandbox.review.classify import ClassifiedChanges
from sandbox.review.collect import is_under_any
from sandbox.review.conflicts import ConflictChecker
from sandbox.review.entries import Change, Entry
from sandbox.review.git.scratch_repo import GitError
from sandbox.review.patches import PatchSide
from sandbox.util.errors import SandboxError
from sandbox.util.pathnames import ancestors

_MAX_DIFF_BYTES = 4 << 20
_MAX_PATCH_BYTES = 256 << 20
JsonObject = dict[str, Any]


class Overview:
    """The changes at or below the `named` paths, or all of them if none is named."""

    def __init__(self, classified: ClassifiedChanges, named: set[str]) -> None:
        self._classified, self._named = classified, named
        self._changes = [c for c in classified.changes.values() if not named or is_under_any(c.path, named)]
        parents = {os.path.dirname(change.path) for change in self._changes}
        files = [
            change
            for change in self._changes
            if not classified.is_git_data(change)
            # A new or deleted folder is implied by what is in it.
            and not (
                change.kinds == {"folder"} and change.path in parents and not (change.before and change.after)
            )
        ]
        unflagged = [change for change in files if change.path not in classified.flags]
        expanded = {path for name in named for path in (name, *ancestors(name))}
        collapsed = ignored.ignored_folders(classified, unflagged) - expanded
        self._ignored = defaultdict[str, list[Change]](list)
        self.files = [change for change in files if change.path in classified.flags]
        for change in unflagged:
            folder = next((p for p in ancestors(change.path) if p in collapsed), None) if collapsed else None
            (self._ignored[folder] if folder else self.files).append(change)

    def data(self) -> JsonObject:
        classified = self._classified
        flags = dict.fromkeys(classified.flags[c.path] for c in self._changes if c.path in classified.flags)
        histories = [
            h
            for h in classified.histories
            if any(classified.git.common_dir_of(c) == h.folder for c in self._changes)
        ]
        return {
            "workspace": classified.workspace,
            "flagged": [
                {"path": classified.display_path(f.path), "reason": f.reason, "refused": f.refused}
                for f in flags
            ],
            "conflicts": list(self._conflicts()),
            "refs": [
                {
                    "repository": classified.display_path(history.folder),
                    "name": update.name,
                    "old": update.old,
                    "new": update.new,
                    "added": update.added,
                    "dropped": update.dropped,
                    "commits": [commit._asdict() for commit in update.commits],
                }
                for history in histories
                for update in history.ref_updates
            ],
            "staged": [
                {"repository": classified.display_path(h.folder), "paths": sorted(h.staged)}
                for h in histories
                if h.staged
            ],
            "files": [self._file(change) for change in self.files],
            "ignored": [
                {
                    "path": classified.display_path(folder),
                    "files": len(changes),
                    **Counter(map(_status, changes)),
                }
                for folder, changes in self._ignored.items()
            ],
        }

    def _conflicts(self) -> Iterator[JsonObject]:
        checker = ConflictChecker(self._classified, list(self._classified.changes.values()))
        for change in self._changes:
            with suppress(GitError):  # A repository that git cannot read is reported among the flags.
                if reason := checker.check(change).conflict:
                    yield {"path": self._classified.display_path(change.path), "reason": reason}

    def _file(self, change: Change) -> JsonObject:
        sides = self._sides(change, _MAX_DIFF_BYTES)
        contents = [side.content if side else b"" for side in sides or ()]
        is_text = bool(contents) and not any(map(patches.is_binary, contents))
        line_counts = Counter(line[0] for line in patches.hunks(*contents)) if is_text else None
        flag = self._classified.flags.get(change.path)
        return {
            "path": self._classified.display_path(change.path),
            "status": _status(change),
            "old": _entry(change.before),
            "new": _entry(change.after),
            "lines_added": None if line_counts is None else line_counts["+"],
            "lines_removed": None if line_counts is None else line_counts["-"],
            "flag": flag and flag.reason,
        }

    def lines(self) -> Iterator[str]:
        """The unified diff, for reading. It has not been escaped."""
        for change in self.files:
            name = self._classified.display_path(change.path)
            if self._classified.git.git_dir_of(change) in self._classified.git.removed:
                continue
            if sides := self._sides(change, _MAX_DIFF_BYTES):
                yield from patches.lines(name, *sides, exact=False)
            else:
                yield f"Not shown: {patches.quote(name)} is too large, or its old content is gone"

    def patch(self) -> Iterator[str]:
        """The patch for `git apply`. Git accepts no path inside a git folder, so those are left out."""
        for change in self.files:
            name = self._classified.display_path(change.path)
            if not self._classified.roles[change.path] and ".git" not in name.lower().split("/"):
                if not (sides := self._sides(change, _MAX_PATCH_BYTES)):
                    raise SandboxError(
                        f"{name} is too large for a patch, or its old content is gone; name other paths"
                    )
                yield from patches.lines(name, *sides, exact=True)

    def _sides(self, change: Change, max_bytes: int) -> list[PatchSide | None] | None:
        """The old and the new content, or None if either is too large or no longer available."""
        sides: list[PatchSide | None] = []
        for entry in (change.before, change.after):
            if not entry or entry.kind not in ("file", "link"):
                sides.append(None)
            elif entry.size > max_bytes or (content := self._content(change.path, entry)) is None:
                return None
            else:
                sides.append(PatchSide(entry, content))
        return sides

    def _content(self, path: str, entry: Entry) -> bytes | None:
        host = self._classified.host
        with suppress(PermissionError):
            if entry.kind == "link":
                return os.fsencode(entry.value)
            if entry.blob:
                return self._classified.blobs.read(entry, entry.size)
            if (current := host.entry(path)) and current.kind == "file" and host.digest(path) == entry.value:
                return host.read(path, entry.size)
        return None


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
