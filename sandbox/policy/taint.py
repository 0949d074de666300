"""Tells whether a sandbox could have written a path, in this run or in any earlier one.

A folder that a sandbox has been able to write is tainted for good. The host never takes a program from it. Users
also work in such folders, so a config file, a symlink or a git pointer there is judged by its ctime, which a
sandbox cannot set: it is suspect if it changed while a sandbox could write it. The user can vouch for any one
file with `sandbox trust`.
"""

import os
import shlex
from collections.abc import Iterable
from functools import cache, cached_property

from sandbox.policy import taint_store, trust
from sandbox.policy.taint_store import NEVER, GuardKind, Guards
from sandbox.util import paths
from sandbox.util.birth import birth_time
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import Trace, ancestors, link_target, trace, within, within_any

_SECOND = 10**9
_MANY_PERIODS = 200
_LOST = "lost"


class Taint:
    """Lookups are cached, so make a new one for each run.

    `current` lists the real paths of this run's workspace and writable grants. They count as tainted even on
    the first run, since the user may have cloned a hostile project.
    """

    def __init__(self, current: Iterable[str] = ()) -> None:
        self.current = list(current)
        self._is_root, self._periods = cache(taint_store.is_tainted), cache(taint_store.periods)
        self._read_guards = cache(taint_store.guards_below)

    @cached_property
    def _always_hidden(self) -> list[str]:
        """Every lookup starts here, so this is also where the list is checked, on first use."""
        taint_store.check()
        home = trace(str(paths.home())).real
        return [f"{home}/{folder}" for folder in paths.OWN_FOLDERS_IN_HOME]

    @cached_property
    def guards(self) -> Guards:
        """What earlier runs have asked to be guarded below this run's folders."""
        return {key: value for root in self.current for key, value in self._guards_below(root).items()}

    @property
    def guard_links(self) -> list[str]:
        """The symlinks among those."""
        return [path for (kind, path), value in self.guards.items() if kind == "link" and value]

    def captures_in(self, top: str) -> list[str]:
        """The files of captured traffic at or below the real path `top` that are still there."""
        guards = self._guards_below(
            top if top in self.current or os.path.isdir(top) else os.path.dirname(top)
        )
        captures = {
            path: value for (kind, path), value in guards.items() if kind == "capture" and within(path, top)
        }
        return [path for path, value in captures.items() if file_identity(path) == value]

    def covers(self, real: str) -> bool:
        """Whether the real path `real` lies in a tainted folder."""
        return self.is_current(real) or bool(self.past_roots(real))

    def is_current(self, real: str) -> bool:
        return within_any(real, self.current)

    def past_roots(self, real: str) -> list[str]:
        """The stored tainted folders that hold `real`."""
        if self._is_always_hidden(real):
            return []
        return [folder for folder in (real, *ancestors(real)) if self._is_root(folder)]

    def is_hostile(self, path: str) -> bool:
        """Whether the host must not run or load `path`: it or a symlink on the way is tainted and not trusted."""
        return any(self.covers(step) and not trust.is_vouched_for(step) for step in trace(path).steps)

    def was_changed(self, real: str, *, or_moved: bool = True) -> bool:
        """Whether the file or symlink at `real` last changed while a sandbox could write it.

        Renaming a folder moves what is in it without changing that, so with `or_moved` the folders above count.
        """
        roots, changed = self.past_roots(real), ctime(real)
        parents = [
            (root, folder)
            for root in roots
            for folder in ancestors(real)
            if or_moved and within(folder, root)
        ]
        if any(self._is_in_a_period(root, ctime(folder)) for root, folder in parents if folder != root):
            return True
        if not roots or self.stored("unchanged", real) == str(changed):
            return False
        written = _write_time(real)
        if any(self._is_in_a_period(root, time) for root in roots for time in {changed, written}):
            return True
        # If the last change was no write, as when the user removes a hard link to it, the write's time is unknown.
        if abs(changed - written) > _SECOND // 4 and any(
            self._periods(root).overlap(0, changed) for root in roots
        ):
            return True
        # No later run can change the answer for this ctime, and after thousands of runs it is slow to find.
        if any(len(self._periods(root)) > _MANY_PERIODS for root in roots):
            self.remember({("unchanged", real): str(changed)})
        return False

    def is_being_written(self, real: str) -> bool:
        """Whether a run that can write `real` is going on, or never got to its clean-up."""
        return any(self._periods(root).overlap(NEVER, NEVER) for root in self.past_roots(real))

    def planted_link(self, resolved: Trace, *, strict: bool = True) -> str | None:
        """The first symlink on the way to a path that a sandbox could have made, and the user has not trusted.

        Git on the host can check out a symlink that a sandbox committed. So with `strict`, a symlink in a tainted
        folder is accepted only if it is older than the taint.
        """
        for link, _ in resolved.links:
            later = (self._periods(root).overlap(0, ctime(link)) for root in self.past_roots(link))
            made = not self._is_known_link(link) and self.was_changed(link)
            suspect = self.is_current(link) or made or (strict and any(later))
            if suspect and not trust.is_vouched_for(link):
                return link
        return None

    def is_users_link(self, link: str) -> bool:
        """Whether a symlink is the user's own, as opposed to one that a sandbox made."""
        return (
            self._is_known_link(link)
            or not self.was_changed(link, or_moved=False)
            or trust.is_vouched_for(link)
        )

    def expected_target(self, link: str) -> str | None:
        """Where a remembered symlink should lead. It is empty if the user has let it go, and None if it is unknown."""
        state = self.stored("link", link)
        return state and state.partition(" ")[2]

    def check_guard_links(self) -> None:
        """Raise if a symlink that a guard depends on has changed, and a run's clean-up has not put it back."""
        for link in (link for link in self.guard_links if not self._is_known_link(link)):
            target, is_lost = self.expected_target(link), self.guards["link", link].startswith(_LOST)
            if self.is_being_written(link) or (is_lost and link_target(link) != target):
                cure = (
                    f"put it back as a symlink to {target}"
                    if is_lost
                    else "let that run end, which puts it back"
                )
                accept = "sandbox trust" if os.path.islink(link) else "sandbox trust --revoke"
                raise PolicyError(
                    f"the symlink {link} decides what is guarded, and has changed while a run could write it\n"
                    f"{cure}; or if the change is yours: {accept} {shlex.quote(link)}"
                )
            self.guards["link", link] = ""
            taint_store.add_guards({("link", link): ""})

    def resolve(self, path: str | os.PathLike[str]) -> str:
        """The real path of a path that the user named. Raises PolicyError if a planted symlink redirects it."""
        resolved = trace(
            os.fspath(path) if os.path.isabs(path) else os.path.join(self._working_folder(), path)
        )
        if link := self.planted_link(resolved, strict=False):
            raise planted_link_error(link, resolved.real)
        return resolved.real

    def remember(self, guards: Guards) -> None:
        """Store what later runs must guard too."""
        news = {key: value for key, value in guards.items() if self.stored(*key) != value}
        taint_store.add_guards(
            {key: value for key, value in news.items() if not self._is_always_hidden(key[1])}
        )

    def _is_known_link(self, link: str) -> bool:
        return self.covers(link) and self.stored("link", link) == _link_state(link)

    def _guards_below(self, folder: str) -> Guards:
        return {} if self._is_always_hidden(folder) else self._read_guards(folder)

    def stored(self, kind: GuardKind, path: str) -> str | None:
        known = self.guards if self.is_current(path) else self._guards_below(os.path.dirname(path))
        return known.get((kind, path))

    def _is_in_a_period(self, root: str, changed: int) -> bool:
        # A time in whole seconds suggests a file system that rounds it down.
        slack = 0 if changed % _SECOND else 2 * _SECOND
        return self._periods(root).overlap(changed, changed + slack)

    @staticmethod
    def _working_folder() -> str:
        """As the user typed it to `cd`, since the shell may have followed a planted symlink."""
        typed, real = os.environ.get("PWD", ""), os.getcwd()
        return typed if os.path.isabs(typed) and os.path.realpath(typed) == real else real

    def _is_always_hidden(self, real: str) -> bool:
        return within_any(real, self._always_hidden)


