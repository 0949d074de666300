"""Applies resource limits to a sandbox before its command starts, or refuses to run it."""

import os
import re
import resource
from collections.abc import Callable
from contextlib import suppress
from math import ceil

from sandbox.backends import cgroups
from sandbox.backends.base import RunContext
from sandbox.policy.models import Limits
from sandbox.policy.units import show_size
from sandbox.util.errors import SandboxError

_FLAGS = {"memory": "--memory", "pids": "--pids", "cpu": "--cpus"}
_FALLBACK_WEAKNESS = {
    "memory": "holds for each process alone, and not for shared memory",
    "pids": "also counts this user's processes outside",
    "cpu": "only chooses processors, which a process can choose again",
}


class Limiter:
    """Enforces limits with cgroups.

    Without a cgroup it falls back on an rlimit or CPU affinity. A weaker fallback needs `allow_weaker`.
    """

    def __init__(self, limits: Limits, run: str, context: RunContext) -> None:
        self._limits, self._run, self._context = limits, run, context
        self._cgroups = cgroups.Cgroups()
        self._folders: list[str] = []

    def apply(self, pids: list[int], overhead: int, find_program: Callable[[str], str | None]) -> None:
        """`pids` must be every process in the sandbox, since a command could ptrace one that was left unlimited."""
        numbers = cgroups.controller_limits(self._limits, overhead)
        if not numbers:
            return
        hierarchies = cgroups.hierarchies()
        folders = cgroups.run_folders(self._run, numbers, hierarchies)
        self._folders = sorted(set(map(str, folders.values())))
        self._context.watchdog.add(cgroups.remove, self._folders)
        for name, folder in folders.items():
            with suppress(OSError):
                self._cgroups.create(name, numbers[name], folder, hierarchies[name], pids)
        if not self._cgroups.enforced and (busctl := find_program("busctl")):
            self._cgroups.create_systemd_scope(busctl, self._run, numbers, pids)
        for name in sorted(numbers.keys() - self._cgroups.enforced.keys()):
            self._apply_fallback(name, numbers[name], pids)

    def close(self) -> None:
        """Warn about each limit that was hit, and remove the cgroups."""
        for name in self._cgroups.reached():
            if name == "memory":
                size = show_size(self._limits.memory or 0)
                self._context.warn(
                    f"a process was killed at the memory limit of {size}\nto allow more: --memory"
                )
            else:
                self._context.warn(
                    f"the limit of {self._limits.pids} processes was reached\nto allow more: --pids"
                )
        cgroups.remove(self._folders)

    def _apply_fallback(self, name: str, number: int, pids: list[int]) -> None:
        has_fallback = name != "pids" or os.getuid() != 0  # RLIMIT_NPROC does not bind root.
        # From Linux 5.14 it is counted per user namespace, so it is as good as a cgroup.
        release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
        if not (name == "pids" and has_fallback and release >= (5, 14)):
            if not (has_fallback and self._limits.allow_weaker):
                weaker = (
                    f"\nor accept a limit that {_FALLBACK_WEAKNESS[name]}: allow_weaker = true under [limits]"
                )
                raise SandboxError(
                    f"{_FLAGS[name]} needs a cgroup with the {name} controller, and this user may make none here\n"
                    "use a systemd login that is delegated that controller, or --backend docker"
                    + (weaker if has_fallback else "")
                )
            self._context.log_guard(_FLAGS[name], "weakened")
            self._context.warn(f"with no cgroup, {_FLAGS[name]} {_FALLBACK_WEAKNESS[name]}")
        for pid in pids:
            if name == "cpu":
                os.sched_setaffinity(pid, sorted(os.sched_getaffinity(0))[: ceil(self._limits.cpus or 1)])
            else:
                kind = resource.RLIMIT_DATA if name == "memory" else resource.RLIMIT_NPROC
                hard_limit = resource.getrlimit(kind)[1]
                bound = number if hard_limit == resource.RLIM_INFINITY else min(number, hard_limit)
                resource.prlimit(pid, kind, (bound, bound))
