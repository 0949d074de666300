"""Writing changes to the real workspace. Each step is atomic and repeatable, and follows no symlink."""

import errno
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain

from sandbox.review.blobs import BlobStore, needs_full_sync
from sandbox.review.entries import Change, Entry, is_a
from sandbox.review.safe_fs import ABSENT, NoFollowTree
from sandbox.util.progress import FileCounter
from sandbox.util.reflink import clone

_DRAFT = ".sandbox-{}.draft"


def remove_drafts(host: NoFollowTree, run: str, paths: Iterable[str]) -> None:
    """Remove the temporary file that a killed apply may have left beside any of `paths`."""
    for folder in sorted({os.path.dirname(path) for path in paths}):
        with suppress(*ABSENT):
            os.unlink(_DRAFT.format(run), dir_fd=host.folder(folder))


class WorkspaceWriter:
    """A step is a `Change` whose `before` is what the conflict check has just found at its path."""

    def __init__(self, host: NoFollowTree, blobs: BlobStore, run: str, progress: FileCounter) -> None:
        self._host, self._blobs, self._counting = host, blobs, progress.counting
        self._temp_name = _DRAFT.format(run)
        self._modes: dict[str, int] = {}  # Folders get their modes last, as those may be read-only.
        self._opened: set[str] = set()
        self._fsync_each = True

    def write(self, first: list[Change], steps: list[Change], last: list[Change]) -> None:
        self._fsync_each = not needs_full_sync(len(steps))
        try:
            for group in (first, steps, last):
                self._write_group(group)
        finally:
            for folder in sorted(self._opened | self._modes.keys(), reverse=True):
                with suppress(*ABSENT):
                    descriptor = self._host.folder(folder)
                    if folder in self._modes:
                        os.fchmod(descriptor, self._modes[folder])
                    if self._fsync_each:
                        os.fsync(descriptor)
        if not self._fsync_each:
            os.sync()

    def _write_group(self, steps: list[Change]) -> None:
        steps = sorted(steps, key=lambda step: step.path)
        removed = [step for step in reversed(steps) if not step.after]
        replaced = [
            s for s in steps if s.before and s.after and is_a("folder", s.before) != is_a("folder", s.after)
        ]
        for step in chain(self._counting(removed), replaced):
            self._remove(step)
        for step in self._counting(step for step in steps if is_a("folder", step.after)):
            self._make_folder(step)
        # Files get the current time as their mtime, in the order in which the run wrote them, for `make`.
        files = [(step, step.after) for step in steps if step.after and step.after.kind != "folder"]
        for step, entry in self._counting(sorted(files, key=lambda pair: pair[1].written)):
            self._put(step, entry)

    def _make_folder(self, step: Change) -> None:
        assert step.after
        if not self._host.status(step.path):
            folder, name = os.path.split(step.path)
            os.mkdir(name, dir_fd=self._open_writable(folder))
        self._open_writable(step.path)
        self._modes[step.path] = step.after.mode

    def _open_writable(self, folder: str) -> int:
        """A descriptor for `folder`, which is made writable for now."""
        if folder not in self._opened:
            descriptor = self._host.folder(folder)
            mode = stat.S_IMODE(os.fstat(descriptor).st_mode)
            if mode & 0o700 != 0o700:
                os.fchmod(descriptor, mode | 0o700)
                self._modes.setdefault(folder, mode)
            with suppress(FileNotFoundError):  # An interrupted apply may have left it.
                os.unlink(self._temp_name, dir_fd=descriptor)
            self._opened.add(folder)
        return self._host.folder(folder)

    def _remove(self, step: Change) -> None:
        folder, name = os.path.split(step.path)
        if not is_a("folder", step.before):
            self._check_unchanged(step)
            os.unlink(name, dir_fd=self._open_writable(folder))
            return
        self._open_writable(step.path)
        try:
            os.rmdir(name, dir_fd=self._open_writable(folder))
        except OSError as error:
            if error.errno != errno.ENOTEMPTY or step.after:
                raise
        else:
            self._opened.discard(step.path)
            self._modes.pop(step.path, None)

    def _put(self, step: Change, entry: Entry) -> None:
        folder, name = os.path.split(step.path)
        descriptor = self._open_writable(folder)
        try:
            if entry.kind == "link":
                os.symlink(entry.value, self._temp_name, dir_fd=descriptor)
            elif entry.kind == "file":
                self._write_temp_file(entry, descriptor, self._host.status(step.path))
            else:
                return
            self._check_unchanged(step)
            os.rename(self._temp_name, name, src_dir_fd=descriptor, dst_dir_fd=descriptor)
        except BaseException as error:
            with suppress(OSError):
                os.unlink(self._temp_name, dir_fd=descriptor)
            if isinstance(error, OSError):
                error.filename = step.path
            raise

    def _write_temp_file(self, entry: Entry, folder: int, replaced: os.stat_result | None) -> None:
        if not os.access(blob := self._blobs.path(entry), os.R_OK):
            os.chmod(blob, 0o600)
        with self._blobs.open(entry) as content:
            file = clone(content.fileno(), self._temp_name, folder)
        try:
            if replaced:
                with suppress(PermissionError):
                    os.fchown(file, replaced.st_uid, replaced.st_gid)
            os.fchmod(file, entry.mode)
            os.utime(file)
            if self._fsync_each:
                os.fsync(file)
        finally:
            os.close(file)

    def _check_unchanged(self, step: Change) -> None:
        """Narrow the TOCTOU window: an edit since the conflict check has no backup, so stop here."""
        current, before = self._host.entry(step.path), step.before
        if current and not (before and current[:3] == before[:3] and current.written == before.written):
            raise OSError(errno.EBUSY, "it changed just now", step.path)
