"""Which names a workspace had when an overlay was put on it.

A file that the user edits during a run shows it in its change time. One that they delete, or swap by moving a
folder, leaves no trace. So the names are listed: the first few at once, the rest while the run goes on.
"""

import json
import os
import threading
from collections import deque
from contextlib import suppress
from itertools import islice
from pathlib import Path

_AT_ONCE = 1000
_PAUSE = 0.2  # Seconds, so that the rest does not compete with the launch.


class Census:
    def __init__(self, root: str, file: str) -> None:
        self._file = file
        self._pending = deque([root])
        self._ended = threading.Event()
        self._rest = threading.Thread(target=self._count_rest, daemon=True)

    def __enter__(self) -> None:
        self._count(_AT_ONCE)
        if self._pending:
            self._rest.start()

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        if self._rest.is_alive():
            self._rest.join()

    def _count_rest(self) -> None:
        if not self._ended.wait(_PAUSE):
            with suppress(OSError):
                self._count(1 << 62)

    def _count(self, most: int) -> None:
        with open(self._file, "a") as file:
            while self._pending and not self._ended.is_set():
                folder = self._pending[0]
                with suppress(OSError), os.scandir(folder) as scan:
                    entries = list(islice(scan, most))
                    if (most := most - len(entries)) <= 0:
                        return
                    names = {entry.name: entry.inode() for entry in entries}
                    file.write(f"{json.dumps(folder)}\t{json.dumps(names)}\n")
                    self._pending += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
                self._pending.popleft()


class Counted:
    """A census read back. Only the folders that are asked about are parsed."""

    def __init__(self, file: str) -> None:
        self._lines: dict[str, str] = {}
        self._parsed: dict[str, dict[str, int]] = {}
        with suppress(FileNotFoundError):  # The last line may be unfinished.
            self._lines = dict(line.split("\t") for line in Path(file).read_text().split("\n")[:-1])

    def names(self, folder: str) -> dict[str, int] | None:
        """Each name's inode, or None if the folder was not reached."""
        if folder not in self._parsed and (line := self._lines.get(json.dumps(folder))):
            self._parsed[folder] = json.loads(line)
        return self._parsed.get(folder)
