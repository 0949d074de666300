"""Copies the layer that a running sandbox writes. It runs with all rights over that sandbox's files."""

import json
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from sandbox.util.files import open_folder, remove_tree
from sandbox.util.reflink import clone

Listing = dict[str, list[int]]  # Each path's inode and ctime.


def snapshot(top: str, store: str, name: str, record: str) -> str | None:
    """Returns the name of a frozen layer that equals `top`, or None if that is empty.

    It is the last one if nothing has changed. Otherwise the unchanged files are hard links to the last one's.
    """
    earlier, before = last_snapshot(record)
    before = before if os.path.isdir(f"{store}/{earlier}") else {}
    now = {path: [status.st_ino, status.st_ctime_ns] for path, status, _ in _walk(f"{top}/files")}
    if len(now) == 1 or now == before:
        return earlier if now == before else None
    os.mkdir(f"{store}/{name}")
    try:
        same = {path for path in now if now[path] == before.get(path)}
        _copy(f"{top}/files", f"{store}/{name}/files", f"{store}/{earlier}/files", same)
    except BaseException:
        remove_tree(f"{store}/{name}")
        raise
    Path(f"{record}.new").write_text(json.dumps([name, now]))
    os.replace(f"{record}.new", record)
    return name


def last_snapshot(record: str) -> tuple[str, Listing]:
    try:
        name, listing = json.loads(Path(record).read_bytes())
    except (OSError, ValueError):
        return "", {}
    return name, listing


def remove(folders: list[str]) -> None:
    for folder in folders:
        remove_tree(folder)


def _walk(top: str) -> Iterator[tuple[str, os.stat_result, int]]:
    """Each path below `top`, with its folder's descriptor. The sandbox may swap in a symlink at any time (TOCTOU)."""
    pending = [""]
    for folder in pending:
        with ExitStack() as opened:
            opened.callback(os.close, found := open_folder(folder, top))
            opened.callback(os.close, descriptor := os.open(".", os.O_RDONLY, dir_fd=found))
            yield folder, os.fstat(descriptor), descriptor
            for name in os.listdir(descriptor):
                if stat.S_ISDIR((status := os.lstat(name, dir_fd=descriptor)).st_mode):
                    pending.append(f"{folder}/{name}")
                else:
                    yield f"{folder}/{name}", status, descriptor


def _copy(source: str, target: str, earlier: str, same: set[str]) -> None:
    folders, copied = [], dict[int, str]()
    for path, status, folder in _walk(source):
        name, copy = os.path.basename(path), target + path
        if stat.S_ISDIR(status.st_mode):
            os.mkdir(copy)
            _copy_attributes(folder, copy)
            folders.append((copy, status))
            continue
        if stat.S_ISREG(status.st_mode) and (
            twin := copied.get(status.st_ino) or (path in same and earlier + path)
        ):
            os.link(twin, copy, follow_symlinks=False)
            continue
        if stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(name, dir_fd=folder), copy)
        elif stat.S_ISREG(status.st_mode):
            with ExitStack() as opened:
                original = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
                opened.callback(os.close, original)
                os.close(clone(original, copy))
                _copy_attributes(original, copy)
            copied[status.st_ino] = copy
        else:  # A whiteout, a FIFO or a socket.
            os.mknod(copy, stat.S_IFMT(status.st_mode))
        _copy_status(copy, status)
    for copy, status in folders:
        _copy_status(copy, status)


def _copy_attributes(original: int, copy: str) -> None:
    """Among them is the mark of a folder that hides those of lower layers."""
    for name in os.listxattr(original):
        if name.startswith(("user.", "system.posix_acl")):
            os.setxattr(copy, name, os.getxattr(original, name))


def _copy_status(copy: str, status: os.stat_result) -> None:
    os.chown(copy, status.st_uid, status.st_gid, follow_symlinks=False)
    if not stat.S_ISLNK(status.st_mode):
        os.chmod(copy, stat.S_IMODE(status.st_mode))
    os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)
