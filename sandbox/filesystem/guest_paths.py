"""Where a sandbox's paths are not the host's: a workspace at another place, and an image's own files."""

import os
from collections.abc import Iterator

from sandbox.filesystem import globs
from sandbox.filesystem.mounts import HOST_TOOL_ROLES, Mounts, is_in_image
from sandbox.policy import anchors
from sandbox.policy.models import Filesystem
from sandbox.policy.system_policy import SystemPolicy
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import within


def workspace_place(policy: Filesystem, workspace: str, mounts: Mounts) -> str | None:
    """None if it stays where it is. Its mount point must neither be made in a granted folder, nor cover a mount."""
    if not (at := policy.workspace_at) or at == workspace:
        return None
    for mount in (*filter(None, [mounts.covering(at)]), *mounts.below(at)):
        has_room = mount.role == "private" and mount.access != "parent" and not within(mount.path, at)
        if not has_room and mount.role not in HOST_TOOL_ROLES:
            raise PolicyError(
                f"--workspace-at {at} is in the way of {mount.path} ({mount.why}); choose another path"
            )
    return at


def with_hosts_patterns(policy: Filesystem) -> Filesystem:
    """A pattern that names the workspace as commands find it holds for the workspace too."""
    if not (at := policy.workspace_at):
        return policy
    moved = {}
    for key in ("hide", "protect"):
        bare = (anchors.split(pattern)[1] for pattern in getattr(policy, key))
        absolute = ("/" + pattern.lstrip("/") for pattern in bare if pattern.startswith("/"))
        moved[key] = (
            *getattr(policy, key),
            *(f".{each[len(at) :]}" for each in absolute if within(each, at)),
        )
    return policy.model_copy(update=moved)


def void_patterns(policy: Filesystem, workspace: str, home: str, mounts: Mounts) -> Iterator[str]:
    """Warnings. The system policy's patterns are not the user's to change, and are meant for the host's files."""
    system = SystemPolicy.load()
    for key in ("hide", "protect") if policy.writable_root else ("hide",):
        for pattern in sorted({*getattr(policy, key)} - {*system.imposed_paths(key)}):
            start = os.path.normpath(globs.split(pattern, workspace)[0])
            if is_in_image(start, mounts) and not (
                within(start, home) or within(start, policy.workspace_at or home)
            ):
                yield f"{key} guards only the host's files, and not the image's own {start}"
