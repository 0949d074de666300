"""Lists the folders of a tree for glob searches, once in a run however many globs there are."""

import json
import os
import time
from contextlib import suppress

from sandbox.filesystem.scan import is_cacheable
from sandbox.util import paths

_VERSION = 1
_MIN_NAMES_TO_STORE = 2000

# A folder's ctime and inode number, all its names joined by slashes, and its subfolders.
Listing = tuple[int, int, str, list[str]]


class Listings:
    """With `stored`, they outlast the run, and a folder is listed again only if its ctime has changed."""

    def __init__(self, root: str, *, stored: bool) -> None:
        self._file = paths.state() / "listings" / f"{paths.hashed(root)}.json" if stored else None
        self._earlier: dict[str, Listing] = {}
        self._current: dict[str, Listing] = {}
        self._now, self._new_names = time.time_ns(), 0
        if self._file:
            with suppress(OSError, ValueError, TypeError):
                version, listings = json.loads(self._file.read_bytes())
                self._earlier = listings if version == _VERSION else {}

    def of(self, folder: str) -> Listing:
        """Raises OSError if the folder cannot be searched."""
        if listing := self._current.get(folder):
            return listing
        status, listing = os.lstat(folder), self._earlier.get(folder)
        if not (listing and listing[0] == status.st_ctime_ns and listing[1] == status.st_ino):
            with os.scandir(folder) as scan:
                entries = list(scan)
            if not os.access(folder, os.X_OK):
                raise PermissionError
            changed = status.st_ctime_ns if is_cacheable(status.st_ctime_ns, self._now) else 0
            subfolders = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
            listing = changed, status.st_ino, "/".join([entry.name for entry in entries]), subfolders
            self._new_names += len(entries)
        self._current[folder] = listing
        return listing

    def store(self) -> None:
        if self._file and self._new_names > _MIN_NAMES_TO_STORE:
            self._new_names = 0
            with suppress(OSError):
                paths.replace_file(self._file, json.dumps([_VERSION, self._current]).encode())
