"""The system folders that every sandbox can read. /etc is allowlisted by entry, since it also holds secrets."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress

from sandbox.filesystem.listing import existing
from sandbox.filesystem.mounts import Mount
from sandbox.util import facts

_DATA = facts.load("filesystem/system.toml")
_SYSTEM_FOLDERS: Sequence[str] = _DATA["folders"]
_ETC = tuple(_DATA["etc"])


def system_mounts() -> Iterator[Mount]:
    """A mount for each listed path that is a symlink or is world-readable on this host."""
    for path in (*_SYSTEM_FOLDERS, *existing("/etc", _ETC)):
        with suppress(OSError):
            mode = os.lstat(path).st_mode
            if stat.S_ISLNK(mode):
                yield Mount(path, "link", "system", "as on the host", os.readlink(path), False)
            elif mode & stat.S_IROTH:
                yield Mount(path, "read", "system", "part of the system", None, stat.S_ISDIR(mode))
