"""Git's index and reflogs, which both sides touch all the time and which are therefore merged.

An index that a run wrote can lie about the files, so it is never carried over. Git lists what is staged in
it, and the difference is staged in the user's own index.
"""

from collections import defaultdict
from contextlib import suppress

from sandbox.review.blobs import Blobs
from sandbox.review.entries import Change, Entry
from sandbox.review.git.files import GitFiles
from sandbox.review.git.scratch_repo import GitError, ScratchRepo

LARGEST = 256 << 20
Staged = dict[str, list[str]]  # For each path, "mode id stage", several times during a merge.


class Staging:
    """What one change did to an index."""

    def __init__(self, change: Change, bench: ScratchRepo) -> None:
        self._change, self._bench = change, bench
        self._before, after = (
            self._list(bench.blobs.read(e, LARGEST)) for e in (change.before, change.after)
        )
        paths = {*self._before, *after}
        self.wanted = {
            path: after.get(path, []) for path in paths if self._before.get(path) != after.get(path)
        }

    def _list(self, content: bytes) -> Staged:
        staged = defaultdict(list)
        if content:
            self._bench.put_index(self._change.path.rpartition("/")[0], content)
            for line in self._bench.git("ls-files", "--stage", "-z").split("\0")[:-1]:
                about, _, path = line.partition("\t")
                staged[path].append(about)
        return dict(staged)

    def _current(self) -> bytes:
        return self._bench.host.read(self._change.path, LARGEST)

    def conflicts(self) -> list[str]:
        now = self._list(self._current())
        return sorted(
            path
            for path, new in self.wanted.items()
            if now.get(path, []) not in (new, self._before.get(path, []))
        )

    def merged(self) -> bytes:
        index = self._bench.put_index(self._change.path.rpartition("/")[0], self._current())
        nothing = "0" * (64 if self._bench.hash == "sha256" else 40)
        lines = [f"0 {nothing}\t{path}\0" for path in self.wanted]
        lines += [f"{about}\t{path}\0" for path, entries in self.wanted.items() for about in entries]
        self._bench.git("update-index", "-z", "--index-info", given="".join(lines))
        is_gone = not index.exists() or not (self._change.after or self._bench.git("ls-files"))
        return b"" if is_gone else index.read_bytes()


def without_refreshes(changes: list[Change], git: GitFiles, blobs: Blobs) -> list[Change]:
    """`git status` rewrites the index without staging anything, and that is no change."""

    def is_refresh(change: Change) -> bool:
        if (
            change.before
            and change.after
            and git.role(change) == "index"
            and (common := git.common_of(change))
        ):
            with suppress(GitError), ScratchRepo(git.host, blobs, common, changes) as bench:
                return not Staging(change, bench).wanted
        return False

    return [change for change in changes if not (change.path.endswith("/index") and is_refresh(change))]


def merged_log(change: Change, current: bytes, blobs: Blobs) -> bytes:
    before, after = (blobs.read(entry, LARGEST).splitlines(True) for entry in (change.before, change.after))
    dropped, present = set(before) - set(after), {*before, *current.splitlines(True)}
    kept = [line for line in current.splitlines(True) if line not in dropped]
    return b"".join(kept + [line for line in after if line not in present])


def as_file(change: Change, current: Entry | None, content: bytes, blobs: Blobs) -> Change:
    mode = current.mode if current else 0o644
    return Change(change.path, current, blobs.add(content, mode) if content else None)
