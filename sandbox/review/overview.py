"""Held changes sorted for a reader: flagged ones, commits, files and ignored bulk."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from sandbox.filesystem.mounts import ancestors
from sandbox.review import ignored, patches
from sandbox.review.classify import Assessment
from sandbox.review.collect import is_among
from sandbox.review.conflicts import Comparison
from sandbox.review.entries import Change, Entry
from sandbox.review.git.scratch_repo import GitError
from sandbox.review.patches import Side
from sandbox.util.errors import SandboxError

LARGEST_SHOWN = 4 << 20
_LARGEST_PATCHED = 256 << 20
Data = dict[str, Any]


class Overview:
    def __init__(self, found: Assessment, named: set[str]) -> None:
        self._found, self._named = found, named
        self._changes = [c for c in found.changes.values() if not named or is_among(c.path, named)]
        parents = {os.path.dirname(change.path) for change in self._changes}
        files = [
            change
            for change in self._changes
            if not found.is_bookkeeping(change)
            # A new or deleted folder is implied by what is in it.
            and not (
                change.kinds == {"folder"} and change.path in parents and not (change.before and change.after)
            )
        ]
        plain = [change for change in files if change.path not in found.flags]
        tops = ignored.ignored_folders(found, plain) - {p for name in named for p in (name, *ancestors(name))}
        self._bulk = defaultdict[str, list[Change]](list)
        self.files = [change for change in files if change.path in found.flags]
        for change in plain:
            top = (
                next((folder for folder in ancestors(change.path) if folder in tops), None) if tops else None
            )
            (self._bulk[top] if top else self.files).append(change)

    def data(self) -> Data:
        found = self._found
        flags = dict.fromkeys(found.flags[c.path] for c in self._changes if c.path in found.flags)
        histories = [
            h for h in found.histories if any(found.git.common_of(c) == h.folder for c in self._changes)
        ]
        return {
            "workspace": found.workspace,
            "flagged": [{"path": found.shown(f.top), "reason": f.why, "refused": f.final} for f in flags],
            "conflicts": list(self._conflicts()),
            "refs": [
                {
                    "repository": found.shown(history.folder),
                    "name": move.name,
                    "old": move.old,
                    "new": move.new,
                    "added": move.added,
                    "dropped": move.dropped,
                    "commits": [commit._asdict() for commit in move.commits],
                }
                for history in histories
                for move in history.moves
            ],
            "staged": [
                {"repository": found.shown(h.folder), "paths": sorted(h.staged)}
                for h in histories
                if h.staged
            ],
            "files": [self._file(change) for change in self.files],
            "ignored": [
                {"path": found.shown(top), "files": len(changes), **Counter(map(_status, changes))}
                for top, changes in self._bulk.items()
            ],
        }

    def _conflicts(self) -> Iterator[Data]:
        comparison = Comparison(self._found, list(self._found.changes.values()))
        for change in self._changes:
            with suppress(GitError):  # Then the repository is flagged.
                if why := comparison.standing(change).conflict:
                    yield {"path": self._found.shown(change.path), "reason": why}

    def _file(self, change: Change) -> Data:
        sides = self._sides(change, LARGEST_SHOWN)
        contents = [side.content if side else b"" for side in sides or ()]
        is_text = bool(contents) and not any(map(patches.is_binary, contents))
        marks = Counter(line[0] for line in patches.hunks(*contents)) if is_text else None
        flag = self._found.flags.get(change.path)
        return {
            "path": self._found.shown(change.path),
            "status": _status(change),
            "old": _entry(change.before),
            "new": _entry(change.after),
            "lines_added": None if marks is None else marks["+"],
            "lines_removed": None if marks is None else marks["-"],
            "flag": flag and flag.why,
        }

    def lines(self) -> Iterator[str]:
        """The unified diff, for reading. It has not been escaped."""
        for change in self.files:
            name = self._found.shown(change.path)
            if self._found.git.folder_of(change) in self._found.git.removed:
                continue
            if sides := self._sides(change, LARGEST_SHOWN):
                yield from patches.lines(name, *sides, exact=False)
            else:
                yield f"Not shown: {patches.quote(name)} is too large, or its old content is gone"

    def patch(self) -> Iterator[str]:
        """What `git apply` takes, which is nothing inside a git folder."""
        for change in self.files:
            name = self._found.shown(change.path)
            if not self._found.roles[change.path] and ".git" not in name.lower().split("/"):
                if not (sides := self._sides(change, _LARGEST_PATCHED)):
                    raise SandboxError(
                        f"{name} is too large for a patch, or its old content is gone; name other paths"
                    )
                yield from patches.lines(name, *sides, exact=True)

    def _sides(self, change: Change, largest: int) -> list[Side | None] | None:
        sides: list[Side | None] = []
        for entry in (change.before, change.after):
            if not entry or entry.kind not in ("file", "link"):
                sides.append(None)
            elif entry.size > largest or (content := self._content(change.path, entry)) is None:
                return None
            else:
                sides.append(Side(entry, content))
        return sides

    def _content(self, path: str, entry: Entry) -> bytes | None:
        host = self._found.host
        with suppress(PermissionError):
            if entry.kind == "link":
                return os.fsencode(entry.value)
            if entry.blob:
                return self._found.blobs.read(entry, entry.size)
            if (now := host.entry(path)) and now.kind == "file" and host.digest(path) == entry.value:
                return host.read(path, entry.size)
        return None


def _status(change: Change) -> str:
    return "added" if not change.before else "changed" if change.after else "deleted"


def _entry(entry: Entry | None) -> Data | None:
    if not entry:
        return None
    if entry.kind == "link":
        return {"kind": "symlink", "target": entry.value}
    return {"kind": entry.kind, "mode": f"{entry.mode:03o}"} | (
        {"size": entry.size} if entry.kind == "file" else {}
    )
