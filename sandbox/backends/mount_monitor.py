"""Noticing that a guard has fallen off. That happens when the host replaces a file, as editors and git do."""

import os
import select
from collections.abc import Callable, Sequence

from sandbox.backends.base import RunContext
from sandbox.filesystem.mounts import Mounts
from sandbox.filesystem.protected import is_socket, recent_sockets
from sandbox.util import mountinfo

_INTERVAL = 1.0  # Seconds. A rename on the host, or a new socket, raises no event.


class MountMonitor:
    """`mend` is given pairs of an access and a path, and says whether it could mount them all again."""

    def __init__(
        self, pid: int, mounts: Mounts, context: RunContext, mend: Callable[[Sequence[tuple[str, str]]], bool]
    ) -> None:
        self._pid, self._mounts, self._context, self._mend = pid, mounts, context, mend
        self._granted = {mount.path for mount in mounts if mount.role == "socket" and mount.access == "read"}
        self._guards: dict[str, str] = {mount.path: mount.access for mount in mounts.restrictions()}
        self._missing = False
        self._table = os.open(f"/proc/{pid}/mountinfo", os.O_RDONLY)
        self._changes = select.epoll()
        self._changes.register(self._table, select.EPOLLPRI)
        context.loop.on_readable(self._changes.fileno(), self._check)
        self._cancel = context.loop.later(_INTERVAL, self._tick)

    def close(self) -> None:
        self._cancel()
        self._context.loop.forget(self._changes.fileno())
        self._changes.close()
        os.close(self._table)

    def _tick(self) -> None:
        new = {path for path in recent_sockets() - self._granted if self._mounts.shows(path)}
        self._guards |= dict.fromkeys(new, "hide")
        self._check()

    def _check(self) -> None:
        if self._guards:
            self._mend_fallen()
        self._cancel()
        self._cancel = self._context.loop.later(_INTERVAL / 4 if self._missing else _INTERVAL, self._tick)

    def _mend_fallen(self) -> None:
        try:
            mounted = {each.path for each in mountinfo.read(self._pid)}
        except OSError:  # The sandbox has ended.
            return
        absent = sorted(self._guards.keys() - mounted, key=lambda path: path.split("/"))
        self._missing = bool(absent)
        root = f"/proc/{self._pid}/root"
        for path in absent:
            if os.path.lexists(root + path):
                # A file that is replaced again just as we mount on it is worth another try.
                mended = any(self._mend([(self._guards[path], path)]) for _ in range(3))
                if not mended and os.path.lexists(root + path):
                    self._context.abort(f"{path} was replaced on the host and could not be guarded again")
                    return
                self._note(path)

    def _note(self, path: str) -> None:
        self._context.log_guard(path, "guarded again")
        if self._guards[path] != "write" and not is_socket(path):
            self._context.warn(f"{path} was replaced on the host, and was unguarded for a moment")
