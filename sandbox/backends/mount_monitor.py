"""The mount monitor: restores protective mounts that the kernel detaches, and hides new host sockets.

A mount is detached when the host replaces the file under it by a rename, as editors and git do.
"""

import os
import select
from collections.abc import Callable, Iterable, Sequence

from sandbox.backends.base import RunContext
from sandbox.filesystem.mounts import Mount
from sandbox.filesystem.plan import MountPlan
from sandbox.filesystem.protected import forget_sockets, is_socket, recent_sockets
from sandbox.util import mountinfo

# Polling is needed too: a rename on the host or a new socket causes no mount table event.
_POLL_SECONDS = 1.0


class MountMonitor:
    """Watches the mount table of `pid`. `remount` takes (access, path) pairs, and returns whether all succeeded.

    The table lists anti-rename mounts under `pinned_view`. `anchors` are paths inside that must stay mount points.
    """

    def __init__(
        self,
        pid: int,
        mount_plan: MountPlan,
        context: RunContext,
        remount: Callable[[Sequence[tuple[str, str]]], bool],
        pinned_view: str,
        anchors: Iterable[str] = (),
    ) -> None:
        self._pinned_view, self._plan, self._anchors = pinned_view, mount_plan, set(anchors)
        mounts = mount_plan.mounts
        self._pid, self._mounts, self._context, self._remount = pid, mounts, context, remount
        self._granted_sockets = {
            mount.path for mount in mounts if mount.role == "socket" and mount.access == "read"
        }
        self._expected: dict[str, str] = {mount.path: mount.access for mount in mounts.restrictions()}
        self._any_detached = self.is_paused = False
        self._mountinfo_fd = os.open(f"/proc/{pid}/mountinfo", os.O_RDONLY)
        self._epoll = select.epoll()
        self._epoll.register(self._mountinfo_fd, select.EPOLLPRI)
        context.loop.on_readable(self._epoll.fileno(), self._check)
        self._cancel_timer = context.loop.later(_POLL_SECONDS, self._tick)

    def pause(self) -> None:
        self._cancel_timer()
        self._context.loop.forget(self._epoll.fileno())
        self.is_paused = True

    def resume(self) -> None:
        self._context.loop.on_readable(self._epoll.fileno(), self._check)
        forget_sockets()
        self._tick()
        self.is_paused = False

    def add(self, mounts: Iterable[Mount]) -> bool:
        self._expected |= {mount.path: mount.access for mount in mounts}
        return True

    def close(self) -> None:
        self._cancel_timer()
        self._context.loop.forget(self._epoll.fileno())
        self._epoll.close()
        os.close(self._mountinfo_fd)

    def _tick(self) -> None:
        new_sockets = {
            path for path in recent_sockets() - self._granted_sockets if self._mounts.is_visible(path)
        }
        self._expected |= dict.fromkeys(new_sockets, "hide")
        self._check()

    def _check(self) -> None:
        if self._expected:
            self._remount_detached()
        self._cancel_timer()
        self._cancel_timer = self._context.loop.later(
            _POLL_SECONDS / 4 if self._any_detached else _POLL_SECONDS, self._tick
        )

    def _remount_detached(self) -> None:
        try:
            listed = {mount.path for mount in mountinfo.read(self._pid)}
        except OSError:  # The sandbox has ended.
            return
        if listed and (moved := self._anchors - listed):
            self._context.abort(
                f"a folder above {min(moved)} was renamed, so its files could no longer be guarded"
            )
            return
        mounted = {self._plan.to_host(path).removeprefix(self._pinned_view) for path in listed}
        detached = sorted(self._expected.keys() - mounted, key=lambda path: path.split("/"))
        self._any_detached = bool(detached)
        root = f"/proc/{self._pid}/root"
        for path in detached:
            if os.path.lexists(inside := root + self._plan.to_guest(path)):
                # Retry, since the host may replace the file again during the mount.
                remounted = any(self._remount([(self._expected[path], path)]) for _ in range(3))
                if not remounted and os.path.lexists(inside):
                    self._context.abort(f"{path} was replaced on the host and could not be guarded again")
                    return
                self._report(path)

    def _report(self, path: str) -> None:
        self._context.log_guard(path, "guarded again")
        if self._expected[path] != "write" and not (is_socket(path) or self.is_paused):
            self._context.warn(f"{path} was replaced on the host, and was unguarded for a moment")
