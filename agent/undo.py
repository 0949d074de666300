"""The chat's /undo: takes back what a turn did to the workspace's files, and nothing that anyone else did."""

import os
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from sandbox.review.safe_fs import NoFollowTree
from sandbox.util.errors import SandboxError
from sandbox.util.text import listing, printable

from .core.activity import Activity
from .environment import SandboxEnvironment
from .snapshots import MAX_FILE_BYTES, FileState, Listing, Snapshots, TooLarge

# Why a path is left as it is.
_SINCE = "changed since the turn"
_OTHERS = "changed during the turn, but not only by its tools"
_NO_COPY = (
    f"no copy was kept (over {MAX_FILE_BYTES >> 20} MiB or the total limit, hard-linked, or no readable file)"
)
_ONLY_COPY = "may be all that is left of something that is not restored"
_NO_FOLDER = "its folder is gone"
_GIT = "git's own data"
_IGNORED = "an ignored folder"
_FAILED = "not empty, or not writable"


@dataclass
class _Start:
    """The workspace when a turn began."""

    time: float
    heads: dict[str, str]
    ignored: list[str]
    files: Listing
    on_host: set[str]  # If changes are held, the paths that the real workspace had.
    overwritten: set[str] = field(default_factory=set)  # Another's edits, which a file tool then wrote over.


@dataclass
class _Turn:
    """The paths that a turn changed. One that is missing from `before` or `after` did not exist then."""

    number: int
    started: float
    ignored: list[str]
    before: Listing
    after: Listing
    archives: dict[str, int]
    left: dict[str, str]  # The paths that cannot be restored, with the reason.
    commits: list[str]


class Checkpoints:
    """Call `mark` before each turn and `finish` after it. No two calls may overlap. All but `forget` may raise
    SandboxError.
    """

    def __init__(self, env: SandboxEnvironment) -> None:
        self._env, self._turns, self._count = env, list[_Turn](), 0
        self._snapshots: Snapshots | None = None
        self._start: _Start | None = None
        self._too_large: TooLarge | None = None
        env.before_close.append(self.forget)

    def mark(self) -> None:
        self._start, self._count = None, self._count + 1
        if self._too_large or self._env.policy.filesystem.read_only:
            return
        snapshots = self._snapshots = self._snapshots or Snapshots(self._env)
        started, (heads, ignored) = time.time(), snapshots.ask_git()
        try:
            snapshots.save(files := snapshots.scan(ignored))
        except TooLarge as error:
            self._too_large = error  # Or every turn would wait for the same failure.
            raise
        self._start = _Start(started, heads, ignored, files, self._on_host(files) if self._is_held else set())
        self._env.activity = Activity(self._before_write)

    def finish(self) -> None:
        start, snapshots, activity = self._start, self._snapshots, self._env.activity
        self._start = self._env.activity = None
        if not (start and snapshots and activity and activity.precedes(time.time())):
            return
        # The ignored folders are those of the start. One that is no longer ignored would look like new files.
        before, after = start.files, snapshots.scan(start.ignored)
        paths = [p for p in before.keys() | after.keys() if not _same(before.get(p), after.get(p))]
        archives = {
            p: n for p in paths if p in before and (n := snapshots.archive_of(p, before[p])) is not None
        }
        left = {p: _NO_COPY for p in paths if p in before and p not in archives and not before[p].is_folder}
        left |= dict.fromkeys({*paths} & {*start.ignored}, _IGNORED)
        left |= {path: _GIT for path in paths if path.endswith("/.git")}
        if left.keys() - after.keys():  # Something with no copy is gone, as after `gzip BIG`.
            left |= {path: _ONLY_COPY for path in paths if path not in before and path not in left}
        left |= dict.fromkeys(
            (*self._changed_by_others(paths, start, after, activity), *start.overwritten), _OTHERS
        )
        commits = [
            f"HEAD{f' in {top[2:]}' * (top != '.')} moved from {old or 'no commit'} to {head or 'no commit'}"
            for top, head in snapshots.ask_git()[0].items()
            if (old := start.heads.get(top, head)) != head
        ]
        before, after = ({p: side[p] for p in paths if p in side} for side in (before, after))
        # A turn that ran anything may have done what no listing shows, so /undo must not skip it.
        self._turns.append(
            _Turn(self._count, start.time, start.ignored, before, after, archives, left, commits)
        )

    def undo(self) -> str:
        """Take back the latest turn that is left. Returns what to tell the user and the model."""
        if self._too_large:
            raise SandboxError(f"/undo is off: {self._too_large}")
        if not (self._turns and (snapshots := self._snapshots)):
            raise SandboxError("there is nothing to undo: no turn since the sandbox started is left")
        turn = self._turns[-1]
        now = snapshots.scan(turn.ignored)
        wanted, left = _plan(turn, now)
        replaced = {path: now[path] for path in wanted if path in now and not now[path].is_folder}
        archive = snapshots.rescue(replaced) if replaced else None
        if archive and not _versions(replaced) <= _versions(snapshots.scan(turn.ignored)):
            os.unlink(archive)
            raise SandboxError("nothing was undone: a file changed while it was being copied; try again")
        snapshots.restore(now, wanted, turn.archives)
        self._turns.pop()
        now = snapshots.scan(turn.ignored)
        done = {
            path: entry
            for path, entry in wanted.items()
            if _is_restored(entry, now.get(path), turn.after.get(path))
        }
        # A restored file has new times, by which an earlier turn must not take it for changed since.
        for earlier in self._turns:
            earlier.after |= {
                p: now[p] for p, entry in done.items() if entry and earlier.after.get(p) == entry
            }
        lines = _report(
            turn, self._count - turn.number, done, left | dict.fromkeys(wanted.keys() - done, _FAILED)
        )
        if archive:
            lines.append(f"What was removed or overwritten is kept in {printable(archive)}")
        if self._turns and not done:
            lines.append("Another /undo takes back the turn before it.")
        return "\n".join(lines)

    def forget(self) -> None:
        if self._snapshots:
            self._snapshots.remove()
        self._snapshots = self._start = self._env.activity = None
        self._turns.clear()

    @property
    def _is_held(self) -> bool:
        return bool(self._env.policy.filesystem.review)

    def _changed_by_others(
        self, paths: Iterable[str], start: _Start, after: Listing, activity: Activity
    ) -> Iterator[str]:
        for path in paths:
            entry = after.get(path)
            if self._is_held and self._changed_on_host(path, start):
                yield path
            if self._is_held and not self._env.name:
                continue
            # A folder's ctime is only that of the last change in it, so it proves less than a file's.
            could_be_ours = activity.covers if entry and not entry.is_folder else activity.precedes
            ctime = next(after[each] for each in (path, *_parents(path)) if each in after).ctime
            if ctime >= start.time and not could_be_ours(ctime):  # An older one has moved with its folder.
                yield path

    def _changed_on_host(self, path: str, start: _Start) -> bool:
        """With held changes, the turn cannot have written the real workspace, but may see it through an overlay."""
        if not (status := self._host_status(path)):
            return path in start.on_host
        return status.st_ctime >= start.time and not (stat.S_ISDIR(status.st_mode) and path in start.on_host)

    def _before_write(self, path: str) -> None:
        """The write will hide that someone else has changed the file since the turn began."""
        start, activity, env = self._start, self._env.activity, self._env
        if start and activity and not self._is_held and path.startswith(f"{env.workspace}/"):
            status = self._host_status(name := "." + path.removeprefix(env.workspace))
            if status and status.st_ctime >= start.time and not activity.covers(status.st_ctime):
                start.overwritten.add(name)

    def _host_status(self, path: str) -> os.stat_result | None:
        with suppress(OSError), NoFollowTree([self._env.workspace]) as tree:
            return tree.status(self._env.workspace + path[1:])
        return None

    def _on_host(self, files: Listing) -> set[str]:
        found, workspace = set[str](), self._env.workspace
        with NoFollowTree([workspace]) as tree:
            for folder in (path for path, entry in files.items() if entry.is_folder):
                with suppress(OSError):
                    found.update(f"{folder}/{name}" for name in tree.names(workspace + folder[1:]))
        return found


