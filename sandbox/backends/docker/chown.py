"""Changes the owner of the files in folders that a sandbox can write.

Only root can do that itself. For anyone else this file runs in a container of the proxy's image, which has no more
of this package than `sandbox.util`.
"""

import json
import os
import stat
import sys
from collections.abc import Container, Iterator
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from sandbox.util.files import open_folder

_SET_ID = stat.S_ISUID | stat.S_ISGID


class WalkedFile(NamedTuple):
    path: str
    folder: int  # A descriptor, until the next entry.
    status: os.stat_result
    parent: os.stat_result | None  # None for the top.
    is_foreign: bool  # It was another user's at the start, or is that user's and in such a folder.


def walk(
    top: str, skipped: Container[str], foreign: Container[int] = (), *, is_strict: bool = True
) -> Iterator[WalkedFile]:
    """It follows no symlink, even one that another sandbox swaps in. `foreign` has inode numbers."""
    ignored = (FileNotFoundError, NotADirectoryError, *[PermissionError] * (not is_strict))
    pending: list[tuple[str, WalkedFile | None]] = [(os.path.dirname(top), None)]
    while pending:
        path, parent = pending.pop()
        with suppress(*ignored), ExitStack() as opened:
            opened.callback(os.close, folder := open_folder(path))
            if parent:
                opened.callback(os.close, folder := os.open(".", os.O_RDONLY, dir_fd=folder))
            for name in os.listdir(folder) if parent else [os.path.basename(top)]:
                if (inner := os.path.join(path, name)) in skipped and parent:
                    continue
                with suppress(FileNotFoundError):
                    status, above = os.lstat(name, dir_fd=folder), parent.status if parent else None
                    is_inherited = bool(
                        parent and parent.is_foreign and parent.status.st_uid == status.st_uid
                    )
                    yield (
                        entry := WalkedFile(
                            inner, folder, status, above, is_inherited or status.st_ino in foreign
                        )
                    )
                    pending += [(inner, entry)] if stat.S_ISDIR(status.st_mode) else []


def due(job: dict[str, Any], uid: int, gid: int, root: str = "") -> Iterator[tuple[WalkedFile, int, int]]:
    """The entries that need a `chown`, with its arguments. Any `chown` also clears a file's setuid and setgid bits."""
    skipped, foreign = {root + path for path in job["skipped"]}, set(job["foreign"])
    for top, identity in job["tops"].items():
        for entry in walk(root + top, skipped, foreign, is_strict=os.getuid() != 0):
            status, parent = entry.status, entry.parent
            # Symlink attack: the engine follows a link that has taken the place of a folder to mount.
            if not parent and [status.st_dev, status.st_ino] != identity:
                break
            is_new = status.st_ctime_ns >= job["since"]
            has_new_group = is_new and parent and status.st_gid != gid and (status.st_gid != parent.st_gid)
            if not entry.is_foreign and (status.st_uid != uid or has_new_group):
                yield entry, uid, gid
            elif is_new and stat.S_ISREG(status.st_mode) and status.st_mode & _SET_ID:
                yield entry, -1, -1


def hand_over(job: dict[str, Any], uid: int, gid: int, root: str = "") -> None:
    failure = None
    for entry, user, group in due(job, uid, gid, root):
        try:
            with suppress(FileNotFoundError):
                os.chown(
                    os.path.basename(entry.path), user, group, dir_fd=entry.folder, follow_symlinks=False
                )
        except OSError as error:  # One file must not spare the sandbox the others.
            failure = OSError(error.errno, error.strerror, entry.path.removeprefix(root))
    if failure:
        raise failure


if __name__ == "__main__":
    hand_over(*json.loads(sys.stdin.readline()))
    print("done")
