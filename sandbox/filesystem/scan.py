"""Finding the guarded names under a writable folder, at a cost that follows folders and not files."""

import json
import os
import stat
import time
from contextlib import suppress
from dataclasses import dataclass, field

from sandbox.filesystem.sensitive import AUTORUN_NAMES, is_dotenv
from sandbox.util import paths

DEPTH = 3  # Names are found in the root and in folders down to this many levels below it.
_NAMES = AUTORUN_NAMES | {".git", "HEAD"}
_NOT_ENTERED = frozenset({".git", "node_modules"})
_WORTH_SAVING = 2000  # Entries listed. Below this, listing again costs less than a cache.
_VERSION = [1, DEPTH, sorted(_NAMES)]

# A folder's change time and inode, its notable names, and its subfolders.
_Listing = tuple[int, int, list[str], list[str]]


@dataclass
class ScanResult:
    named: list[str] = field(default_factory=list)  # Guarded names, `.git`, `HEAD`, dotenv files and sockets.
    unlisted: list[str] = field(default_factory=list)  # Folders that could not be looked into.


class Scanner:
    """A folder is listed again only if its change time has moved, which no unprivileged process can forge."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._cache = paths.workspace_state(root) / "survey.json"
        self._listings: dict[str, _Listing] = {}
        with suppress(OSError, ValueError):
            version, listings = json.loads(self._cache.read_bytes())
            self._listings = listings if version == _VERSION else {}

    def look(self) -> ScanResult:
        findings, kept, listed = ScanResult(), {}, 0
        now = time.time_ns()
        level = [self.root]
        for _ in range(DEPTH + 1):
            folders, level = level, []
            for folder in folders:
                try:
                    status = os.lstat(folder)
                    listing = self._listings.get(folder)
                    if listing and listing[0] == status.st_ctime_ns and listing[1] == status.st_ino:
                        kept[folder] = listing
                    elif stat.S_ISDIR(status.st_mode):
                        listing, count = _list(folder, status)
                        if _settled(status.st_ctime_ns, now):
                            kept[folder] = listing
                            listed += count
                    else:
                        continue
                except PermissionError:
                    findings.unlisted.append(folder)
                except (FileNotFoundError, NotADirectoryError):
                    pass
                else:
                    if listing[2]:
                        findings.named += [f"{folder}/{name}" for name in listing[2]]
                    if listing[3]:
                        level += [f"{folder}/{name}" for name in listing[3]]
        self._listings = kept
        if listed > _WORTH_SAVING:
            with suppress(OSError):
                paths.replace_file(self._cache, json.dumps([_VERSION, kept]).encode())
        return findings


def _settled(changed: int, now: int) -> bool:
    """A change within the same tick of the file system's clock would leave the time as it is."""
    return now - changed > (30_000_000 if changed % 10**9 else 3 * 10**9)


def _list(folder: str, status: os.stat_result) -> tuple[_Listing, int]:
    if not os.access(folder, os.X_OK):
        raise PermissionError
    names, folders = [], []
    with os.scandir(folder) as scan:
        entries = list(scan)
    for entry in entries:
        name = entry.name
        if entry.is_dir(follow_symlinks=False):
            if name in _NAMES:
                names.append(name)
            if name not in _NOT_ENTERED:
                folders.append(name)
        elif (
            name in _NAMES
            or is_dotenv(name)
            or not (entry.is_file(follow_symlinks=False) or entry.is_symlink())
        ):
            names.append(name)
    return (status.st_ctime_ns, status.st_ino, names, folders), len(entries)
