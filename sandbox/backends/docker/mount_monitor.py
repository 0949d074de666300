"""Stopping a run when the host replaces a guarded path. A container's mounts cannot be mended."""

import os
from contextlib import suppress

from sandbox.backends.base import RunContext
from sandbox.filesystem.mounts import Mounts
from sandbox.filesystem.protected import recent_sockets

_INTERVAL = 0.25


class DockerMountMonitor:
    def __init__(self, mounts: Mounts, context: RunContext, *, sockets: bool) -> None:
        self._mounts, self._context, self._sockets = mounts, context, sockets
        self._held: dict[str, int] = {}  # Held open, so that no new file can get the same inode.
        self._known: dict[str, os.stat_result] = {}
        for path in (
            mount.path for mount in mounts.restrictions() if mounts.shows(os.path.dirname(mount.path))
        ):
            with suppress(OSError):
                self._known[path] = os.lstat(path)
                self._held[path] = os.open(path, getattr(os, "O_PATH", os.O_NONBLOCK) | os.O_NOFOLLOW)
        self._cancel = context.loop.later(_INTERVAL, self._tick)

    def check(self) -> None:
        for path, before in self._known.items():
            with suppress(OSError):
                if os.path.samestat(before, os.lstat(path)):
                    continue
            self._context.abort(
                f"{path} was replaced or removed on the host, and Docker cannot guard it again"
            )
        for path in recent_sockets() if self._sockets else ():
            over = self._mounts.over(path)
            if over and self._mounts.shows(path) and over.role not in ("socket", "system", "toolchain"):
                self._context.abort(
                    f"the host opened the socket {path}, which Docker cannot hide from a running sandbox"
                )

    def close(self) -> None:
        self._cancel()
        while self._held:
            os.close(self._held.popitem()[1])

    def _tick(self) -> None:
        self._cancel = self._context.loop.later(_INTERVAL, self._tick)
        self.check()
