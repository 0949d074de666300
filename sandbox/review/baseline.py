"""A listing of the workspace as it was when an overlay was mounted on it.

It tells the user's changes during a run from the run's own. To keep start-up fast, only the first entries are
listed before the launch, and the rest by a thread during the run. A folder that has changed by the time that
the thread reaches it is left out, with all that is below it.
"""

import json
import os
import stat
import threading
import time
from collections import deque
from contextlib import suppress
from itertools import islice
from pathlib import Path

_ENTRIES_BEFORE_LAUNCH = 1000
_DELAY_SECONDS = 0.2  # So that the thread does not compete with the launch.

Fingerprint = list[int]


def fingerprint(status: os.stat_result) -> Fingerprint:
    """Values that differ after any change. A run cannot fake them, as it cannot set a file's ctime."""
    if stat.S_ISDIR(status.st_mode):  # Its times change with its entries, and those are checked separately.
        return [status.st_mode, status.st_ino]
    return [status.st_mode, status.st_ino, status.st_ctime_ns, status.st_size]


def changed_since(started: int, status: os.stat_result) -> bool:
    return started <= status.st_ctime_ns <= time.time_ns()


class BaselineWriter:
    """Writes one line for each folder under `root`, until the context exits."""

    def __init__(self, root: str, file: str, started: int) -> None:
        self._file, self._started = file, started
        self._pending = deque([(root, os.stat(root).st_ino)])
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._list_remaining, daemon=True)

    def __enter__(self) -> None:
        self._list(_ENTRIES_BEFORE_LAUNCH)
        if self._pending:
            self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        if self._thread.is_alive():
            self._thread.join()

    def _list_remaining(self) -> None:
        if not self._ended.wait(_DELAY_SECONDS):
            with suppress(OSError):
                self._list(1 << 62)

    def _list(self, max_entries: int) -> None:
        with open(self._file, "a") as file:
            while self._pending and not self._ended.is_set():
                folder, inode = self._pending[0]
                with suppress(OSError), os.scandir(folder) as scan:
                    entries = list(islice(scan, max_entries))
                    if (max_entries := max_entries - len(entries)) <= 0:
                        return
                    names = {entry.name: fingerprint(entry.stat(follow_symlinks=False)) for entry in entries}
                    status = os.lstat(folder)
                    if status.st_ino == inode and not changed_since(self._started, status):
                        file.write(f"{json.dumps(folder)}\t{json.dumps(names)}\n")
                        self._pending += [
                            (f"{folder}/{name}", found[1])
                            for name, found in names.items()
                            if stat.S_ISDIR(found[0])
                        ]
                self._pending.popleft()


class BaselineReader:
    """Reads what `BaselineWriter` wrote. A folder's line is parsed only when it is asked for."""

    def __init__(self, file: str) -> None:
        self._lines: dict[str, str] = {}
        self._parsed: dict[str, dict[str, Fingerprint]] = {}
        with suppress(FileNotFoundError):
            # After a kill the last line may be incomplete, so what follows the last newline is dropped.
            self._lines = dict(line.split("\t") for line in Path(file).read_text().split("\n")[:-1])

    def names(self, folder: str) -> dict[str, Fingerprint] | None:
        """What was in the folder, or None if it was not listed."""
        if folder not in self._parsed and (line := self._lines.get(json.dumps(folder))):
            self._parsed[folder] = json.loads(line)
        return self._parsed.get(folder)
