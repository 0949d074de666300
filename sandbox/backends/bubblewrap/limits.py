"""Applies the default limits, --memory, --pids and --cpus to a bubblewrap sandbox before it runs anything."""

import os
import re
import resource
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from math import ceil
from pathlib import Path

from sandbox.backends.base import RunContext
from sandbox.backends.limits import cgroups, defaults
from sandbox.backends.limits.report import LimitReport
from sandbox.policy.models import Limits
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

    def __init__(
        self, limits: Limits, run: str, context: RunContext, *, can_change_user: bool = False
    ) -> None:
        self._can_change_user = can_change_user
        self._limits, self._name, self._context = limits, f"sandbox-{run}", context
        self._hierarchies = cgroups.hierarchies()
        asked = {
            "memory": limits.memory,
            "pids": limits.pids,
            "cpu": limits.cpus and round(limits.cpus * cgroups.CPU_PERIOD),
        }
        self._asked = {name: int(number) for name, number in asked.items() if number}
        self._unified = {name for name, each in self._hierarchies.items() if each.version == 2}
        self._pids = limits.pids or defaults.processes(self._hierarchies)
        self._started_in: Path | None = None
        self._cleanup = ExitStack()
        self.report = LimitReport(limits, defaults.shared_memory(limits))

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Start bubblewrap in this block. RLIMIT_NPROC does not bind root, who therefore always needs a cgroup."""
        with ExitStack() as stack:
            hierarchy = self._hierarchies.get("pids")
            needs_another = "pids" in self._unified and self._asked.keys() & self._unified - {"pids"}
            if os.getuid() == 0 and hierarchy and not needs_another:
                with suppress(OSError):
                    stack.enter_context(cgroups.starting_in(folder := self._folder(hierarchy.own), hierarchy))
                    self._started_in = folder
            yield

    def apply(self, pids: list[int], overhead: int, find_program: Callable[[str], str | None]) -> None:
        """`pids` must be every process in the sandbox, since a command could ptrace one that was left unlimited.

        `overhead` is how many processes of ours it will have.
        """
        numbers, report = self._asked | {"pids": self._pids + overhead}, self.report
        if self._started_in:
            with suppress(OSError):  # It has bubblewrap's own process too.
                cgroups.set_limit(self._started_in, "pids", numbers["pids"] + 1, 1)
                report.cgroups["pids"] = self._started_in
        missing = self._asked.keys() - report.cgroups.keys()
        for name in missing & self._hierarchies.keys() - self._unified:
            with suppress(OSError):
                (folder := self._folder(self._hierarchies[name].own)).mkdir(exist_ok=True)
                cgroups.set_limit(folder, name, numbers[name], 1)
                cgroups.move(pids, folder)
                report.cgroups[name] = folder
        if needed := missing & self._unified:
            numbers |= self._apply_unified(needed, numbers, pids, find_program("busctl"))
        for name in sorted(self._asked.keys() - report.cgroups.keys()):
            self._check_fallback(name)
            self._apply_fallback(name, numbers[name], pids)
        if "pids" not in self._asked and "pids" not in report.cgroups and _counts_per_namespace():
            self._apply_fallback("pids", numbers["pids"], pids)
        if "pids" in report.cgroups or os.getuid() != 0:
            report.pids = numbers["pids"] - overhead
        report.memory = numbers["memory"] if "memory" in report.cgroups else None

    def raise_oom_score(self, pid: int, score: int) -> int | None:
        """Returns a descriptor of the process's `oom_score_adj`. A higher score that it has inherited stays."""
        try:
            descriptor = os.open(f"/proc/{pid}/oom_score_adj", os.O_RDWR)
            self._cleanup.callback(os.close, descriptor)
            os.pwrite(descriptor, b"%d" % max(score, int(os.pread(descriptor, 16, 0))), 0)
        except OSError as error:
            self._context.warn(
                f"out of memory, the kernel would not have killed the sandbox first: {error.strerror}"
            )
            return None
        return descriptor

    def close(self) -> None:
        self._cleanup.close()

    def _folder(self, parent: Path) -> Path:
        """The run's cgroup in `parent`, which is not made yet but will be removed."""
        folder = parent / self._name
        self._context.watchdog.add(cgroups.remove, str(folder), True)
        self._cleanup.callback(cgroups.remove, str(folder))
        return folder

    def _apply_unified(
        self, needed: set[str], numbers: dict[str, int], pids: list[int], busctl: str | None
    ) -> dict[str, int]:
        """Returns the limits that are now in force."""
        from sandbox.backends.limits import placement

        def new_scope() -> Path | None:
            members = [*pids, self._context.watchdog.pid]
            return placement.new_scope(busctl, f"{self._name}.scope", members) if busctl else None

        hierarchy = self._hierarchies[min(needed)]
        for parent in placement.parents(hierarchy, needed, new_scope):
            with suppress(OSError):
                in_force = placement.create(folder := self._folder(parent), hierarchy, numbers)
                cgroups.move(pids, folder)
                self.report.cgroups |= dict.fromkeys(in_force, folder)
                return in_force
            if parent.name == f"{self._name}.scope":  # No fallback would give it back what it has left.
                raise SandboxError(
                    f"{_FLAGS[min(needed)]} would take the sandbox out of the limits of {hierarchy.own.name}\n"
                    "give that unit Delegate=yes, or leave the flag out"
                )
        return {}

    def _check_fallback(self, name: str) -> None:
        has_fallback = name != "pids" or os.getuid() != 0  # RLIMIT_NPROC does not bind root.
        weakness = _FALLBACK_WEAKNESS[name]
        if name == "pids" and has_fallback and _counts_per_namespace():
            if not self._can_change_user:
                return
            weakness = "holds for each user in the sandbox alone"
        if not (has_fallback and self._limits.allow_weaker):
            weaker = f"\nor accept a limit that {weakness}: allow_weaker = true under [limits]"
            raise SandboxError(
                f"{_FLAGS[name]} needs a cgroup with the {name} controller, and this user may make none here\n"
                "use a systemd login, a service with Delegate=yes, or --backend docker"
                + (weaker if has_fallback else "")
            )
        self._context.log_guard(_FLAGS[name], "weakened")
        self._context.warn(f"with no cgroup, {_FLAGS[name]} {weakness}")

    def _apply_fallback(self, name: str, number: int, pids: list[int]) -> None:
        for pid in pids:
            if name == "cpu":
                os.sched_setaffinity(pid, sorted(os.sched_getaffinity(0))[: ceil(self._limits.cpus or 1)])
            else:
                kind = resource.RLIMIT_DATA if name == "memory" else resource.RLIMIT_NPROC
                hard_limit = resource.getrlimit(kind)[1]
                bound = number if hard_limit == resource.RLIM_INFINITY else min(number, hard_limit)
                resource.prlimit(pid, kind, (bound, bound))


def _counts_per_namespace() -> bool:
    """From Linux 5.14, RLIMIT_NPROC is counted in each user namespace, so it is as good as a cgroup."""
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    return release >= (5, 14)