def _same(first: FileState | None, second: FileState | None) -> bool:
    if first and second and first.is_folder:
        return first.mode == second.mode
    return first == second


def _versions(files: Listing) -> set[tuple[str, int, int, float]]:
    """What changes with a file's content, but not with its mode."""
    return {(path, entry.inode, entry.size, entry.mtime) for path, entry in files.items()}


def _parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def _plan(turn: _Turn, now: Listing) -> tuple[dict[str, FileState | None], dict[str, str]]:
    """What each path is to become, with None for a removal, and the reason for each that is left."""
    left = dict(turn.left)
    while True:
        wanted: dict[str, FileState | None] = {}
        for path in sorted((turn.before.keys() | turn.after.keys()) - left.keys()):  # A folder comes first.
            before, parent = turn.before.get(path), next(_parents(path), ".")
            folder = wanted.get(parent, now.get(parent))
            if _same(before, now.get(path)):
                continue
            if not _same(turn.after.get(path), now.get(path)):
                left[path] = _SINCE
            elif before and not (folder and folder.is_folder):  # tar would follow a symlink in its place.
                left[path] = _NO_FOLDER
            else:
                wanted[path] = before
        # A file that is older than the turn was moved. Unless it is restored at its source, this is its only copy.
        restored = {(entry.inode, entry.birth) for entry in wanted.values() if entry}
        only_copies = [
            path
            for path in wanted
            if (entry := now.get(path))
            and not entry.is_folder
            and entry.birth < turn.started
            and (entry.inode, entry.birth) not in restored
        ]
        if not only_copies:
            return wanted, left
        left |= dict.fromkeys(only_copies, _ONLY_COPY)


def _is_restored(wanted: FileState | None, found: FileState | None, left_by_turn: FileState | None) -> bool:
    if not (wanted and found):
        return wanted == found
    return wanted.mode == found.mode and (
        wanted.is_folder or (wanted.size == found.size and found != left_by_turn)
    )


def _report(turn: _Turn, age: int, done: dict[str, FileState | None], left: dict[str, str]) -> list[str]:
    def names(paths: Iterable[str]) -> str:
        return printable(listing(sorted(paths), ".").encode(errors="replace").decode())

    which = f"an earlier turn ({age + 1} turns back)" if age else "the last turn"
    lines = [
        f"Took back the changes of {which}{', in part' * bool(left)}."
        if done
        else f"No file of {which} was restored."
    ]
    for label, exists in (("Restored", True), ("Removed", False)):
        if paths := [path for path, entry in done.items() if bool(entry) == exists]:
            lines.append(f"{label}: {names(paths)}")
    for reason in sorted(set(left.values())):
        lines.append(f"Not restored, {reason}: {names(path for path in left if left[path] == reason)}")
    lines += [f"Commits, branches and the index are not restored: {printable(each)}" for each in turn.commits]
    if turn.ignored:
        lines.append(f"Any changes in ignored folders remain: {names(turn.ignored)}")
    return lines
