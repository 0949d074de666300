"""What a named sandbox does between commands, so that each is guarded as a run of its own would be.

While no process is inside, nothing there can race with the host. So the quarantine scan can run, whatever appears in
the workspace is the user's own, and no timer is needed.
"""

from collections.abc import Callable

from sandbox.filesystem import quarantine
from sandbox.filesystem.mounts import Mount
from sandbox.filesystem.plan import MountPlan
from sandbox.filesystem.scan import Scanner
from sandbox.runtime.session import Session
from sandbox.util.errors import SandboxError
from sandbox.util.eventloop import EventLoop
from sandbox.util.pathnames import within, within_any
from sandbox.util.text import listing

_TICK_SECONDS = 5
_PROXY_IDLE_SECONDS = 30  # It takes more memory than all the rest, and about half a second to start again.


class Upkeep:
    def __init__(self, loop: EventLoop, session: Session) -> None:
        self._loop, self._session, self._workspace = loop, session, str(session.workspace)
        scanners = {scanner.root: scanner for scanner in session.mount_plan.scanners}
        self._scanners = [
            *scanners.values(),
            *([] if self._workspace in scanners else [Scanner(self._workspace)]),
        ]
        self._idle_matches: set[str] | None = (
            None  # The sensitive paths when it last became empty, while it is.
        )
        self._added: set[str] = set()
        self._announced: set[str] = set()
        self._has_commands = False
        self._cancel_timer: Callable[[], object] = lambda: None
        if (end_fd := session.instance.end_fd) is not None:
            loop.on_readable(end_fd, lambda: session.abort("its processes were killed from outside"))
        self._rest()

    def before_command(self) -> None:
        """Raises SandboxError if the command must not run."""
        if self._idle_matches is not None:
            self._guard_new_paths(self._matches() - self._idle_matches)
            self._idle_matches = None
            self._cancel_timer()
            if monitor := self._session.instance.monitor:
                monitor.resume()
            self._cancel_timer = self._loop.later(_TICK_SECONDS, self._tick)
        self._has_commands = True

    def after_command(self, *, is_last: bool) -> None:
        self._has_commands = not is_last
        if self._idle_matches is None and not self._rest_if_empty():
            session = self._session
            new = set(quarantine.unchecked(session.baseline, session.mount_plan.scanners)) - self._announced
            if new:
                self._announced |= new
                session.warn(
                    f"the host may run or obey what is new in {listing(sorted(new), self._workspace)}\n"
                    "that is checked only when nothing runs in the sandbox; until then, be wary of git there"
                )

    def _tick(self) -> None:
        if not self._rest_if_empty():
            self._session.run_log.checkpoint()
            self._cancel_timer = self._loop.later(_TICK_SECONDS, self._tick)

    def _rest_if_empty(self) -> bool:
        if self._has_commands or not self._session.instance.is_empty():
            return False
        self._session.quarantine_scan()
        self._rest()
        return True

    def _rest(self) -> None:
        self._cancel_timer()
        if monitor := self._session.instance.monitor:
            monitor.pause()
        self._idle_matches = self._matches()
        self._session.run_log.checkpoint()
        if self._session.proxy.is_running:
            self._cancel_timer = self._loop.later(_PROXY_IDLE_SECONDS, self._session.proxy.stop_until_needed)

    def _matches(self) -> set[str]:
        return {path for scanner in self._scanners for path in scanner.scan().matches}

    def _guard_new_paths(self, new: set[str]) -> None:
        """Such as a dotenv file or a repository that the user has put in the workspace since the last command."""
        session, files = self._session, self._session.policy.filesystem
        if not (session.capabilities.mounts and (new or files.hide or files.protect)):
            return
        tops = [path.removesuffix("/HEAD") for path in new]
        plan = session.plan_mounts()
        if mounts := self._missing_mounts(plan, tops):
            monitor = session.instance.monitor
            if not (monitor and monitor.add(mounts)):
                paths = [mount.path for mount in mounts if mount.role != "anti-rename"]
                name = session.run_config.name
                raise SandboxError(
                    f"{session.backend} cannot guard what is new since the sandbox started: "
                    f"{listing(paths, self._workspace)}\nrestart it: sandbox stop {name} && sandbox up {name}"
                )
            self._added |= {mount.path for mount in mounts}
        # They are the user's, so the quarantine scan must leave them as they are.
        now, before = quarantine.baseline(plan), session.baseline
        before.present |= {path: target for path, target in now.present.items() if within_any(path, tops)}
        before.absent += (path for path in now.absent if within_any(path, tops))

    def _missing_mounts(self, plan: MountPlan, tops: list[str]) -> list[Mount]:
        current = self._session.mount_plan.mounts
        overlays = list(self._session.staged.overlays) if self._session.staged else []
        fresh = [m for m in plan.mounts.restrictions() if not (current.at(m.path) or m.path in self._added)]
        needed = [
            mount
            for mount in fresh
            if (mount.overrides_grants or within_any(mount.path, tops))
            and (
                current.is_visible(mount.path)
                # Under review, a change to a path that is protected by default is held and flagged.
                or (within_any(mount.path, overlays) and (mount.overrides_grants or mount.role == "hidden"))
            )
        ]
        pins = (
            m for m in fresh if m.role == "anti-rename" and m not in needed and current.is_visible(m.path)
        )
        return [*needed, *(pin for pin in pins if any(within(mount.path, pin.path) for mount in needed))]
