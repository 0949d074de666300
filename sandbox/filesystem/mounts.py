"""Mounts as data: how each path appears in the sandbox. The deepest mount over a path decides."""

from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Literal, NamedTuple

from sandbox.util import regex
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import ancestors, folders_above, within

# read, write  the host's file or folder
# scratch      a fresh, private, writable folder
# parent       a read-only folder that holds only the way to other mounts
# hide         present but unreadable
# blank        an empty, read-only file
# link         a symlink to `source`
Access = Literal["read", "write", "scratch", "parent", "hide", "blank", "link"]
# Why a mount is there. `system`, `toolchain` and `cache` mounts serve the host's programs, which a container replaces.
Role = Literal[
    "system",
    "toolchain",
    "cache",
    "private",
    "workspace",
    "grant",
    "socket",
    "protected",
    "anti-rename",
    "hidden",
    "mandatory",
]
HOST_TOOL_ROLES = ("system", "toolchain", "cache")

# Each mount costs the kernel more than the one before it.
MAX_MOUNTS = 12_000
CAPTURE_REASON = "it holds captured traffic, which is best kept outside the workspace"
_IMAGE_FOLDERS = regex.lazy(r"/(usr|s?bin|lib\w*|etc|var|opt|run)(/|$)|/[^/]*$")
WORKTREE_MARKER = "it tells git that this worktree still exists"


class Mount(NamedTuple):
    """One entry of a mount plan."""

    path: str
    access: Access
    role: Role
    # The reason shown to the user. `explain`, `sandbox why` and review also match on its text.
    why: str
    # Where the content comes from, if not from `path` itself.
    source: str | None = None
    folder: bool = True
    # Whether a private layer takes the writes to this read-only mount, on a backend that can make one.
    layered: bool = False

    @property
    def from_host(self) -> bool:
        return self.access in ("read", "write")

    @property
    def overrides_grants(self) -> bool:
        """Whether a `hide` or `protect` pattern asked for it, or it hides a capture. No grant lifts such a mount."""
        return self.why.startswith(("hidden by ", "protected by ", CAPTURE_REASON))

    def __str__(self) -> str:
        source = f" -> {self.source}" if self.source else ""
        return f"{self.access:<8}{self.path}{source}  ({self.why})"


class Mounts:
    """A set of mounts, with at most one for each path."""

    def __init__(self, mounts: Mapping[str, Mount] | None = None) -> None:
        self._by_path = dict(mounts or {})
        self._sorted: list[Mount] | None = None
        self._parents = folders_above(self._by_path)  # Those of removed mounts stay.

    def __iter__(self) -> Iterator[Mount]:
        """Parents come before their children."""
        if self._sorted is None:
            self._sorted = sorted(self._by_path.values(), key=lambda mount: mount.path.split("/"))
        return iter(self._sorted)

    def __len__(self) -> int:
        return len(self._by_path)

    def copy(self) -> "Mounts":
        return Mounts(self._by_path)

    def add(self, mount: Mount) -> None:
        self._by_path[mount.path], self._sorted = mount, None
        self._parents.update(takewhile(lambda folder: folder not in self._parents, ancestors(mount.path)))

    def remove(self, path: str) -> None:
        self._by_path.pop(path, None)
        self._sorted = None

    def at(self, path: str) -> Mount | None:
        return self._by_path.get(path)

    def above(self, path: str) -> Mount | None:
        """The nearest mount on a folder above `path`."""
        while path != "/":
            if mount := self._by_path.get(path := path.rpartition("/")[0] or "/"):
                return mount
        return None

    def covering(self, path: str) -> Mount | None:
        """The mount that decides how `path` appears: the one at it, or else the nearest above it."""
        return self._by_path.get(path) or self.above(path)

    def below(self, path: str) -> list[Mount]:
        if path not in self._parents:
            return []
        return [mount for mount in self._by_path.values() if mount.path != path and within(mount.path, path)]

    def restrictions(self) -> list[Mount]:
        """The mounts that restrict part of a host folder. The kernel detaches one if the host replaces its path."""
        return [
            mount
            for mount in self
            if (above := self.above(mount.path))
            and above.from_host
            and (mount.role == "anti-rename" or mount.access in {"read", "hide", "blank"} - {above.access})
            and (mount.role, mount.access) != ("socket", "read")
        ]

    def is_visible(self, path: str) -> bool:
        """Whether the host's own `path` is visible in the sandbox."""
        mount = self.covering(path)
        return mount is not None and mount.from_host and mount.source is None

    def is_writable(self, path: str) -> bool:
        """Whether the host's own `path` can be changed from the sandbox."""
        mount = self.covering(path)
        return mount is not None and mount.access == "write" and mount.source is None


def is_in_image(path: str, mounts: Mounts) -> bool:
    """Whether an image would have its own file there. It gets no system mount, nor the masks in one."""
    mount = mounts.covering(path)
    if mount and mount.access in ("hide", "blank"):
        mount = mounts.above(mount.path)
    return (not mount or mount.role in HOST_TOOL_ROLES) and bool(_IMAGE_FOLDERS.match(path))


def check_count(count: int, limit: int = MAX_MOUNTS) -> None:
    if count > limit:
        raise PolicyError(
            f"this run needs {count:,} mounts or more, and the limit is {limit:,}\n"
            "hide or protect whole folders instead of the files in them, or choose a smaller workspace; "
            "under --review, repositories need no mounts"
        )
