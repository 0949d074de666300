"""Where overlayfs can be used, and how it marks deletions."""

import os
import stat
import sys
from contextlib import suppress

from sandbox.util import mountinfo
from sandbox.util.pathnames import within

# An upper layer needs whiteouts and user attributes. A lower one needs stable names, owners and times.
_UPPER_FILE_SYSTEMS = frozenset({"ext4", "xfs", "btrfs", "f2fs", "bcachefs"})
_LOWER_FILE_SYSTEMS = _UPPER_FILE_SYSTEMS | {"tmpfs", "zfs", "overlay"}


def is_supported(root: str, store: str) -> bool:
    """Whether an overlay can be mounted on `root`, with its upper layer in `store`."""
    try:
        kinds = {mounted.path: mounted.kind for mounted in mountinfo.read("self")}
        owner = os.stat(root)
    except OSError:
        return False

    def kind(path: str) -> str:
        return kinds.get(max((point for point in kinds if within(path, point)), key=len, default=""), "")

    return (
        kind(store) in _UPPER_FILE_SYSTEMS
        and kind(root) in _LOWER_FILE_SYSTEMS
        and not within(store, root)
        and not any(point != root and within(point, root) for point in kinds)
        # Only our own ids exist in the sandbox's namespace, and a file with others cannot be copied up.
        and (owner.st_uid, owner.st_gid) == (os.getuid(), os.getgid())
    )


def is_whiteout(status: os.stat_result) -> bool:
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == 0


def make_whiteout(path: str) -> None:
    os.mknod(path, stat.S_IFCHR, 0)


def make_opaque(folder: int) -> None:
    if sys.platform == "linux":
        os.setxattr(folder, "user.overlay.opaque", b"y")


def is_opaque(folder: int) -> bool:
    """Whether a folder replaces the one below it instead of adding to it."""
    if sys.platform == "linux":
        with suppress(OSError):
            return os.getxattr(folder, "user.overlay.opaque") == b"y"
    return False
