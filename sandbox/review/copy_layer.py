"""The writable layer where there is no overlay: a copy of the workspace, and a listing to detect changes."""

import json
import os
import stat
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sandbox.review import overlay
from sandbox.review.baseline import Fingerprint, fingerprint
from sandbox.review.safe_fs import ABSENT, NoFollowTree
from sandbox.util.progress import FileCounter
from sandbox.util.reflink import clone


class ListingEntry(NamedTuple):
    original: Fingerprint
    copy: Fingerprint


def read_listing(file: str) -> dict[str, ListingEntry]:
    return {
        path: ListingEntry(*fingerprints)
        for path, fingerprints in json.loads(Path(file).read_bytes()).items()
    }


def make_copy(root: str, layer: str, listing_file: str, excluded: Collection[str]) -> None:
    """Copy `root` to `layer`. An `excluded` path gets only an empty mount point, never its content."""
    listing = copy_tree(root, layer, "copying the workspace for review", excluded)
    Path(listing_file).write_text(json.dumps(listing))
    # Wait for the file system's clock to tick. A write in the same tick as the copy would keep its ctime.
    listed_at = os.stat(listing_file).st_ctime_ns
    while os.stat(listing_file).st_ctime_ns == listed_at:
        time.sleep(0.001)
        os.utime(listing_file)


def copy_tree(
    root: str, target_root: str, action: str, excluded: Collection[str] = (), *, is_upper: bool = False
) -> dict[str, ListingEntry]:
    """Copy all that can be read, following no symlink. An overlay's upper folder keeps its marks of deletion."""
    os.makedirs(target_root)
    excluded, listing = set(excluded), dict[str, ListingEntry]()
    folders = [(root, os.stat(root))]
    with (
        NoFollowTree([root]) as host,
        NoFollowTree({root: target_root}) as copy,
        FileCounter(action) as progress,
    ):
        for folder, _ in folders:
            with suppress(PermissionError):
                for name in progress.counting(host.names(folder)):
                    path, source, target = f"{folder}/{name}", host.folder(folder), copy.folder(folder)
                    # What we cannot read, the run could not either.
                    with suppress(PermissionError, *ABSENT):
                        status = os.lstat(name, dir_fd=source)
                        if stat.S_ISDIR(status.st_mode):
                            os.mkdir(name, 0o700, dir_fd=target)
                            folders += [] if path in excluded else [(path, status)]
                        elif path in excluded:
                            os.close(os.open(name, os.O_CREAT | os.O_EXCL, 0o600, dir_fd=target))
                        elif is_upper and overlay.is_whiteout(status):
                            overlay.make_whiteout(target_root + path[len(root) :])
                        elif _copy_leaf(name, source, target, status):
                            listing[path] = ListingEntry(
                                fingerprint(status), fingerprint(os.lstat(name, dir_fd=target))
                            )
        for folder, status in reversed(folders):
            descriptor = copy.folder(folder)
            with suppress(PermissionError):
                if is_upper and overlay.is_opaque(host.folder(folder)):
                    overlay.make_opaque(descriptor)
            _copy_times_and_mode(descriptor, status)
            listing[folder] = ListingEntry(fingerprint(status), fingerprint(os.fstat(descriptor)))
    del listing[root]
    return listing


def _copy_leaf(name: str, source: int, target: int, status: os.stat_result) -> bool:
    if stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(name, dir_fd=source), name, dir_fd=target)
        return True
    if not stat.S_ISREG(status.st_mode):
        return False
    original = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=source)
    try:
        descriptor = clone(original, name, target)
    finally:
        os.close(original)
    try:
        _copy_times_and_mode(descriptor, status)
    finally:
        os.close(descriptor)
    return True


def _copy_times_and_mode(descriptor: int, status: os.stat_result) -> None:
    # With new mtimes, build tools would rebuild everything.
    os.utime(descriptor, ns=(status.st_atime_ns, status.st_mtime_ns))
    os.fchmod(descriptor, stat.S_IMODE(status.st_mode))
