"""The layer where there is no overlay: a copy of the workspace, with a listing to tell what changes."""

import json
import os
import stat
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sandbox.review.reflink import clone
from sandbox.review.safe_fs import ABSENT, NoFollowTree

Stamp = list[int]


class Copied(NamedTuple):
    original: Stamp
    copy: Stamp


def stamp(status: os.stat_result) -> Stamp:
    """What differs after any change. No unprivileged process can set a change time."""
    if stat.S_ISDIR(status.st_mode):
        return [status.st_mode]
    return [status.st_mode, status.st_ino, status.st_ctime_ns, status.st_size]


def read_listing(file: str) -> dict[str, Copied]:
    return {path: Copied(*stamps) for path, stamps in json.loads(Path(file).read_bytes()).items()}


def make_copy(root: str, layer: str, listing_file: str, spared: Collection[str]) -> None:
    os.makedirs(layer)
    spared, listing = set(spared), dict[str, Copied]()
    folders = [(root, os.stat(root))]
    with NoFollowTree([root]) as host, NoFollowTree({root: layer}) as copy:
        for folder, _ in folders:
            with suppress(PermissionError):
                for name in host.names(folder):
                    path, source, target = f"{folder}/{name}", host.folder(folder), copy.folder(folder)
                    with suppress(PermissionError, *ABSENT):  # What we cannot read, the run could not either.
                        status = os.lstat(name, dir_fd=source)
                        if stat.S_ISDIR(status.st_mode):
                            os.mkdir(name, 0o700, dir_fd=target)
                            folders += [] if path in spared else [(path, status)]
                        elif path in spared:  # Only something to mount on.
                            os.close(os.open(name, os.O_CREAT | os.O_EXCL, 0o600, dir_fd=target))
                        elif _copy_leaf(name, source, target, status):
                            listing[path] = Copied(stamp(status), stamp(os.lstat(name, dir_fd=target)))
        for folder, status in reversed(folders):
            descriptor = copy.folder(folder)
            _match(descriptor, status)
            listing[folder] = Copied(stamp(status), stamp(os.fstat(descriptor)))
    del listing[root]
    Path(listing_file).write_text(json.dumps(listing))
    # A write within the same tick of the file system's clock as the copy would leave the stamp as it is.
    made = os.stat(listing_file).st_ctime_ns
    while os.stat(listing_file).st_ctime_ns == made:
        time.sleep(0.001)
        os.utime(listing_file)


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
        _match(descriptor, status)
    finally:
        os.close(descriptor)
    return True


def _match(descriptor: int, status: os.stat_result) -> None:
    os.utime(descriptor, ns=(status.st_atime_ns, status.st_mtime_ns))  # Or every build would start afresh.
    os.fchmod(descriptor, stat.S_IMODE(status.st_mode))
