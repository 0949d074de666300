"""Folders for work in progress. One process at a time has each, and none outlasts that process."""

import fcntl
import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from sandbox.backends.idmap import COUNT, IdMap
from sandbox.backends.oci import store
from sandbox.backends.spawn import module_command, reap, spawn
from sandbox.util import paths, progress
from sandbox.util.errors import SandboxError
from sandbox.util.files import remove_tree
from sandbox.util.text import say


def with_all_ids(idmap: IdMap) -> IdMap:
    """The map that reaches the files of every tree. The caller is COUNT there, and so hides no subordinate id."""
    return idmap._replace(uid=COUNT, gid=COUNT)


@contextmanager
def draft(key: str, idmap: IdMap, waiting: str) -> Iterator[str]:
    """An empty folder. Whoever asks for the same `key` meanwhile waits, and is told `waiting`."""
    parent = paths.make_private(Path(store.top(), "drafts"))
    os.chmod(store.top(), 0o700)  # An image has folders that anyone may write.
    folder = f"{os.path.realpath(parent)}/{paths.hashed(key)}"
    with ExitStack() as held:
        try:
            _lock(folder, held, fcntl.LOCK_NB)
        except BlockingIOError:
            if progress.is_enabled():
                say(waiting)
            _lock(folder, held)
        held.callback(Path(f"{folder}.lock").unlink, missing_ok=True)
        _clear_if_killed(folder, idmap, held)
        held.callback(_remove, folder, idmap)
        _remove(folder, idmap)
        os.mkdir(folder, 0o700)
        yield folder


def sweep(idmap: IdMap) -> None:
    """Remove the drafts that a crash of the machine has left."""
    parent = f"{store.top()}/drafts"
    for name in {name.removesuffix(".lock") for name in store.listing(parent)}:
        with suppress(OSError, SandboxError):
            _clear(f"{parent}/{name}", idmap, fcntl.LOCK_NB)


def _clear_if_killed(folder: str, idmap: IdMap, held: ExitStack) -> None:
    """A shell waits for the end of a pipe, which is much cheaper than to start Python each time."""
    read_end, write_end = os.pipe()
    held.callback(os.close, write_end)
    argv = [*module_command(__name__), folder, json.dumps(idmap)]
    with open(read_end, "rb"), open(os.devnull, "wb") as null:
        pid = spawn(["/bin/sh", "-c", 'read _; exec "$@"', "sh", *argv], [read_end, *[null.fileno()] * 2])
    held.callback(reap, pid)
    held.callback(os.kill, pid, signal.SIGKILL)


def _lock(folder: str, held: ExitStack, flags: int = 0) -> None:
    while (descriptor := store.lock(f"{folder}.lock", fcntl.LOCK_EX | flags, held, os.O_CREAT)) is None:
        os.stat(os.path.dirname(folder))  # Raises if the whole cache has been removed.
    # Closing is not enough, since a fork in another thread may share the descriptor.
    held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)


def _clear(folder: str, idmap: IdMap, flags: int = 0) -> None:
    with ExitStack() as held:
        _lock(folder, held, flags)
        _remove(folder, idmap)
        os.unlink(f"{folder}.lock")


def _remove(folder: str, idmap: IdMap) -> None:
    try:
        remove_tree(folder)
    except PermissionError:
        with_all_ids(idmap).with_access(remove_tree, os.path.abspath(folder))


if __name__ == "__main__":
    for _ in range(5):  # The killed process's helper may still be writing.
        with suppress(OSError, SandboxError):
            _clear(sys.argv[1], IdMap(*json.loads(sys.argv[2])))
            break
        time.sleep(0.2)
