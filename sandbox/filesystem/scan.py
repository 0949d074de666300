"""Scan a folder for sensitive names. Listings are cached, so a rescan costs one stat per folder, not per file."""

import json
import os
import stat
import time
from contextlib import suppress
from dataclasses import dataclass, field

from sandbox.filesystem.sensitive import AUTORUN_NAMES, is_dotenv
from sandbox.util import paths

# Names are found in the root and in folders down to this many levels below it.
MAX_DEPTH = 3
_SENSITIVE_NAMES = AUTORUN_NAMES | {".git", "HEAD"}
_SKIPPED_FOLDERS = frozenset({".git", "node_modules"})
# With fewer directory entries than this, listing again costs less than a cache on disk.
_MIN_ENTRIES_TO_CACHE = 2000
_CACHE_VERSION = [1, MAX_DEPTH, sorted(_SENSITIVE_NAMES)]

# A folder's ctime and inode number, its matching names, and its subfolders.
_Listing = tuple[int, int, list[str], list[str]]


@dataclass
class ScanResult:
    # AUTORUN_NAMES, `.git`, `HEAD`, dotenv files, and special files such as sockets.
    matches: list[str] = field(default_factory=list)
    # Folders that the scan had no permission to list.
    unreadable: list[str] = field(default_factory=list)


class Scanner:
    """Scans one root. A folder is listed again only if its ctime has changed, which a sandbox cannot forge."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._cache_file = paths.workspace_state(root) / "survey.json"
        self._listings: dict[str, _Listing] = {}
        with suppress(OSError, ValueError):
            version, listings = json.loads(self._cache_file.read_bytes())
            self._listings = listings if version == _CACHE_VERSION else {}

    def scan(self) -> ScanResult:
        """Scan breadth first, without following symlinks."""
        result, cacheable, entry_count = ScanResult(), {}, 0
        now = time.time_ns()
        level = [self.root]
        for _ in range(MAX_DEPTH + 1):
            folders, level = level, []
            for folder in folders:
                try:
                    status = os.lstat(folder)
                    listing = self._listings.get(folder)
                    if listing and listing[0] == status.st_ctime_ns and listing[1] == status.st_ino:
                        cacheable[folder] = listing
                    elif stat.S_ISDIR(status.st_mode):
                        listing, count = _list_folder(folder, status)
                        if is_cacheable(status.st_ctime_ns, now):
                            cacheable[folder] = listing
                            entry_count += count
                    else:
                        continue
                except PermissionError:
                    result.unreadable.append(folder)
                except (FileNotFoundError, NotADirectoryError):
                    pass
                else:
                    _, _, names, subfolders = listing
                    if names:
                        result.matches += [f"{folder}/{name}" for name in names]
                    if subfolders:
                        level += [f"{folder}/{name}" for name in subfolders]
        self._listings = cacheable
        if entry_count > _MIN_ENTRIES_TO_CACHE:
            with suppress(OSError):
                paths.replace_file(self._cache_file, json.dumps([_CACHE_VERSION, cacheable]).encode())
        return result


def is_cacheable(ctime_ns: int, now_ns: int) -> bool:
    """Whether a ctime is old enough to cache: a second change in the same clock tick would not alter it.

    A ctime in whole seconds suggests a file system with a coarse clock.
    """
    return now_ns - ctime_ns > (30_000_000 if ctime_ns % 10**9 else 3 * 10**9)


def _list_folder(folder: str, status: os.stat_result) -> tuple[_Listing, int]:
    """The listing of a folder, and how many entries it has."""
    if not os.access(folder, os.X_OK):
        raise PermissionError
    names, folders = [], []
    with os.scandir(folder) as scan:
        entries = list(scan)
    for entry in entries:
        name = entry.name
        if entry.is_dir(follow_symlinks=False):
            if name in _SENSITIVE_NAMES:
                names.append(name)
            if name not in _SKIPPED_FOLDERS:
                folders.append(name)
        elif (
            name in _SENSITIVE_NAMES
            or is_dotenv(name)
            or not (entry.is_file(follow_symlinks=False) or entry.is_symlink())
        ):
            names.append(name)
    return (status.st_ctime_ns, status.st_ino, names, folders), len(entries)
