"""File access in sandbox-writable folders that never follows a symlink.

Each path component is opened with O_NOFOLLOW, relative to its parent's descriptor. That blocks symlink
attacks, including a link swapped in between a check and its use (TOCTOU).
"""

import errno
import hashlib
import os
import re
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import BinaryIO, Self

from sandbox.review.entries import Entry
from sandbox.util.pathnames import within, within_any

ABSENT = (FileNotFoundError, NotADirectoryError)
_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_MAX_PATH_LENGTH = 4096
_MAX_OPEN_FOLDERS = 48
_HFS_IGNORED = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")  # HFS+ ignores them in a name.


class NoFollowTree:
    """The files under some root folders, addressed by their absolute paths in the workspace.

    If `roots` is a mapping, each value is where that root's files really are, such as in a layer.
    """

    def __init__(self, roots: Mapping[str, str] | Iterable[str]) -> None:
        locations = roots if isinstance(roots, Mapping) else {root: root for root in roots}
        self.roots = list(locations)
        self._roots = sorted(locations.items(), reverse=True)
        self._open: list[tuple[str, int]] = []  # The last folder that was opened, after its nearest parents.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._open:
            os.close(self._open.pop()[1])

    def contains(self, path: str) -> bool:
        return within_any(path, self.roots)

    def folder(self, path: str) -> int:
        """A descriptor for the folder. It is valid only until another folder is opened through this tree."""
        if self._open and self._open[-1][0] == path:
            return self._open[-1][1]
        if len(path) > _MAX_PATH_LENGTH:
            raise OSError(errno.ENAMETOOLONG, "folders are nested too deeply", path[:200])
        root, real = next((pair for pair in self._roots if within(path, pair[0])), ("", ""))
        while self._open and not (
            root and within(path, self._open[-1][0]) and within(self._open[-1][0], root)
        ):
            os.close(self._open.pop()[1])
        if not self._open:
            self._open.append((root, os.open(real, _OPEN_FOLDER)))
        current, descriptor = self._open[-1]
        for name in path[len(current) :].split("/")[1:]:
            try:
                descriptor = os.open(name, _OPEN_FOLDER, dir_fd=descriptor)
            except OSError as error:
                code = errno.ENOTDIR if error.errno == errno.ELOOP else error.errno
                raise OSError(code, error.strerror, path) from None
            self._open.append((current := f"{current}/{name}", descriptor))
            if len(self._open) > _MAX_OPEN_FOLDERS:
                os.close(self._open.pop(0)[1])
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
        return open_regular(name, folder)

    def read(self, path: str, max_bytes: int) -> bytes:
        """Up to `max_bytes` of a regular file. Returns no bytes for anything else."""
        if (status := self.status(path)) and stat.S_ISREG(status.st_mode):
            with self.open(path) as file:
                return file.read(min(max_bytes, status.st_size))
        return b""

    def digest(self, path: str) -> str:
        try:
            with self.open(path) as file:
                return digest(file)
        except PermissionError:
            status = self.status(path)
            return f"unreadable, written at {status and status.st_mtime_ns}"


def fold(name: str) -> str:
    """Normalise a name as a case-insensitive file system would, where `.ENVRC` is `.envrc`."""
    return name.lower() if name.isascii() else _HFS_IGNORED.sub("", name).casefold()


def digest(file: BinaryIO) -> str:
    hasher = hashlib.sha256()
    while chunk := file.read(1 << 20):
        hasher.update(chunk)
    return hasher.hexdigest()


def open_regular(name: str | Path, folder: int | None = None) -> BinaryIO:
    """Open a regular file, without following a symlink or blocking on a FIFO."""
    descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "not a regular file", str(name))
    return open(descriptor, "rb", buffering=0)
