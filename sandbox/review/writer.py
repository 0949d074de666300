"""Making changes to the real files. Each step is atomic and can be repeated, and none follows a symlink."""

import errno
import os
import stat
from contextlib import suppress

from sandbox.filesystem.mounts import ancestors
from sandbox.review.blobs import Blobs, is_many
from sandbox.review.entries import Change, Entry, is_a
from sandbox.review.reflink import clone
from sandbox.review.safe_fs import ABSENT, NoFollowTree


class Writer:
    """A step's `before` is what was at its path a moment ago."""

    def __init__(self, host: NoFollowTree, blobs: Blobs, run: str) -> None:
        self._host, self._blobs = host, blobs
        self._draft = f".sandbox-{run}.draft"
        self._modes: dict[str, int] = {}  # To give to folders at the end, as they may be read-only.
        self._entered: set[str] = set()
        self._flush_each = True

    def write(self, first: list[Change], steps: list[Change], last: list[Change]) -> None:
        self._flush_each = not is_many(len(steps))
        try:
            for group in (first, steps, last):
                self._write_group(group)
        finally:
            for folder in sorted(self._entered | self._modes.keys(), reverse=True):
                with suppress(*ABSENT):
                    descriptor = self._host.folder(folder)
                    if folder in self._modes:
                        os.fchmod(descriptor, self._modes[folder])
                    if self._flush_each:
                        os.fsync(descriptor)
        if not self._flush_each:
            os.sync()

    def _write_group(self, steps: list[Change]) -> None:
        steps = sorted(steps, key=lambda step: step.path)
        for step in reversed(steps):
            if step.before and (not step.after or is_a("folder", step.before) != is_a("folder", step.after)):
                self._remove(step)
        for step in steps:
            if step.after and step.after.kind == "folder":
                self._enter(step.path)
                self._modes[step.path] = step.after.mode
        # Files get the present time, in the order in which the run wrote them, for the sake of `make`.
        for step in sorted(steps, key=lambda step: step.after.written if step.after else 0):
            if step.after and step.after.kind != "folder":
                self._put(step, step.after)

    def _enter(self, folder: str) -> int:
        if folder not in self._entered:
            missing = [
                p for p in (folder, *ancestors(folder)) if self._host.has(p) and not self._host.status(p)
            ]
            for path in reversed(missing):
                os.mkdir(os.path.basename(path), dir_fd=self._enter(os.path.dirname(path)))
            descriptor = self._host.folder(folder)
            mode = stat.S_IMODE(os.fstat(descriptor).st_mode)
            if mode & 0o700 != 0o700:
                os.fchmod(descriptor, mode | 0o700)
                self._modes.setdefault(folder, mode)
            with suppress(FileNotFoundError):  # An earlier try may have been cut short.
                os.unlink(self._draft, dir_fd=descriptor)
            self._entered.add(folder)
        return self._host.folder(folder)

    def _remove(self, step: Change) -> None:
        folder, name = os.path.split(step.path)
        if not is_a("folder", step.before):
            self._check_unchanged(step)
            os.unlink(name, dir_fd=self._enter(folder))
            return
        self._enter(step.path)
        try:
            os.rmdir(name, dir_fd=self._enter(folder))
        except OSError as error:
            if error.errno != errno.ENOTEMPTY or step.after:
                raise
        else:
            self._entered.discard(step.path)
            self._modes.pop(step.path, None)

    def _put(self, step: Change, entry: Entry) -> None:
        folder, name = os.path.split(step.path)
        descriptor = self._enter(folder)
        try:
            if entry.kind == "link":
                os.symlink(entry.value, self._draft, dir_fd=descriptor)
            elif entry.kind == "file":
                self._draft_file(entry, descriptor, self._host.status(step.path))
            else:
                return
            self._check_unchanged(step)
            os.rename(self._draft, name, src_dir_fd=descriptor, dst_dir_fd=descriptor)
        except BaseException as error:
            with suppress(OSError):
                os.unlink(self._draft, dir_fd=descriptor)
            if isinstance(error, OSError):
                error.filename = step.path
            raise

    def _draft_file(self, entry: Entry, folder: int, replaced: os.stat_result | None) -> None:
        if not os.access(blob := self._blobs.path(entry), os.R_OK):
            os.chmod(blob, 0o600)
        with self._blobs.open(entry) as content:
            file = clone(content.fileno(), self._draft, folder)
        try:
            if replaced:
                with suppress(PermissionError):
                    os.fchown(file, replaced.st_uid, replaced.st_gid)
            os.fchmod(file, entry.mode)
            os.utime(file)
            if self._flush_each:
                os.fsync(file)
        finally:
            os.close(file)

    def _check_unchanged(self, step: Change) -> None:
        now, before = self._host.entry(step.path), step.before
        if now and not (before and now[:3] == before[:3] and now.written == before.written):
            raise OSError(errno.EBUSY, "it changed just now", step.path)
