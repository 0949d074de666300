"""Reaching files in a hostile folder one name at a time, so that no symlink is ever followed."""

import errno
import hashlib
import os
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import BinaryIO, Self

from sandbox.filesystem.mounts import within
from sandbox.review.entries import Entry

ABSENT = (FileNotFoundError, NotADirectoryError)
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_LONGEST_PATH = 4096


class NoFollowTree:
    """Some folders, addressed by the paths that they have in the workspace, wherever they really lie."""

    def __init__(self, roots: Mapping[str, str] | Iterable[str]) -> None:
        places = roots if isinstance(roots, Mapping) else {root: root for root in roots}
        self._roots = sorted(places.items(), reverse=True)
        self._open: tuple[str, int] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._open:
            os.close(self._open[1])
        self._open = None

    def has(self, path: str) -> bool:
        return any(within(path, root) for root, _ in self._roots)

    def folder(self, path: str) -> int:
        """A descriptor, good until the next call."""
        if self._open and self._open[0] == path:
            return self._open[1]
        if len(path) > _LONGEST_PATH:
            raise OSError(errno.ENAMETOOLONG, "folders are nested too deeply", path[:200])
        root, real = next((pair for pair in self._roots if within(path, pair[0])), ("", ""))
        descriptor = os.open(real, _FOLDER)
        for name in path[len(root) :].split("/")[1:]:
            try:
                child = os.open(name, _FOLDER, dir_fd=descriptor)
            except OSError as error:
                code = errno.ENOTDIR if error.errno == errno.ELOOP else error.errno
                raise OSError(code, error.strerror, path) from None
            finally:
                os.close(descriptor)
            descriptor = child
        self.close()
        self._open = path, descriptor
        return descriptor

    def locate(self, path: str) -> tuple[int, str]:
        folder, _, name = path.rpartition("/")
        return self.folder(folder), name

    def names(self, path: str) -> list[str]:
        try:
            return os.listdir(self.folder(path))
        except ABSENT:
            return []

    def status(self, path: str) -> os.stat_result | None:
        try:
            if any(path == root for root, _ in self._roots):
                return os.fstat(self.folder(path))
            folder, name = self.locate(path)
            return os.lstat(name, dir_fd=folder)
        except ABSENT:
            return None

    def entry(self, path: str, status: os.stat_result | None = None) -> Entry | None:
        if not (status := status or self.status(path)):
            return None
        mode = stat.S_IMODE(status.st_mode)
        if stat.S_ISREG(status.st_mode):
            return Entry("file", mode, status.st_size, written=status.st_mtime_ns)
        if stat.S_ISLNK(status.st_mode):
            folder, name = self.locate(path)
            return Entry("link", value=os.readlink(name, dir_fd=folder))
        return Entry("folder" if stat.S_ISDIR(status.st_mode) else "special", mode)

    def open(self, path: str) -> BinaryIO:
        folder, name = self.locate(path)
        return open_plain(name, folder)

    def read(self, path: str, most: int) -> bytes:
        """The start of a file; nothing if there is no such file."""
        if (status := self.status(path)) and stat.S_ISREG(status.st_mode):
            with self.open(path) as file:
                return file.read(min(most, status.st_size))
        return b""

    def digest(self, path: str) -> str:
        try:
            with self.open(path) as file:
                return digest(file)
        except PermissionError:
            status = self.status(path)
            return f"unreadable, written at {status and status.st_mtime_ns}"


def digest(file: BinaryIO) -> str:
    total = hashlib.sha256()
    while piece := file.read(1 << 20):
        total.update(piece)
    return total.hexdigest()


def open_plain(name: str | Path, folder: int | None = None) -> BinaryIO:
    """Open a regular file. A symlink is not followed, and a pipe is not waited on."""
    descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "not a regular file", str(name))
    return open(descriptor, "rb", buffering=0)
