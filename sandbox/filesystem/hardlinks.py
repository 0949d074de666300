"""Finds the other names of hidden and protected files. A mount covers one name, and a hard link is another."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress


def other_names(files: Iterable[str], roots: Iterable[str]) -> Iterator[tuple[str, str | None]]:
    """Pairs of a name under `roots` and the one of `files` that it is a hard link to. Usually nothing is searched.

    A folder that cannot be searched may hold one, and is paired with None.
    """
    linked: dict[int, list[tuple[os.stat_result, str]]] = {}
    for file in files:
        with suppress(OSError):
            status = os.lstat(file)
            if stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
                linked.setdefault(status.st_ino, []).append((status, file))
    pending = list(roots) if linked else []
    while pending:
        folder = pending.pop()
        if not os.access(folder, os.R_OK | os.X_OK) and os.path.isdir(folder):
            yield folder, None
            continue
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
                for status, file in linked.get(entry.inode(), ()):
                    if entry.path != file and os.path.samestat(status, entry.stat(follow_symlinks=False)):
                        yield entry.path, file
