"""Gives the caller what a sandbox's other users have come to own in the host's folders.

Otherwise a sandbox could put a git hook out of the quarantine scan's reach, or leave files that nobody can remove.
"""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from sandbox.backends.idmap import COUNT, IdMap
from sandbox.util.errors import SandboxError
from sandbox.util.files import open_folder

_NOBODY = 65534


def foreign_folders(ids: IdMap, tops: list[str], skipped: list[str]) -> list[str]:
    """Before a run: the topmost folders that belong to a subordinate id already, as a container's volume does."""
    found, (low, high) = list[str](), _ranges(ids)[0]
    left_out = set(skipped)
    for path, status, _ in _walk(tops, left_out, PermissionError):
        if stat.S_ISDIR(status.st_mode) and low <= status.st_uid < high and path not in tops:
            found.append(path)
            left_out.add(path)
    return found


def reclaim(fields: dict[str, Any], tops: list[str], skipped: list[str], since: int) -> None:
    """`fields` are an IdMap's. What is `skipped`, or has not changed `since` that ctime, keeps its owner."""
    ids = IdMap(**fields)
    try:
        if os.getuid() == 0:
            give_back(tops, skipped, since, _ranges(ids), [os.getuid(), os.getgid()])
        elif _may_have_others(tops, skipped, since, _ranges(ids)):
            ids.run(give_back, tops, skipped, since, [(0, COUNT)] * 2, [ids.uid, ids.gid])
    except (OSError, SandboxError) as error:
        raise SandboxError(
            f"the files of the sandbox's other users could not be given back to you: {error}"
        ) from None


def give_back(
    tops: list[str], skipped: list[str], since: int, others: list[tuple[int, int]], own: list[int]
) -> None:
    """`others` has the range of their uids and that of their gids."""
    for path, status, folder in _walk(tops, set(skipped), PermissionError):
        if (new := _new_owner(status, since, others, own)) != [-1, -1]:
            chown = partial(os.chown, os.path.basename(path), dir_fd=folder, follow_symlinks=False)
            try:
                chown(*new)
            except FileNotFoundError:
                pass
            except PermissionError:
                # It has a user or group of the host with no id in this namespace, which looks like `nobody`.
                # Only its owner can take it out of such a group, which a setgid folder gave it.
                _as_user(status.st_uid, partial(chown, -1, own[1]))
                with suppress(*[PermissionError] * (status.st_uid in (_NOBODY, own[0]))):
                    chown(*new)


def _ranges(ids: IdMap) -> list[tuple[int, int]]:
    return [(first, first + COUNT) for first in (ids.first_uid, ids.first_gid) if first is not None]


def _as_user(uid: int, action: Callable[[], object]) -> None:
    if not (child := os.fork()):
        try:
            os.setuid(uid)
            action()
        finally:
            os._exit(0)
    os.waitpid(child, 0)


def _may_have_others(tops: list[str], skipped: list[str], since: int, others: list[tuple[int, int]]) -> bool:
    """Looking is much quicker than starting a process."""
    try:
        return any(
            _new_owner(status, since, others, [-2, -2]) != [-1, -1]
            for _, status, _ in _walk(tops, set(skipped))
        )
    except PermissionError:
        return True


def _new_owner(
    status: os.stat_result, since: int, others: list[tuple[int, int]], own: list[int]
) -> list[int]:
    return [
        ours if status.st_ctime_ns >= since and low <= found < high and found != ours else -1
        for found, (low, high), ours in zip((status.st_uid, status.st_gid), others, own, strict=True)
    ]


def _walk(
    tops: list[str], skipped: set[str], *ignored: type[OSError]
) -> Iterator[tuple[str, os.stat_result, int]]:
    """Each path, with its status and its folder's descriptor. Another sandbox may swap in a symlink (TOCTOU)."""
    pending = [(os.path.dirname(top), [os.path.basename(top)]) for top in tops]
    while pending:
        path, names = pending.pop()
        with suppress(FileNotFoundError, NotADirectoryError, *ignored), ExitStack() as opened:
            opened.callback(os.close, folder := open_folder(path))
            if not names:
                opened.callback(os.close, listed := os.open(".", os.O_RDONLY, dir_fd=folder))
                names = os.listdir(listed)
            for name in names:
                with suppress(FileNotFoundError):
                    if (inner := os.path.join(path, name)) not in skipped:
                        yield inner, (status := os.lstat(name, dir_fd=folder)), folder
                    if inner not in skipped and stat.S_ISDIR(status.st_mode):  # The caller may have added it.
                        pending.append((inner, []))
