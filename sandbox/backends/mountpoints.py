"""Making sure that mounts land where the plan says, although a sandbox may have laid symlinks in the way."""

import os
import stat
from collections.abc import Container

from sandbox.backends import masks
from sandbox.filesystem.mounts import Mount, Mounts
from sandbox.filesystem.plan import MountPlan
from sandbox.util.errors import SandboxError


def check_mount_targets(mounts: Mounts) -> None:
    for mount in mounts:
        above = mounts.above(mount.path)
        if above and above.source and above.access == "write":
            _clear_way(mount, above)


def _clear_way(mount: Mount, above: Mount) -> None:
    """Before 0.12, bubblewrap follows a symlink when it makes a mount point, and makes it on the host."""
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
        if above.role != "private" or stat.S_ISDIR(mode):
            raise SandboxError(f"{path} is in the way of {mount.path}; remove it")
        os.unlink(path)
        return


def verify(mount_plan: MountPlan, overlays: Container[str], pid: int) -> None:
    """Another sandbox on the same folders could have swapped a path for a symlink while we were starting."""
    for mount in mount_plan.mounts:
        above = mount_plan.mounts.above(mount.path)
        exposed = mount.role in ("workspace", "grant") or (above and above.access == "write")
        if exposed and not mount.source and mount.path not in overlays and not _has_landed(mount, pid):
            raise SandboxError(f"{mount.path} was replaced while the sandbox was starting; try again")


def _has_landed(mount: Mount, pid: int) -> bool:
    try:
        inside = os.lstat(f"/proc/{pid}/root{mount.path}")
        if mount.access in masks.MODES and not mount.folder:
            return os.path.samestat(inside, os.stat(masks.path(mount.access)))
        if mount.access == "hide":
            return inside.st_dev != os.lstat(f"/proc/{pid}/root{os.path.dirname(mount.path)}").st_dev
        return not mount.from_host or os.path.samestat(inside, _direct_status(mount.path))
    except OSError:
        return False


def _direct_status(path: str) -> os.stat_result:
    descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        if os.readlink(f"/proc/self/fd/{descriptor}") != path:
            raise OSError
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)
