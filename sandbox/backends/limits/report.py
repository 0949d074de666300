"""Tells the user which limit a command met: by the kernel's counters if there are any, or else by its errors."""

import re
import signal
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from sandbox.backends.limits.cgroups import counters
from sandbox.policy.models import Limits
from sandbox.policy.units import show_size

# EAGAIN from fork or clone, as shells, libc, Python, Java, Go, Node and Rust report it.
_NO_PROCESS = (
    r"(?i)can(?:not|'t) fork|fork: (?:retry|resource)|fork failed|pthread_create|can't start new thread"
    r"|unable to create (?:new )?native thread|failed to (?:create new OS|spawn) thread|spawn \S+ EAGAIN"
    r"|(?s:(?:fork|spawn|thread).{0,300}resource temporarily unavailable)"
)
_NO_SHARED_MEMORY = r"(?is)(?=.*(?:/dev/shm|shared memory))(?=.*(?:no space left|bus error|ENOSPC))"


def _machines_oom_kills() -> int:
    return counters("/proc/vmstat").get("oom_kill", 0)


@dataclass
class LimitReport:
    limits: Limits
    shared_memory: int
    pids: int | None = None  # The limit on processes that is in force, be it the default.
    memory: int | None = None  # Likewise. It is lower than `limits.memory` if the launcher has a lower one.
    cgroups: dict[str, Path] = field(default_factory=dict)  # By the controller whose limit each enforces.
    _seen: dict[str, int] = field(default_factory=dict)
    _oom_kills: int = field(default_factory=_machines_oom_kills)

    def newly_met(self) -> Iterator[tuple[str, str]]:
        """A flag and a message for each limit that was met since the last call."""
        if folder := self.cgroups.get("memory"):
            found = counters(folder / "memory.events", folder / "memory.oom_control")
            if self._has_grown("oom_kill", found):
                # Version 1 does not count how often the limit was this cgroup's own.
                is_ours = "oom" not in found or self._has_grown("oom", found)
                yield "--memory", self._memory_message(is_ours)
        if (folder := self.cgroups.get("pids")) and self._has_grown("max", counters(folder / "pids.events")):
            yield "--pids", f"the limit of {self.pids} processes was reached\nto allow more: --pids"

    def hints(self, errors: str, status: int) -> Iterator[str]:
        """For the limits that have no counter."""
        if self.pids and "pids" not in self.cgroups and re.search(_NO_PROCESS, errors):
            yield f"it seems that the limit of {self.pids} processes was reached\nto allow more: --pids"
        if re.match(_NO_SHARED_MEMORY, errors):
            flag = "--disk" if self.shared_memory == self.limits.disk else "--memory"
            yield f"/dev/shm holds at most {show_size(self.shared_memory)}\nto allow more: {flag}"
        was_killed = status == 128 + signal.SIGKILL or "Killed" in errors
        if was_killed and "memory" not in self.cgroups and (count := _machines_oom_kills()) > self._oom_kills:
            self._oom_kills = count
            yield f"it seems that {self._memory_message(bool(self.memory))}"

    def _memory_message(self, is_ours: bool) -> str:
        if is_ours and self.memory and self.memory == self.limits.memory:
            return f"a process was killed at the memory limit of {show_size(self.memory)}\nto allow more: --memory"
        return "a process was killed because the machine, or the service that started the sandbox, ran out of memory"

    def _has_grown(self, name: str, found: dict[str, int]) -> bool:
        before, self._seen[name] = self._seen.get(name, 0), found.get(name, 0)
        return self._seen[name] > before
