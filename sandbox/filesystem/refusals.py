"""Tells whether a running sandbox refuses an access to a path that the same user could have had outside."""

import os
import re
import stat
from collections.abc import Container, Iterable, Sequence
from fnmatch import translate
from functools import cache
from pathlib import Path
from typing import Any, Literal

from sandbox.filesystem import caches
from sandbox.filesystem.mounts import Mount, Mounts
from sandbox.util import facts, mountinfo
from sandbox.util.pathnames import ancestors, moved, within

# look     needs only that the path exists
# write    changes a file that exists, or its attributes
# create   the same, or else makes the file
# new      makes a file that must not exist; `mkdir` a folder, and `make` anything else, such as a symlink
# remove   takes a name out of its folder; `replace` is the other half of a rename
Operation = Literal[
    "look", "read", "execute", "connect", "write", "create", "new", "mkdir", "make", "remove", "replace"
]
# The `access` of each in the record.
ACCESS: dict[Operation, str] = {
    "look": "read",
    "read": "read",
    "execute": "execute",
    "connect": "connect",
    **dict.fromkeys(("write", "create", "new", "mkdir", "make", "remove", "replace"), "write"),
}
_ONLY_IF_MISSING = ("new", "mkdir", "make")
_CREATING = (*_ONLY_IF_MISSING, "create", "replace")
_UNLINKING = ("remove", "replace")


def _data() -> dict[str, Any]:
    return facts.load("filesystem/refusals.toml")


class Refusals:
    """`root` is where the host finds the sandbox's files. `copies` are the paths of copied settings files.

    `workspaces` has the workspace's path on the host and inside, if those differ.
    """

    def __init__(
        self,
        root: str,
        mounts: Mounts,
        home: str,
        copies: Container[str],
        workspaces: tuple[str, str] | None = None,
        has_image: bool = False,
    ) -> None:
        self._workspaces, self._has_image = workspaces, has_image
        self.root, self._mounts, self._home, self._copies = root, mounts, home, copies
        self._host_kinds = {entry.path: entry.kind for entry in mountinfo.read("self")}
        self._routine = _data()["routine"]

    def add(self, mounts: Iterable[Mount]) -> None:
        for mount in mounts:
            self._mounts.add(mount)

    def fixed_folders(self) -> tuple[str, ...]:
        """The system's folders in which the sandbox can change nothing, each with a slash."""
        tops = (m for m in self._mounts if m.role == "system" and m.path.count("/") == 1)
        return tuple(
            f"{top.path}/"
            for top in tops
            if not any(m.layered or m.access in ("write", "scratch") for m in self._mounts.below(top.path))
        )

    def is_refused(self, operation: Operation, real: str) -> bool:
        """`real` is a path in the sandbox with no symlink on the way."""
        if self._workspaces:
            real = moved(real, *reversed(self._workspaces))
        # An image's own files are not the host's, so what would work outside says nothing about them.
        if real.startswith("/proc/") or (self._has_image and not self._mounts.covering(real)):
            return False
        return self._fails_inside(operation, real) and self._works_outside(operation, real)

    def is_routine(self, operation: Operation, real: str, exe: str) -> bool:
        """Whether the program `exe` tries this of its own accord, or the private home stands in for the host's."""
        if within(real, self._home):
            mount, name = self._mounts.covering(real), real[len(self._home) + 1 :]
            if mount and mount.role == "private" and caches.is_package_cache(name):
                return True
            real = f"~/{name}"
        return any(
            _pattern(programs).match(os.path.basename(exe)) and _pattern(*paths).match(real)
            for programs, paths in self._routine.get(ACCESS[operation], {}).items()
        )

    def _fails_inside(self, operation: Operation, real: str) -> bool:
        """For the sandbox's sake, and not for one that the file itself gives, such as its mode."""
        mount = self._mounts.covering(real)
        if operation == "read" and mount and mount.from_host and mount.role != "private":
            return False
        mode, parent = _mode(self._inside(real)), os.path.dirname(real)
        if mode is None:
            if operation in _CREATING and os.access(self._inside(parent), os.X_OK):
                return self._is_read_only(parent)
            if mount and mount.role == "private":  # `mkdir -p` may start with the deepest folder.
                return operation != "mkdir" or mount.access == "parent"
            return not (mount and mount.from_host)
        if operation == "look" or operation in _ONLY_IF_MISSING:
            return False
        if mount and mount.access in ("hide", "blank") and real not in self._copies:
            return True
        if operation in _UNLINKING:  # A mount point cannot be removed.
            return self._is_read_only(parent) or self._mounts.at(real) is not None
        if (
            operation == "connect"
        ):  # A socket that the host made during the run has a mask that is not in the plan.
            return not stat.S_ISSOCK(mode) and mount is not None and mount.from_host
        is_on_disk = stat.S_ISREG(mode) or stat.S_ISDIR(mode)  # A device can be written on a read-only mount.
        return ACCESS[operation] == "write" and is_on_disk and self._is_read_only(real)

    def _works_outside(self, operation: Operation, real: str) -> bool:
        # Looking at /net/NAME would make the host's automounter contact a server that the sandbox has chosen.
        if next(filter(None, map(self._host_kinds.get, (real, *ancestors(real)))), None) == "autofs":
            return False
        parent = os.path.dirname(real)
        if not os.path.lexists(real):
            return operation in _CREATING and os.access(parent, os.W_OK | os.X_OK)
        if operation in _UNLINKING:
            return os.access(parent, os.W_OK | os.X_OK)
        if operation in _ONLY_IF_MISSING:  # For `mkdir -p`, a folder that exists is as good as a new one.
            return operation == "mkdir" and os.path.isdir(real) and os.access(real, os.W_OK)
        if operation == "connect":
            return os.access(real, os.W_OK) and Path(real).is_socket()
        if operation == "execute":
            return os.access(real, os.X_OK) and os.path.isfile(real)
        return os.access(real, os.W_OK if ACCESS[operation] == "write" else os.R_OK)

    def _inside(self, path: str) -> str:
        return self.root + (moved(path, *self._workspaces) if self._workspaces else path)

    def _is_read_only(self, real: str) -> bool:
        try:
            return bool(os.statvfs(self._inside(real)).f_flag & os.ST_RDONLY)
        except OSError:
            return False


def looked_at(program: str, argv: Sequence[str]) -> list[str]:
    """The arguments that a program is known to `stat` before it opens them."""
    if program in _data()["looks_at_sources"]:
        argv = argv[:-1]
    elif program not in _data()["looks_first"]:
        return []
    return [word for word in argv[1:] if word and not word.startswith("-")]


@cache
def _pattern(*globs: str) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, globs)))


def _mode(path: str) -> int | None:
    try:
        return os.lstat(path).st_mode
    except OSError:
        return None
