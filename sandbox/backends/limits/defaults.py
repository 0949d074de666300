"""The limits that hold with no flags, so that a runaway cannot take the machine."""

import os
import resource
from collections.abc import Mapping

from sandbox.backends.limits.cgroups import Hierarchy, read_words
from sandbox.policy.models import Limits

OOM_SCORE = 1000  # The highest: out of memory, the kernel kills these processes before any other.
PROCESSES, _PROCESSES_PER_CORE, _FEWEST_PROCESSES = 8192, 256, 1024


def processes(by_controller: Mapping[str, Hierarchy]) -> int:
    """Far more than a build uses. At most half of what the launcher may have, so that the user can still stop it."""
    files = ["/proc/sys/kernel/pid_max", "/proc/sys/kernel/threads-max"]
    if "pids" in by_controller:
        files += (f"{folder}/pids.max" for folder in by_controller["pids"].lineage)
    bounds = [int(word) for file in files for word in read_words(file) if word != "max"]
    bounds.append(resource.getrlimit(resource.RLIMIT_NPROC)[0])
    halves = (max(bound // 2, _FEWEST_PROCESSES) for bound in bounds if bound > 0)
    return min([max(PROCESSES, _PROCESSES_PER_CORE * (os.cpu_count() or 1)), *halves])


def shared_memory(limits: Limits, default: int | None = None) -> int:
    """The size of /dev/shm. The kernel frees none of that by killing a process."""
    size = limits.memory or default or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
    return min(size, limits.disk or size)
