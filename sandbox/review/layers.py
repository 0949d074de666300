"""Reading a writable layer: which paths the run may have changed, and whether the user changed them too."""

import os
import stat
import time
from collections.abc import Iterator
from typing import Protocol

from sandbox.review import overlay
from sandbox.review.baseline import BaselineReader
from sandbox.review.copy_layer import fingerprint, read_listing
from sandbox.review.safe_fs import NoFollowTree

TouchedPaths = Iterator[tuple[str, os.stat_result | None]]


class WritableLayer(Protocol):
    def touched(self) -> TouchedPaths:
        """Paths with their status in the layer, or None for those that are gone."""

    def is_contested(self, path: str, host_status: os.stat_result | None) -> bool:
        """Whether the real path, whose status is now `host_status`, changed after the run began."""


def _children(files: NoFollowTree, folder: str, ended: bool) -> Iterator[tuple[str, os.stat_result]]:
    for name in files.names(folder):
        if status := files.status(path := f"{folder}/{name}"):
            needed = 0o500 if stat.S_ISDIR(status.st_mode) else 0o400 if stat.S_ISREG(status.st_mode) else 0
            # The run may have made it unreadable even to its owner.
            if ended and status.st_mode & needed != needed:
                os.chmod(name, stat.S_IMODE(status.st_mode) | needed, dir_fd=files.folder(folder))
            yield path, status


class OverlayLayer:
    """An overlay's upper folder, where whiteouts and opaque folders stand for deletions."""

    def __init__(
        self,
        root: str,
        files: NoFollowTree,
        host: NoFollowTree,
        baseline_file: str,
        started: int,
        ended: bool,
    ) -> None:
        self._root, self._files, self._host, self._started, self._ended = root, files, host, started, ended
        self._baseline = BaselineReader(baseline_file)

    def touched(self) -> TouchedPaths:
        pending = [(self._root, False)]
        while pending:
            folder, opaque = pending.pop()
            present = dict(_children(self._files, folder, self._ended))
            opaque = opaque or (
                bool(self._files.status(folder)) and overlay.is_opaque(self._files.folder(folder))
            )
            for path, status in present.items():
                yield path, None if overlay.is_whiteout(status) else status
                if stat.S_ISDIR(status.st_mode):
                    pending.append((path, opaque))
                else:
                    yield from self._deleted_below(path)
            for name in self._host.names(folder) if opaque else ():
                if (path := f"{folder}/{name}") not in present:
                    yield path, None
                    yield from self._deleted_below(path)

    def _deleted_below(self, top: str) -> TouchedPaths:
        pending = [top]
        while pending:
            folder = pending.pop()
            if (status := self._host.status(folder)) and stat.S_ISDIR(status.st_mode):
                paths = [f"{folder}/{name}" for name in self._host.names(folder)]
                yield from ((path, None) for path in paths)
                pending += paths

    def is_contested(self, path: str, host_status: os.stat_result | None) -> bool:
        folder, _, name = path.rpartition("/")
        names = self._baseline.names(folder)
        if host_status is None:
            return names is not None and name in names
        # A folder's times change with its entries, and those are checked separately.
        if stat.S_ISDIR(host_status.st_mode):
            return False
        if self._started <= host_status.st_ctime_ns <= time.time_ns():
            return True
        if names is None or names.get(name) == host_status.st_ino:
            return False
        # On some file systems readdir and stat give different inodes. The baseline came from readdir.
        with os.scandir(self._host.folder(folder)) as scan:
            return names.get(name) != next((entry.inode() for entry in scan if entry.name == name), None)


class CopyLayer:
    """A copy of the workspace, compared with the listing that `make_copy` wrote."""

    def __init__(self, root: str, files: NoFollowTree, listing_file: str, ended: bool) -> None:
        self._root, self._files, self._ended = root, files, ended
        self._listing = read_listing(listing_file)

    def touched(self) -> TouchedPaths:
        missing, pending = dict(self._listing), [self._root]
        while pending:
            for path, status in _children(self._files, pending.pop(), self._ended):
                copied = missing.pop(path, None)
                if not copied or copied.copy != fingerprint(status):
                    yield path, status
                if stat.S_ISDIR(status.st_mode):
                    pending.append(path)
        yield from ((path, None) for path in missing)

    def is_contested(self, path: str, host_status: os.stat_result | None) -> bool:
        copied = self._listing.get(path)
        return (copied and copied.original) != (host_status and fingerprint(host_status))
