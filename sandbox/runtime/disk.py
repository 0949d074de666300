"""Stops a run whose private folders and held changes pass --disk, or are about to fill their file system.

An ordinary user can set no quota, so this measures. The file system's free space is quick to read, and says when the
folders need to be walked. That is done in steps, between the event loop's other work.
"""

import math
import os
import stat
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from sandbox.policy.units import show_size
from sandbox.util import paths
from sandbox.util.errors import SandboxError
from sandbox.util.eventloop import EventLoop
from sandbox.util.files import SMALLEST_ENTRY, size_on_disk

_FASTEST_WRITER = 2 << 30  # Bytes in a second.
_SHORTEST_WAIT, _LONGEST_WAIT = 0.01, 2.0
_WAIT_PER_WALK = 20  # With room to spare, walking takes a twentieth of the time.
_QUICK_WALK = 0.2  # A walk of fewer seconds is made after every command.
_RESERVE = 1 << 30  # What is kept free, or a tenth of the free space at the start if that is less.
_ENTRIES_PER_STEP = 1000


@dataclass
class DiskUsage:
    size: int = 0
    written: int = 0  # The part of `size` that has changed since the run began.
    unreadable: str | None = None  # A folder whose content is left out.


class DiskWatch:
    """`folders` are on the host, each with the ctime from which its files count.

    `private` has some of them by their path inside. `is_counted` tells whether a path inside lies in one of `folders`.
    """

    def __init__(
        self,
        limit: int | None,
        folders: Mapping[str, int],
        private: Mapping[str, str],
        is_counted: Callable[[str], bool],
        loop: EventLoop,
        stop: Callable[[str], None],
    ) -> None:
        self._limit, self._folders, self._private = limit, folders, private
        self._is_counted, self._loop, self._stop = is_counted, loop, stop
        self._began, self._free_at_walk = time.time_ns(), _free_space()
        self._reserve = min(_RESERVE, self._free_at_walk // 10)
        self._usage, self._next_walk, self._walk_seconds = DiskUsage(), 0.0, 0.0
        self._cancel_timer: Callable[[], object] = lambda: None
        self.size_at_stop: int | None = None
        self.root_size: Callable[[bool], int] = lambda _: 0  # See `Instance.root_size`.

    def check_start(self, kept_home: str | None) -> None:
        """A kept home or resumed changes may be too large already."""
        if not self._limit:
            return
        for _ in self._walk(self._usage):
            pass
        if self._usage.size + self.root_size(False) > self._limit:
            raise SandboxError(
                f"what earlier runs left is over the disk limit of {show_size(self._limit)}, so nothing was run\n"
                "to allow more: --disk"
                + (f"\nor remove files from the kept home: {kept_home}" if kept_home else "")
            )

    def resume(self) -> None:
        seconds = min(max(self._room() / _FASTEST_WRITER, _SHORTEST_WAIT), _LONGEST_WAIT)
        self._cancel_timer()
        self._cancel_timer = self._loop.later(seconds, self._tick)

    def pause(self) -> None:
        self._cancel_timer()

    def check(self, *, exactly: bool = False) -> None:
        """For a command that may have been quicker than the timer. It blocks."""
        if self._limit and (exactly or self._walk_seconds < _QUICK_WALK or self._is_due()):
            for _ in self._measure(exactly):
                pass

    def _room(self) -> float:
        """How much the run can be sure to have left, if nobody has freed any space since the last walk."""
        grown = max(self._free_at_walk - (free := _free_space()), 0)
        # A run that has written little is not to blame for a full disk, and stopping it would free nothing.
        before_full = max(free - self._reserve, self._reserve - self._usage.written - grown)
        return min((self._limit or math.inf) - self._usage.size - grown, before_full)

    def _is_due(self) -> bool:
        return self._room() < 0 or (bool(self._limit) and time.monotonic() >= self._next_walk)

    def _tick(self) -> None:
        self._step(self._measure() if self._is_due() else iter(()))

    def _step(self, steps: Iterator[None]) -> None:
        if next(steps, "done") is None:
            self._cancel_timer = self._loop.later(0.0001, lambda: self._step(steps))
        else:
            self.resume()

    def _measure(self, exactly: bool = False) -> Iterator[None]:
        started, free = time.monotonic(), _free_space()
        usage = DiskUsage(unlinked := self._unlinked(), unlinked)
        usage.size += self.root_size(exactly)
        yield from self._walk(usage)
        # It could hold anything, so all that was written to the file system since counts.
        if usage.unreadable:
            usage.size = max(usage.size, self._usage.size + self._free_at_walk - free)
            usage.written = max(usage.written, self._usage.written + self._free_at_walk - free)
        self._usage, self._free_at_walk = usage, free
        self._walk_seconds = time.monotonic() - started
        self._next_walk = time.monotonic() + self._walk_seconds * _WAIT_PER_WALK
        if self._limit and usage.size > self._limit:
            self.size_at_stop = usage.size
            self._stop(
                f"its /tmp, home and held changes passed the disk limit of {show_size(self._limit)}"
                + (f", as far as can be told while {usage.unreadable} is closed" if usage.unreadable else "")
                + "\nto allow more: --disk"
            )
        elif free < self._reserve < usage.written:
            self.size_at_stop = usage.size
            self._stop(
                f"its /tmp, home and held changes were about to fill the disk of {paths.state()}\n"
                "free some space, or name another place with XDG_STATE_HOME"
            )

    def _walk(self, usage: DiskUsage) -> Iterator[None]:
        pending, linked, counted = list(self._folders.items()), set[int](), count(1)
        while pending:
            folder, since = pending.pop()
            try:
                for path, status in _entries(folder):
                    if status.st_ctime_ns >= since and status.st_ino not in linked:
                        usage.size += (size := size_on_disk(status))
                        usage.written += size * (status.st_ctime_ns >= self._began)
                    if stat.S_ISDIR(status.st_mode):
                        pending.append((path, since))
                    elif status.st_nlink > 1:
                        linked.add(status.st_ino)
                    if next(counted) % _ENTRIES_PER_STEP == 0:
                        yield
            except (FileNotFoundError, NotADirectoryError):
                pass
            except OSError:
                usage.unreadable = folder

    def _unlinked(self) -> int:
        """The size of the files that its processes keep open without a name, as temporary files often are."""
        sizes: dict[tuple[int, int], int] = {}
        for process in self._processes():
            with suppress(OSError):
                for link in [f"{process}/fd/{number}" for number in os.listdir(f"{process}/fd")]:
                    with suppress(OSError):
                        path = os.readlink(link)
                        if path.endswith(" (deleted)") and self._is_counted(path):
                            status = os.stat(link)
                            sizes[status.st_dev, status.st_ino] = (
                                0 if status.st_nlink else status.st_blocks * 512
                            )
        return sum(sizes.values())

    def _processes(self) -> Iterator[str]:
        """Those that have this run's own folder at its path inside, whichever backend started them."""
        with suppress(OSError, ValueError):
            # An image may have the home elsewhere.
            inside, on_host = min(self._private.items(), key=lambda item: not item[0].endswith("/tmp"))
            own = os.stat(on_host)
            for name in filter(str.isdigit, os.listdir("/proc")):
                with suppress(OSError):
                    if os.path.samestat(own, os.stat(f"/proc/{name}/root{inside}")):
                        yield f"/proc/{name}"


def _entries(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                yield entry.path, entry.stat(follow_symlinks=False)


def _free_space() -> int:
    """Where few inodes are left, each counts for the smallest entry's size. Some file systems have no such number."""
    try:
        status = os.statvfs(paths.state())
    except OSError:
        return 0
    by_inodes = status.f_favail * SMALLEST_ENTRY if status.f_files else math.inf
    return int(min(status.f_bavail * status.f_frsize, by_inodes))
