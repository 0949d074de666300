"""The user's limits and the default ones, as a container's settings."""

from contextlib import suppress
from typing import Any

from sandbox.backends.docker.engine import Engine
from sandbox.backends.limits import cgroups, defaults
from sandbox.backends.limits.report import LimitReport
from sandbox.policy.models import Limits, Policy, account_of

OWN_PROCESSES = 2  # The init, and the shell that keeps the container alive.


def own_processes(policy: Policy) -> int:
    """With a root user, one program of ours does the work of both."""
    return 1 if account_of(policy) else OWN_PROCESSES


def settings(engine: Engine, limits: Limits, own: int = OWN_PROCESSES) -> dict[str, Any]:
    """Entries of Docker's HostConfig."""
    processes = _processes(engine, limits) + own
    by_cgroup = bool(limits.pids) or _has_pids_cgroup(engine)
    entries = {
        "ShmSize": _shared_memory(engine, limits),
        "Memory": limits.memory,
        "MemorySwap": limits.memory,
        "PidsLimit": by_cgroup and processes,
        # All containers of a rootless engine count together against this one.
        "Ulimits": not by_cgroup and [{"Name": "nproc", "Soft": processes, "Hard": processes}],
        "NanoCpus": limits.cpus and int(min(limits.cpus, engine.info.get("NCPU", 1)) * 1e9),
    }
    return {key: value for key, value in entries.items() if value}


def tmpfs_size(engine: Engine, limits: Limits) -> int:
    """For a scratch folder in the memory of the engine's virtual machine, where the launcher cannot measure it."""
    size = _quarter_of_memory(engine)
    return min(size, limits.disk or size)


def report(engine: Engine, limits: Limits, container: str, pid: int) -> LimitReport:
    """`pid` is the container's init. Anyone may read its cgroups, but it may be in another pid namespace or machine."""
    own = {}
    with suppress(OSError):
        own = {
            name: each.own for name, each in cgroups.hierarchies(pid).items() if container in str(each.own)
        }
    if folder := own.get("memory"):  # crun puts the processes one level below the limit that they meet.
        own["memory"] = folder if container in folder.name else folder.parent
    return LimitReport(limits, _shared_memory(engine, limits), _processes(engine, limits), limits.memory, own)


def _processes(engine: Engine, limits: Limits) -> int:
    return limits.pids or (defaults.processes({}) if engine.native else defaults.PROCESSES)


def _shared_memory(engine: Engine, limits: Limits) -> int:
    return defaults.shared_memory(limits, min(1 << 30, _quarter_of_memory(engine)))


def _quarter_of_memory(engine: Engine) -> int:
    return int(engine.info["MemTotal"]) // 4


def _has_pids_cgroup(engine: Engine) -> bool:
    info = engine.info
    is_delegated = (info.get("CgroupVersion"), info.get("CgroupDriver")) == ("2", "systemd")
    return bool(info.get("PidsLimit")) and (is_delegated or not engine.rootless)
