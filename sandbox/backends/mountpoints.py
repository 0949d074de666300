"""Defences against symlink attacks on mount points, whose paths another or an earlier sandbox may control."""

import os
import shutil
import stat
from collections.abc import Callable, Container

from sandbox.backends import masks
from sandbox.filesystem import scratch
from sandbox.filesystem.mounts import Mount, Mounts
from sandbox.filesystem.plan import MountPlan
from sandbox.util.errors import SandboxError
from sandbox.util.files import make_below


def check_mount_targets(mounts: Mounts) -> None:
    """Before mounting, remove or refuse whatever obstructs a mount point in a kept home or a staged copy.

    Before 0.12, bubblewrap follows symlinks when it creates a mount point, and so can create it on the
    host.
    """
    for mount in mounts:
        above = mounts.above(mount.path)
        if above and above.source and above.from_host:
            _check_target(mount, above)


def _check_target(mount: Mount, above: Mount) -> None:
    path = above.source or ""
    parts = os.path.relpath(mount.path, above.path).split("/")
    for depth, part in enumerate(parts, 1):
        path = f"{path}/{part}"
        try:
            mode = os.lstat(path).st_mode
        except FileNotFoundError:
            return
        folder = mount.folder or depth < len(parts)
        if not stat.S_ISLNK(mode) and stat.S_ISDIR(mode) == folder and (folder or mount.access != "link"):
            continue
        if above.role == "private" and stat.S_ISDIR(mode) and _has_only_mount_points(path):
            shutil.rmtree(path)  # It follows no symlink, even one that a running sandbox swaps in.
            return
        if above.role != "private" or stat.S_ISDIR(mode):
            reset = ", or run: sandbox homes --reset" * (above.role == "private")
            raise SandboxError(f"{path} is in the way of {mount.path}; remove it{reset}")
        os.unlink(path)
        return


def _has_only_mount_points(folder: str) -> bool:
    """An earlier run's, which are empty. That happens when the user replaces a granted folder by a symlink."""
    files = (os.lstat(f"{parent}/{name}") for parent, _, names in os.walk(folder) for name in names)
    return not any(stat.S_ISREG(status.st_mode) and status.st_size for status in files)


def make_in_private_folders(mounts: Mounts, run: str) -> None:
    """Docker would make these folders as root, and the user could then neither write nor remove them."""
    for mount in mounts:
        above = mounts.above(mount.path)
        if above and above.role == "private" and above.access != "parent" and mount.role != "toolchain":
            name = os.path.relpath(mount.path if mount.folder else os.path.dirname(mount.path), above.path)
            os.close(make_below(above.source or scratch.host_folder(run, above.path), name))


def verify(
    mount_plan: MountPlan,
    skipped: Container[str],
    pid: int,
    pinned_view: str = "",
    place: Callable[[str], str] = str,
) -> None:
    """After mounting and before any command runs, check that the sandbox of `pid` has the planned files.

    This closes a TOCTOU race: another sandbox on the same folders could swap a path for a symlink
    between planning and mounting. `place` tells where the sandbox has a path of the host.
    """
    for mount in mount_plan.mounts:
        above = mount_plan.mounts.above(mount.path)
        swappable = mount.role in ("workspace", "grant") or (above and above.access == "write")
        if (
            swappable
            and not mount.source
            and mount.path not in skipped
            and not _is_in_place(mount, place(mount.path), pid, pinned_view)
        ):
            raise SandboxError(f"{mount.path} was replaced while the sandbox was starting; try again")


def _is_in_place(mount: Mount, inside: str, pid: int, pinned_view: str) -> bool:
    view = pinned_view if mount.role == "anti-rename" else ""
    try:
        guest_stat = os.lstat(f"/proc/{pid}/root{view}{inside}")
        if mount.access in masks.MODES and not mount.folder:
            return os.path.samestat(guest_stat, os.stat(masks.path(mount.access)))
        if mount.access == "hide":
            return guest_stat.st_dev != os.lstat(f"/proc/{pid}/root{os.path.dirname(inside)}").st_dev
        return not mount.from_host or os.path.samestat(guest_stat, _stat_without_symlinks(mount.path))
    except OSError:
        return False


def _stat_without_symlinks(path: str) -> os.stat_result:
    descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        if os.readlink(f"/proc/self/fd/{descriptor}") != path:
            raise OSError
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)
