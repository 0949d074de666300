"""Holds a mount plan to the system policy, whichever setting, variable or pointer each mount came from."""

import os
from collections.abc import Iterator

from sandbox.filesystem import globs
from sandbox.filesystem.mounts import Mounts
from sandbox.policy.anchors import anchored
from sandbox.policy.system_policy import SystemPolicy, is_within_bound
from sandbox.util import paths
from sandbox.util.pathnames import ancestors, within


class Bounds:
    def __init__(self, workspace: str, home: str) -> None:
        self._system, self._workspace, self._home = SystemPolicy.load(), workspace, home

    def drop_toolchains(self, mounts: Mounts) -> list[str]:
        """Remove the toolchains that may not be read, and return them. Nobody asked for those, so it is no error."""
        if self._system.path_bound("read") is None:
            return []
        toolchains = (
            mount.path for mount in mounts if mount.role in ("toolchain", "cache") and mount.from_host
        )
        dropped = [
            path for path in toolchains if not self._system.permits_path("read", path, self._workspace)
        ]
        for path in dropped:
            for mount in mounts.below(path):
                if mount.role == "toolchain" and not mount.from_host:
                    mounts.remove(mount.path)
            mounts.remove(path)
        return dropped

    def denied_from_above(self, key: str, search: globs.Search) -> Iterator[tuple[str, list[str]]]:
        """Each pattern of the system's `hide` or `protect`, with the paths that it would match from a folder above.

        A relative pattern starts at the workspace, so `-C secrets` would otherwise lift a denial of `secrets`.
        """
        folders = [folder for folder in ancestors(self._workspace) if not within(self._home, folder)]
        for pattern in self._system.value("filesystem", key) or ():
            if not os.path.isabs(os.path.expanduser(pattern)):
                for folder in folders[-1:] if globs.split(pattern, "/")[1].startswith("**/") else folders:
                    yield pattern, search.expand(anchored(folder, pattern), self._workspace)

    def check_hidden(self, pattern: str, path: str) -> None:
        """A user's own `hide` leaves a workspace below it visible. The system's does so only for all of home."""
        globs.check_hidden(pattern, path, self._workspace)
        holds_workspace = within(self._workspace, path) and pattern in self._system.imposed_paths("hide")
        if holds_workspace and not any(within(home, path) for home in paths.homes()):
            raise self._system.exceeded(f"the workspace lies in {path}, which the system policy hides")

    def check(self, mounts: Mounts) -> None:
        """Raise PolicyError if the finished plan opens more than the system policy permits."""
        system, workspace = self._system, self._workspace
        if not system.layer.tables and system.workspaces is None:
            return
        for mount in (mount for mount in mounts if mount.from_host and not mount.source):
            key = "sockets" if mount.role == "socket" else mount.access
            if mount.path == workspace or mount.role == "workspace":
                self._check_workspace(mount.path)
            elif mount.role in ("grant", "socket", "toolchain", "cache"):
                permitted = system.permits_path(key, mount.path, workspace)
                system.require(permitted, f"filesystem.{key}", mount.path, system.path_bound(key))
            if key == "write" and within(mount.path, workspace) and system.value("filesystem", "read_only"):
                raise system.exceeded(
                    f"{mount.path} is in the workspace, which the system policy makes read-only"
                )

    def _check_workspace(self, path: str) -> None:
        system = self._system
        if system.workspaces is not None:
            permitted = is_within_bound(path, system.workspaces, None)
            system.require(permitted, "the workspace", path, system.workspaces)
        elif any(path.startswith(f"{home}/.") for home in paths.homes()):
            # Settings and keys live in home's dot folders, and -C must not open what --read may not.
            permitted = system.permits_path("read", path, None)
            system.require(permitted, "the workspace", path, system.path_bound("read"))
