"""Reads, creates and removes cgroups of both versions. `placement` chooses where one of version 2 goes."""

import errno
import os
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from sandbox.util import mountinfo
from sandbox.util.pathnames import within

CPU_PERIOD = 100_000  # Microseconds.


class Hierarchy(NamedTuple):
    version: int
    mount_point: Path
    own: Path  # The cgroup of the process that was asked about.

    @property
    def lineage(self) -> list[Path]:
        """`own`, and then each cgroup above it."""
        return [self.own, *self.own.parents][: len(self.own.parts) - len(self.mount_point.parts) + 1]


def hierarchies(pid: int | str = "thread-self") -> dict[str, Hierarchy]:
    """The hierarchy that holds each controller."""
    found: dict[str, Hierarchy] = {}
    mounts = mountinfo.read("self", b"cgroup")
    for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines() if mounts else ():
        _, names, path = line.split(":", 2)
        for mount in mounts:
            matches = names.split(",")[0] in mount.options if names else mount.kind == "cgroup2"
            if matches and ".." not in path.split("/") and within(path, mount.root):
                controllers = names.split(",") if names else read_words(f"{mount.path}/cgroup.controllers")
                own = Path(f"{mount.path}/{path.removeprefix(mount.root)}")
                found |= dict.fromkeys(controllers, Hierarchy(1 if names else 2, Path(mount.path), own))
    return found


def read_words(file: Path | str) -> list[str]:
    try:
        with open(file, "rb", buffering=0) as opened:
            return opened.read().decode().split()
    except OSError:
        return []


def counters(*files: Path | str) -> dict[str, int]:
    """From files that have a name and a number on each line."""
    words = [word for file in files for word in read_words(file)]
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


def set_limit(folder: Path, controller: str, number: int, version: int) -> None:
    """For the `cpu` controller, `number` is the quota in each CPU_PERIOD."""
    if controller == "pids":
        files = {"pids.max": number}
    elif controller == "cpu":
        files = {"cpu.max" if version == 2 else "cpu.cfs_quota_us": number}
    elif version == 2:
        files = {"memory.max": number, "memory.swap.max": 0}
    else:
        files = {
            "memory.limit_in_bytes": number,
            "memory.memsw.limit_in_bytes": number,
            "memory.swappiness": 0,
        }
    (limit, value), *against_swap = files.items()
    (folder / limit).write_text(str(value))
    for name, value in against_swap:
        with suppress(FileNotFoundError, PermissionError):  # Swap accounting may be off.
            (folder / name).write_text(str(value))


def move(pids: Iterable[int | str], folder: Path) -> None:
    for pid in pids:
        (folder / "cgroup.procs").write_text(str(pid))


def enable(folder: Path, controllers: Iterable[str]) -> None:
    """Give these controllers to the children of a version 2 cgroup."""
    (folder / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in controllers))


@contextmanager
def starting_in(folder: Path, hierarchy: Hierarchy) -> Iterator[None]:
    """What this thread starts in the block is in `folder`, a new `pids` cgroup directly below its own.

    Moving a process waits about 12 ms for a lock in the kernel, but a thread that moves itself does not.
    """
    folder.mkdir()
    if hierarchy.version == 2:
        # Only a threaded cgroup may lie below one that has processes. While it enables `pids` for its own children,
        # neither systemd nor another run's `remove` can take that controller away.
        (folder / "cgroup.type").write_text("threaded")
        for _ in range(3):
            with suppress(FileNotFoundError):
                enable(hierarchy.own, ["pids"])
                enable(folder, ["pids"])
                break
    threads = "cgroup.threads" if hierarchy.version == 2 else "tasks"
    try:
        (folder / threads).write_text("0")
        yield
    finally:
        (hierarchy.own / threads).write_text("0")


def _kill_members(folder: str) -> None:
    threads = read_words(f"{folder}/tasks") + read_words(f"{folder}/cgroup.threads")
    for thread in filter(None, map(int, threads)):  # One in another pid namespace is listed as 0.
        with suppress(OSError):
            os.kill(thread, signal.SIGKILL)


def remove(folder: str, kill: bool = False) -> None:
    """`kill` is for the watchdog, since a launcher can die before it has registered a process started there."""
    is_threaded = read_words(f"{folder}/cgroup.type") == ["threaded"]
    for _ in range(200):
        try:
            os.rmdir(folder)
        except OSError as error:
            if error.errno == errno.EBUSY:  # Its last process is still exiting.
                if kill:
                    _kill_members(folder)
                time.sleep(0.01)
                continue
        break
    with suppress(OSError):
        parent = Path(folder).parent
        if is_threaded and parent.stat().st_nlink == 2:  # Or nobody could make an ordinary cgroup there.
            (parent / "cgroup.subtree_control").write_text("-pids")
