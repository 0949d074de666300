"""Putting a waiting sandbox under its limits, or refusing to run it."""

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
_WEAKER = {
    "memory": "holds for each process alone, and not for shared memory",
    "pids": "also counts this user's processes outside",
    "cpu": "only chooses processors, which a process can choose again",
}


class Limiter:
    def __init__(self, limits: Limits, run: str, context: RunContext) -> None:
        self._limits, self._run, self._context = limits, run, context
        self._cgroups = cgroups.Cgroups()
        self._made: list[str] = []

    def apply(self, pids: list[int], overhead: int, find: Callable[[str], str | None]) -> None:
        """`pids` are all the processes inside, since one left out could be taken over with ptrace."""
        numbers = cgroups.wanted(self._limits, overhead)
        if not numbers:
            return
        known = cgroups.hierarchies()
        places = cgroups.folders(self._run, numbers, known)
        self._made = sorted(set(map(str, places.values())))
        self._context.watchdog.add(cgroups.remove, self._made)
        for name, folder in places.items():
            with suppress(OSError):
                self._cgroups.make(name, numbers[name], folder, known[name], pids)
        if not self._cgroups.held and (busctl := find("busctl")):
            self._cgroups.ask_systemd(busctl, self._run, numbers, pids)
        for name in sorted(numbers.keys() - self._cgroups.held.keys()):
            self._without_cgroup(name, numbers[name], pids)

    def close(self) -> None:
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
        cgroups.remove(self._made)

    def _without_cgroup(self, name: str, number: int, pids: list[int]) -> None:
        possible = name != "pids" or os.getuid() != 0  # RLIMIT_NPROC does not bind root.
        # From Linux 5.14 it counts each user namespace apart, so it is as good as a cgroup.
        release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
        if not (name == "pids" and possible and release >= (5, 14)):
            if not (possible and self._limits.allow_weaker):
                weaker = f"\nor accept a limit that {_WEAKER[name]}: allow_weaker = true under [limits]"
                raise SandboxError(
                    f"{_FLAGS[name]} needs a cgroup with the {name} controller, and this user may make none here\n"
                    "use a systemd login that is delegated that controller, or --backend docker"
                    + (weaker if possible else "")
                )
            self._context.log_guard(_FLAGS[name], "weakened")
            self._context.warn(f"with no cgroup, {_FLAGS[name]} {_WEAKER[name]}")
        for pid in pids:
            if name == "cpu":
                os.sched_setaffinity(pid, sorted(os.sched_getaffinity(0))[: ceil(self._limits.cpus or 1)])
            else:
                kind = resource.RLIMIT_DATA if name == "memory" else resource.RLIMIT_NPROC
                ceiling = resource.getrlimit(kind)[1]
                bound = number if ceiling == resource.RLIM_INFINITY else min(number, ceiling)
                resource.prlimit(pid, kind, (bound, bound))
