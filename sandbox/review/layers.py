"""Reading a writable layer: which paths the run may have changed, and whether the user changed them too."""

import os
import stat
from collections import defaultdict
from collections.abc import Iterator
from typing import Protocol

from sandbox.review import overlay
from sandbox.review.baseline import BaselineReader, Fingerprint, changed_since, fingerprint
from sandbox.review.copy_layer import read_listing
from sandbox.review.safe_fs import NoFollowTree
from sandbox.review.store import Layers
from sandbox.util.pathnames import Inherited, folders_above, within

TouchedPaths = Iterator[tuple[str, os.stat_result | None]]


class WritableLayer(Protocol):
    def touched(self) -> TouchedPaths:
        """Paths with their status in the layer, or None for those that are gone."""

    def original(self, path: str) -> Fingerprint | None:
        """The real path as it was when the run began: empty if it did not exist, and None if that is unknown."""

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


def _differs(original: Fingerprint, status: os.stat_result | None) -> bool:
    if status and stat.S_ISDIR(status.st_mode):
        return original[:1] != [status.st_mode]
    return original != (fingerprint(status) if status else [])


class OverlayLayer:
    """An overlay's upper folder, where whiteouts and opaque folders stand for deletions."""

    def __init__(
        self,
        root: str,
        files: NoFollowTree,
        host: NoFollowTree,
        baseline_file: str,
        layers: Layers,
        ended: bool,
    ) -> None:
        self._root, self._files, self._host, self._ended = root, files, host, ended
        self._started, self._baseline = layers.started, BaselineReader(baseline_file)
        self._original = Inherited[Fingerprint | None](None, self._find_original)
        self._moved_in = Inherited(False, lambda above, folder: above or self._may_have_moved(folder))
        # The user's git may have packed a ref since, and the run's deletion of it still counts.
        self._copied = defaultdict[str, set[str]](set)
        for path in (*layers.originals, *folders_above(layers.originals)):
            self._copied[path.rpartition("/")[0]].add(path)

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
                    yield from self._deleted(self._below(path))
            yield from self._deleted(self._below(folder) - present.keys() if opaque else set())

    def _below(self, folder: str) -> set[str]:
        status = self._host.status(folder)
        names = self._host.names(folder) if status and stat.S_ISDIR(status.st_mode) else ()
        return {f"{folder}/{name}" for name in names} | self._copied.get(folder, set())

    def _deleted(self, tops: set[str]) -> TouchedPaths:
        pending = list(tops)
        while pending:
            yield (path := pending.pop()), None
            pending += self._below(path)

    def original(self, path: str) -> Fingerprint | None:
        return self._original(path)

    def _find_original(self, above: Fingerprint | None, path: str) -> Fingerprint | None:
        if above is not None and not (above and stat.S_ISDIR(above[0])):
            return []
        folder, _, name = path.rpartition("/")
        names = self._baseline.names(folder)
        return None if names is None else names.get(name, [])

    def is_contested(self, path: str, host_status: os.stat_result | None) -> bool:
        # The baseline may have listed a file after an edit, so the ctime comes first.
        if (
            host_status
            and not stat.S_ISDIR(host_status.st_mode)
            and changed_since(self._started, host_status)
        ):
            return True
        if (original := self.original(path)) is not None:
            return _differs(original, host_status)
        return host_status is not None and self._moved_in(path.rpartition("/")[0])

    def _may_have_moved(self, folder: str) -> bool:
        """Moving a folder changes its own ctime and its new parent's, but not that of anything in it."""
        if (
            folder == self._root
            or not within(folder, self._root)
            or not (status := self._host.status(folder))
        ):
            return False
        if (original := self.original(folder)) is not None:
            return original[1:2] != [status.st_ino]
        parent = self._host.status(folder.rpartition("/")[0])
        return all(each and changed_since(self._started, each) for each in (status, parent))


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
                if not copied or _differs(copied.copy, status):
                    yield path, status
                if stat.S_ISDIR(status.st_mode):
                    pending.append(path)
        yield from ((path, None) for path in sorted(missing))

    def original(self, path: str) -> Fingerprint:
        return copied.original if (copied := self._listing.get(path)) else []

    def is_contested(self, path: str, host_status: os.stat_result | None) -> bool:
        return _differs(self.original(path), host_status)
