"""Stops a run when the host replaces a protected path or opens a socket in a shared folder.

Unlike bubblewrap's, the mounts of a running container cannot be changed.
"""

import os
from collections.abc import Iterable
from contextlib import suppress

from sandbox.backends.base import RunContext
from sandbox.filesystem.mounts import Mount, Mounts
from sandbox.filesystem.protected import forget_sockets, recent_sockets

_POLL_SECONDS = 0.25


class DockerMountMonitor:
    def __init__(self, mounts: Mounts, context: RunContext, *, check_sockets: bool) -> None:
        self._mounts, self._context, self._check_sockets = mounts, context, check_sockets
        self._open_fds: dict[str, int] = {}  # Kept open, so that no new file can reuse the inode number.
        self._original_stats: dict[str, os.stat_result] = {}
        for path in (
            mount.path for mount in mounts.restrictions() if mounts.is_visible(os.path.dirname(mount.path))
        ):
            with suppress(OSError):
                self._original_stats[path] = os.lstat(path)
                self._open_fds[path] = os.open(path, getattr(os, "O_PATH", os.O_NONBLOCK) | os.O_NOFOLLOW)
        self._cancel_timer = context.loop.later(_POLL_SECONDS, self._tick)

    def check(self) -> None:
        for path, before in self._original_stats.items():
            with suppress(OSError):
                if os.path.samestat(before, os.lstat(path)):
                    continue
            self._context.abort(
                f"{path} was replaced or removed on the host, and Docker cannot guard it again"
            )
        for path in recent_sockets() if self._check_sockets else ():
            over = self._mounts.covering(path)
            if over and self._mounts.is_visible(path) and over.role not in ("socket", "system", "toolchain"):
                self._context.abort(
                    f"the host opened the socket {path}, which Docker cannot hide from a running sandbox"
                )

    def pause(self) -> None:
        self._cancel_timer()

    def resume(self) -> None:
        self._cancel_timer()
        forget_sockets()
        self._tick()

    def add(self, mounts: Iterable[Mount]) -> bool:
        return False

    def close(self) -> None:
        self._cancel_timer()
        while self._open_fds:
            os.close(self._open_fds.popitem()[1])

    def _tick(self) -> None:
        self._cancel_timer = self._context.loop.later(_POLL_SECONDS, self._tick)
        self.check()
