"""Opens and removes folders that a sandbox can write, without following its symlinks."""

import os
import stat
from contextlib import suppress
from pathlib import Path

_MAX_LEFT_OPEN = 32

SMALLEST_ENTRY = 4096  # Empty files count too, since they use up inodes.


def remove_tree(top: str | Path, *, before_exit: bool = False) -> None:
    """Remove a folder that nothing writes to any more, however deep it is and whatever its modes.

    Freeing a folder's block can take half a millisecond, and waits for its last descriptor. So `before_exit` leaves
    some open, and that is done after the user has the exit status.
    """
    if os.path.islink(top):
        os.unlink(top)
    if not os.path.lexists(top):
        return
    pending, emptied = [str(top)], []
    while pending:
        folder = pending.pop()
        os.chmod(folder, 0o700)
        if len(folder) > len(str(top)) + 400:  # Move a deep folder up, to stay within PATH_MAX.
            os.rename(folder, folder := f"{top}/{os.urandom(8).hex()}")
        emptied.append(folder)
        with os.scandir(folder) as scan:
            for entry in list(scan):
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
                else:
                    os.unlink(entry.path)
    for folder in emptied[:_MAX_LEFT_OPEN] if before_exit else ():
        with suppress(OSError):
            os.open(folder, os.O_RDONLY)
    for folder in reversed(emptied):
        with suppress(FileNotFoundError):
            os.rmdir(folder)


def make_below(top: str, name: str) -> int:
    """Make the folder at the relative path `name`, and return its descriptor. No symlink below `top` is followed."""
    descriptor = os.open(top, os.O_RDONLY)
    for folder in filter(None, name.split("/")):
        try:
            with suppress(FileExistsError):
                os.mkdir(folder, 0o700, dir_fd=descriptor)
            inner = os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=descriptor)
        finally:
            os.close(descriptor)
        descriptor = inner
    return descriptor


def write_below(top: str, name: str, content: bytes | None) -> None:
    """Likewise replace the file at `name`, or with None remove it."""
    folder, last = make_below(top, os.path.dirname(name)), os.path.basename(name)
    draft = f".draft-{os.urandom(6).hex()}"
    try:
        if content is not None:  # By a rename, since a running sandbox may be reading it.
            with open(
                os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "wb"
            ) as file:
                file.write(content)
            os.rename(draft, last, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        try:
            with suppress(FileNotFoundError):
                os.unlink(last if content is None else draft, dir_fd=folder)
        finally:
            os.close(folder)


def read_below(top: str, name: str, max_bytes: int) -> bytes | None:
    """Likewise read the file at `name`. Returns None if no regular file of that size or less is there."""
    folder = make_below(top, os.path.dirname(name))
    try:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(
            os.path.basename(name), "rb", opener=lambda last, _: os.open(last, flags, dir_fd=folder)
        ) as file:
            status = os.fstat(file.fileno())
            return (
                file.read(max_bytes) if stat.S_ISREG(status.st_mode) and status.st_size <= max_bytes else None
            )
    except OSError:
        return None
    finally:
        os.close(folder)


def open_folder(real: str, root: str = "/") -> int:
    """A descriptor of the folder at a real path. It fails if a symlink has since been swapped in (TOCTOU)."""
    flags = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
    descriptor = os.open(root, flags & ~os.O_NOFOLLOW)
    for name in filter(None, real.split("/")):
        try:
            inner = os.open(name, flags, dir_fd=descriptor)
        finally:
            os.close(descriptor)
        descriptor = inner
    return descriptor


def size_on_disk(status: os.stat_result) -> int:
    return max(status.st_blocks * 512, SMALLEST_ENTRY)
