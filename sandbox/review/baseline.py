"""A listing of the names and inodes that the workspace had when an overlay was mounted on it.

It detects what the user changes during a run. An edit shows in the file's ctime, but a deletion, or a swap
made by moving a folder, leaves no such trace. To keep start-up fast, only the first entries are listed before
the launch, and the rest by a thread during the run.
"""

import json
import os
import threading
from collections import deque
from contextlib import suppress
from itertools import islice
from pathlib import Path

_ENTRIES_BEFORE_LAUNCH = 1000
_DELAY_SECONDS = 0.2  # So that the thread does not compete with the launch.


class BaselineWriter:
    """Writes one line for each folder under `root`, until the context exits."""

    def __init__(self, root: str, file: str) -> None:
        self._file = file
        self._pending = deque([root])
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
                folder = self._pending[0]
                with suppress(OSError), os.scandir(folder) as scan:
                    entries = list(islice(scan, max_entries))
                    if (max_entries := max_entries - len(entries)) <= 0:
                        return
                    names = {entry.name: entry.inode() for entry in entries}
                    file.write(f"{json.dumps(folder)}\t{json.dumps(names)}\n")
                    self._pending += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
                self._pending.popleft()


class BaselineReader:
    """Reads what `BaselineWriter` wrote. A folder's line is parsed only when it is asked for."""

    def __init__(self, file: str) -> None:
        self._lines: dict[str, str] = {}
        self._parsed: dict[str, dict[str, int]] = {}
        with suppress(FileNotFoundError):
            # After a kill the last line may be incomplete, so what follows the last newline is dropped.
            self._lines = dict(line.split("\t") for line in Path(file).read_text().split("\n")[:-1])

    def names(self, folder: str) -> dict[str, int] | None:
        """Each name's inode, or None if the folder was not reached."""
        if folder not in self._parsed and (line := self._lines.get(json.dumps(folder))):
            self._parsed[folder] = json.loads(line)
        return self._parsed.get(folder)
