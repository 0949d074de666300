"""Merging git's index, which both the run and the user change all the time.

An index that a run wrote is never copied to the host, since its cached stat data and flags can hide edits
from `git status`. Git lists its entries instead, and the difference is staged in the user's own index.
"""

import re
from collections import defaultdict
from contextlib import suppress
from functools import cache

from sandbox.review.blobs import BlobStore
from sandbox.review.entries import Change
from sandbox.review.git.files import GitFiles
from sandbox.review.git.scratch_repo import GitError, ScratchRepo
from sandbox.util.pathnames import folders_above, topmost_of

MAX_BYTES = 256 << 20
_INTENT_TO_ADD, _SKIP_WORKTREE = 1 << 29, 1 << 30
_FLAGS = re.compile(r"([^\0]+)\0(?:.*\n){4}.*flags: (\w+)\n")
IndexEntries = dict[str, list[str]]  # "mode id stage" for each path; several during a merge.


class IndexChange:
    """What one change did to an index. `updates` has the new entries of each path that differs."""

    def __init__(self, change: Change, scratch: ScratchRepo) -> None:
        self._change, self._scratch = change, scratch
        self._list = cache(self._read_entries)  # The user's index is asked for often, and seldom differs.
        self.before, after = (
            self._list(scratch.blobs.read(e, MAX_BYTES)) for e in (change.before, change.after)
        )
        paths = {*self.before, *after}
        self.updates = {
            path: after.get(path, []) for path in paths if self.before.get(path) != after.get(path)
        }

    def _read_entries(self, content: bytes) -> IndexEntries:
        staged = defaultdict(list)
        if content:
            self._scratch.put_index(self._change.path.rpartition("/")[0], content)
            for line in self._scratch.git("ls-files", "--stage", "-z").split("\0")[:-1]:
                entry, _, path = line.partition("\t")
                staged[path].append(entry)
            # `git add -N` stages no content, and copying its entry would stage an empty file.
            for path in self._with_flag(content, _INTENT_TO_ADD):
                staged.pop(path, None)
        return dict(staged)

    def _with_flag(self, content: bytes, flag: int) -> list[str]:
        """The paths that have an extended flag. Version 2 of the index has none."""
        if content[7:8] in (b"", b"\2"):
            return []
        self._scratch.put_index(self._change.path.rpartition("/")[0], content)
        entries = _FLAGS.findall(self._scratch.git("ls-files", "--debug", "-z"))
        return [path for path, flags in entries if int(flags, 16) & flag]

    def _current(self) -> bytes:
        return self._scratch.host.read(self._change.path, MAX_BYTES)

    def conflicts(self) -> list[str]:
        """The paths that the user has staged differently in the meantime."""
        current = self._list(self._current())
        differing = {
            path
            for path, new in self.updates.items()
            if current.get(path, []) not in (new, self.before.get(path, []))
        }
        # Staging a file drops whatever is staged below its name, or in place of one of its folders.
        added = [f"/{path}" for path, new in self.updates.items() if new]
        below, above = topmost_of(added), folders_above(added)
        others = current.keys() - self.updates.keys() if current != self.before else ()
        return sorted(differing | {path for path in others if below(f"/{path}") or f"/{path}" in above})

    def is_untouched(self) -> bool:
        """Whether the user's index still stages what it did before, however git has rewritten it."""
        return self._list(self._current()) == self.before

    def merged(self) -> bytes:
        """The user's current index with `updates` staged in it. No bytes means that there is no index."""
        staged = self._list(current := self._current())
        if self._change.after and all(staged.get(path, []) == new for path, new in self.updates.items()):
            return current
        folder, skipped = self._change.path.rpartition("/")[0], self._with_flag(current, _SKIP_WORKTREE)
        if skipped and self._scratch.host.status(f"{folder}/info/sparse-checkout"):
            # Without the flag, a file outside a sparse checkout would count as deleted.
            held = self._scratch.blobs.read(self._change.after, MAX_BYTES)
            skipped = [path for path in self._with_flag(held, _SKIP_WORKTREE) if self.updates.get(path)]
        else:
            skipped = []
        index = self._scratch.put_index(folder, current)
        null_id = "0" * (64 if self._scratch.hash == "sha256" else 40)
        lines = [f"0 {null_id}\t{path}\0" for path in self.updates]
        lines += [f"{entry}\t{path}\0" for path, entries in self.updates.items() for entry in entries]
        self._scratch.git("update-index", "-z", "--index-info", input_text="".join(lines))
        if skipped:
            self._scratch.git(
                "update-index", "--skip-worktree", "-z", "--stdin", input_text="\0".join(skipped) + "\0"
            )
        is_gone = not index.exists() or not (self._change.after or self._scratch.git("ls-files"))
        return b"" if is_gone else index.read_bytes()


def without_refreshes(changes: list[Change], git: GitFiles, blobs: BlobStore) -> list[Change]:
    """Drop changes to an index that stage nothing, such as the rewrite by `git status`."""

    shared = [change for change in changes if "/sharedindex." in change.path]

    def is_refresh(change: Change) -> bool:
        if (
            change.before
            and change.after
            and git.role(change) == "index"
            and (common := git.common_dir_of(change))
        ):
            with suppress(GitError), ScratchRepo(git.host, blobs, common, shared) as scratch:
                return not IndexChange(change, scratch).updates
        return False

    return [change for change in changes if not (change.path.endswith("/index") and is_refresh(change))]