def link_guards(links: Iterable[str]) -> Guards:
    """What to remember of symlinks, so that a later run can tell whether they were touched."""
    return {("link", link): _link_state(link) for link in links}


def remember_restoration(link: str, target: str) -> bool:
    """Store whether `link` leads to `target` again, and return that. If not, later runs there are refused."""
    state = _link_state(link)
    is_back = state.partition(" ")[2] == target
    taint_store.add_guards({("link", link): state if is_back else f"{_LOST} {target}"})
    return is_back


def file_identity(path: str) -> str:
    """An inode's number alone is soon reused. It is empty for a missing file."""
    try:
        return f"{os.lstat(path).st_ino} {birth_time(path)}"
    except OSError:
        return ""


def _link_state(link: str) -> str:
    return f"{ctime(link)} {link_target(link) or ''}"


def _write_time(path: str) -> int:
    try:
        return os.lstat(path).st_mtime_ns
    except OSError:
        return NEVER


def planted_link_error(link: str, real: str) -> PolicyError:
    return PolicyError(
        f"{link} is a symlink that a sandbox could have made, and it leads to {real}\n"
        f"if you mean that path, use that name; if the symlink is yours: sandbox trust {shlex.quote(link)}"
    )


def ctime(path: str) -> int:
    """A path that has vanished counts as changing now."""
    try:
        return os.lstat(path).st_ctime_ns
    except OSError:
        return NEVER
