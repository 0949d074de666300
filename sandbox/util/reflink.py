"""Copying one file as cheaply as its file system allows: by reflink if possible, and keeping holes."""

import errno
import os
import sys
from contextlib import suppress

_CHUNK_BYTES = 8 << 20


def clone(source: int, name: str, folder: int | None = None) -> int:
    """Create a private file with the content of the descriptor `source`, and return its descriptor."""
    if sys.platform == "darwin" and folder is not None:
        import ctypes

        if ctypes.CDLL(None).fclonefileat(source, folder, os.fsencode(name), 0) == 0:
            return os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=folder)
    target = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    try:
        status = os.fstat(source)
        if status.st_blocks * 512 >= status.st_size:
            _copy_range(source, target, 0, status.st_size)
        else:
            _copy_around_holes(source, target, status.st_size)
    except BaseException:
        os.close(target)
        os.unlink(name, dir_fd=folder)
        raise
    return target


def _copy_around_holes(source: int, target: int, size: int) -> None:
    os.ftruncate(target, size)
    end = 0
    while end < size:
        try:
            start = os.lseek(source, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(source, start, os.SEEK_HOLE)
        _copy_range(source, target, start, end)


def _copy_range(source: int, target: int, start: int, end: int) -> None:
    if sys.platform == "linux" and hasattr(os, "copy_file_range"):  # Not every build of Python has it.
        # The kernel makes this a reflink where it can. Between file systems it may refuse.
        with suppress(OSError):
            while start < end and (count := os.copy_file_range(source, target, end - start, start, start)):
                start += count
    while start < end and (chunk := os.pread(source, min(_CHUNK_BYTES, end - start), start)):
        start += os.pwrite(target, chunk, start)
