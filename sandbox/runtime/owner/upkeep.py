"""What a named sandbox does between commands, so that each is guarded as a run of its own would be.

While no process is inside, nothing there can race with the host. So the quarantine scan can run, whatever changes in
the workspace is the user's doing, and no timer is needed.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from itertools import islice

from sandbox.filesystem import dotenv, git, quarantine
from sandbox.filesystem.mounts import Mount
from sandbox.filesystem.plan import MountPlan
from sandbox.filesystem.scan import Scanner
from sandbox.filesystem.sensitive import AUTORUN_NAMES, is_dotenv
from sandbox.policy.taint import ctime
from sandbox.runtime import post_run_scan
from sandbox.runtime.session import Session
from sandbox.util.errors import PolicyError, SandboxError
from sandbox.util.eventloop import EventLoop
from sandbox.util.pathnames import within, within_any
from sandbox.util.text import listing

_TICK_SECONDS = 5
_PROXY_IDLE_SECONDS = 30  # It takes more memory than all the rest, and about half a second to start again.
_MAX_FOLDERS_COMPARED = 100


class Upkeep:
    def __init__(self, loop: EventLoop, session: Session) -> None:
        self.added: list[Mount] = []  # The restrictions that were not in the plan at the start.
        self._loop, self._session, self._workspace = loop, session, str(session.workspace)
        name = session.run_config.name
        self._restart = f"sandbox stop {name} && sandbox up {name}"
        self._scanners = {scanner.root: scanner for scanner in session.mount_plan.scanners}
        if self._workspace not in self._scanners:
            self._scanners[self._workspace] = Scanner(self._workspace)
        self._roots = {root: os.stat(root) for root in self._scanners}
        self._known = self._matches()  # The sensitive paths that are guarded, or that need not be.
        # While it is idle: each sensitive path that appeared while it was not, with the time of its last change.
        self._unguarded: dict[str, int] | None = None
        self._reported: dict[str, int] = {}
        self._announced: set[str] = set()
        self._has_commands = False
        self._cancel_timer: Callable[[], object] = lambda: None
        if (end_fd := session.instance.end_fd) is not None:
            loop.on_readable(end_fd, lambda: session.abort("its processes were killed from outside"))
        self._rest([])

    def before_command(self) -> None:
        """Raises SandboxError if the command must not run."""
        if problem := self._moved_root():
            raise SandboxError(problem)
        if self._unguarded is not None:
            edited = {path for path, stamp in self._unguarded.items() if _last_change(path) != stamp}
            self._guard(self._matches() - self._known - self._unguarded.keys() | edited)
            post_run_scan.set_idle(self._session.run, False)
            self._unguarded = None
            self._cancel_timer()
            if monitor := self._session.instance.monitor:
                monitor.resume()
            self._session.disk.resume()
            self._cancel_timer = self._loop.later(_TICK_SECONDS, self._tick)
        self._has_commands = True

    def after_command(self, *, is_last: bool) -> None:
        self._has_commands = not is_last
        if self._unguarded is None and not self._rest_if_empty():
            session = self._session
            if new := self._first_time(quarantine.unchecked(session.baseline, session.mount_plan.scanners)):
                session.warn(
                    f"the host may run or obey what is new in {new}\n"
                    "that is checked only when nothing runs in the sandbox; until then, be wary of git there"
                )
            self._warn_of_dotenv_files(self._matches())

    def _tick(self) -> None:
        if not self._rest_if_empty():
            self._session.run_log.checkpoint()
            self._cancel_timer = self._loop.later(_TICK_SECONDS, self._tick)

    def _rest_if_empty(self) -> bool:
        if self._has_commands or not self._session.instance.is_empty():
            return False
        self._session.warn(*filter(None, [self._moved_root()]))
        self._rest(self._session.quarantine_scan(self._is_news).new_git_dirs)
        return True

    def _rest(self, new_git_dirs: list[str]) -> None:
        session, matches = self._session, self._matches()
        self._cancel_timer()
        if session.instance.monitor:
            session.instance.monitor.pause()
        session.disk.pause()
        self._warn_of_dotenv_files(matches)
        self._known &= matches
        self._unguarded = {path: _last_change(path) for path in (*(matches - self._known), *new_git_dirs)}
        post_run_scan.set_idle(session.run, True)
        session.run_log.checkpoint()
        if session.proxy.is_running:
            self._cancel_timer = self._loop.later(_PROXY_IDLE_SECONDS, session.proxy.stop_until_needed)

    def _matches(self) -> set[str]:
        return {path for scanner in self._scanners.values() for path in scanner.scan().matches}

    def _moved_root(self) -> str | None:
        """A mount follows its folder, but every check on the host goes by the path."""
        for root, before in self._roots.items():
            with suppress(OSError):
                if os.path.samestat(before, os.stat(root)):
                    continue
            return (
                f"{root} has been moved or replaced, and the sandbox still has the old folder, unchecked\n"
                f"to use the one that is there now: {self._restart}"
            )
        return None

    def _is_news(self, path: str) -> bool:
        """A file that the host may run is reported again only if it has changed."""
        before, self._reported[path] = self._reported.get(path), _last_change(path)
        return before != self._reported[path]

    def _first_time(self, paths: list[str]) -> str:
        new = sorted(set(paths) - self._announced)
        self._announced.update(new)
        return listing(new, self._workspace)

    def _warn_of_dotenv_files(self, matches: set[str]) -> None:
        """A command may have made one for the next to read, so it is not hidden."""
        plan, added = self._session.mount_plan, {mount.path for mount in self.added}
        found = (path for path in matches - self._known - self._announced - added if not plan.mounts.at(path))
        masked = dotenv.masks(list(filter(_is_dotenv, found)), plan.taint)
        secret = [name for name, _ in masked if self._is_exposed(name, is_hidden=True)]
        if new := self._first_time(secret):
            self._session.warn(
                f"{new} appeared while commands ran, so the sandbox can read it\nto hide it: {self._restart}"
            )

    def _guard(self, users: set[str]) -> None:
        """Such as a dotenv file or a repository that the user has added or edited since the last command."""
        session, files = self._session, self._session.policy.filesystem
        if not (session.capabilities.mounts and (users or files.hide or files.protect)):
            return
        tops = [path.removesuffix("/HEAD") for path in users]
        try:
            plan = session.plan_mounts()
        except PolicyError as error:
            raise SandboxError(f"{error}\nto start it afresh: {self._restart}") from None
        if mounts := self._missing_mounts(plan, tops):
            if not (session.instance.monitor and session.instance.monitor.add(mounts)):
                paths = [mount.path for mount in mounts if mount.role != "anti-rename"]
                raise SandboxError(
                    f"{session.backend} cannot guard what is new since the sandbox started: "
                    f"{listing(paths, self._workspace)}\nrestart it: {self._restart}"
                )
            self.added += mounts
        if users:
            self._known |= users
            # They are the user's, so the quarantine scan must leave them as they are.
            now, before = quarantine.baseline(plan), session.baseline
            before.present |= {path: to for path, to in now.present.items() if within_any(path, tops)}
            before.absent += (path for path in now.absent if within_any(path, tops))
            post_run_scan.save_baseline(session.run, before)

    def _missing_mounts(self, plan: MountPlan, tops: list[str]) -> list[Mount]:
        current, added = self._session.mount_plan.mounts, {mount.path for mount in self.added}
        fresh = [m for m in plan.mounts.restrictions() if not (current.at(m.path) or m.path in added)]
        needed = [
            mount
            for mount in fresh
            if (mount.overrides_grants or within_any(mount.path, tops))
            and self._is_exposed(mount.path, is_hidden=mount.overrides_grants or mount.role == "hidden")
        ]
        pins = (
            m for m in fresh if m.role == "anti-rename" and m not in needed and current.is_visible(m.path)
        )
        return [*needed, *(pin for pin in pins if any(within(mount.path, pin.path) for mount in needed))]

    def _is_exposed(self, path: str, *, is_hidden: bool) -> bool:
        """Under review, a path that is only protected by default needs no mount: a change is held and flagged."""
        staged = self._session.staged
        in_overlay = is_hidden and within_any(path, list(staged.overlays) if staged else [])
        return in_overlay or self._session.mount_plan.mounts.is_visible(path)


def _is_dotenv(path: str) -> bool:
    return is_dotenv(os.path.basename(path))


def _last_change(path: str) -> int:
    """To a sensitive path. In a git folder, only the config and the hooks count."""
    if os.path.basename(path) in AUTORUN_NAMES:
        folders = islice(os.walk(path), _MAX_FOLDERS_COMPARED)
        return max(
            map(ctime, (path, *(f"{top}/{name}" for top, _, names in folders for name in (".", *names))))
        )
    if os.path.isdir(path):
        parts = (f"{path}/{name}" for name in ("hooks", *git.CONFIGS))
        return max(map(ctime, filter(os.path.lexists, parts)), default=0)
    return ctime(path) if _is_dotenv(path) else 0
