"""Chooses the parent of a run's cgroup under cgroup v2, so that the run escapes none of its launcher's limits.

A cgroup that has processes cannot limit its children's memory, and systemd rewrites those that it has not delegated.
"""

import errno
import os
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain, takewhile
from pathlib import Path

from sandbox.backends.limits import cgroups
from sandbox.backends.limits.cgroups import Hierarchy, read_words

_LEAF = "launcher"  # Where the processes of a delegated cgroup go.
_COPIED = ("memory.max", "memory.high", "memory.swap.max", "cpu.max", "pids.max")
_NOT_COPIED = ("io.max", "cpuset.cpus", "cpuset.mems")
_SCOPE_SECONDS = 30


def parents(hierarchy: Hierarchy, needed: set[str], new_scope: Callable[[], Path | None]) -> Iterator[Path]:
    """The cgroups to try, best first. `new_scope` is called only if it comes to that."""
    lineage = hierarchy.lineage
    delegated = list(takewhile(_is_delegated, lineage))
    if not _has_limits(lineage[:1]):
        delegated = [
            *delegated[1:2],
            *delegated[:1],
            *delegated[2:],
        ]  # Beside the launcher, nothing need move.
    yield from (folder for folder in delegated if needed <= set(read_words(folder / "cgroup.controllers")))
    if needed == {"pids"} and os.getuid() != 0 and _has_limits(_below_slices(lineage)):
        return  # RLIMIT_NPROC does as well, and the sandbox stays in its service.
    if scope := new_scope():
        yield scope
    # For root on a host without D-Bus.
    for folder in lineage[1:]:
        if _is_writable(folder) and needed <= set(read_words(folder / "cgroup.subtree_control")):
            yield folder


def create(folder: Path, hierarchy: Hierarchy, numbers: dict[str, int]) -> dict[str, int]:
    """Make the cgroup. Returns the limits in force, by controller: those of `numbers` that it has, or lower ones."""
    left = [each for each in hierarchy.lineage if not folder.is_relative_to(each)]
    if any(read_words(each / name) for each in left for name in _NOT_COPIED):
        raise PermissionError(errno.EPERM, "the launcher's limits on devices or processors would be left")
    inherited = {name: lowest for name in _COPIED if (lowest := _lowest(left, name)) is not None}
    available = numbers.keys() & set(read_words(folder.parent / "cgroup.controllers"))
    _enable(folder.parent, available | {name.partition(".")[0] for name in inherited})
    folder.mkdir()
    for name, number in inherited.items():
        (folder / name).write_text(str(number))
    in_force = {name: min(numbers[name], inherited.get(f"{name}.max", numbers[name])) for name in available}
    for name, number in in_force.items():
        cgroups.set_limit(folder, name, number, 2)
    return in_force


def new_scope(busctl: str, unit: str, pids: list[int]) -> Path | None:
    """Have systemd move `pids` to a transient scope, and delegate that. Returns its cgroup once all are in it.

    systemd stops an ordinary scope at its first OOM kill, but not a delegated one. It removes any scope with its last
    process, so one of `pids` must outlast the sandbox, for the counters to be read.
    """
    import subprocess

    manager = ["org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager"]
    properties: list[list[object]] = [
        ["PIDs", "au", len(pids), *pids],
        ["Delegate", "b", "true"],
        ["TasksMax", "t", 2**64 - 1],  # Its default could be lower than --pids.
        ["CollectMode", "s", "inactive-or-failed"],
    ]
    call = ["StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "fail", len(properties), *chain(*properties), 0]
    argv = [busctl, "--user" if os.getuid() else "--system", "call", *manager, *map(str, call)]
    env = {"XDG_RUNTIME_DIR": os.environ.get("XDG_RUNTIME_DIR", f"/run/user/{os.getuid()}")}
    try:
        subprocess.run(
            argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SCOPE_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    for _ in range(1000):
        found = {each.own for pid in pids for each in cgroups.hierarchies(pid).values() if each.version == 2}
        if [folder.name for folder in found] == [unit]:
            return found.pop()
        time.sleep(0.01)
    return None


def _enable(folder: Path, controllers: Collection[str]) -> None:
    """First its processes move to a leaf, as systemd expects of a service with Delegate=yes. Some may be forking."""
    if set(controllers) <= set(read_words(folder / "cgroup.subtree_control")):
        return
    if read_words(folder / "cgroup.type") not in ([], ["domain"]):
        raise OSError(errno.EOPNOTSUPP, "another run has a threaded cgroup there")
    for _ in range(20):
        # The root cgroup has no type, and may keep its processes.
        if not ((folder / "cgroup.type").exists() and (pids := read_words(folder / "cgroup.procs"))):
            break
        (folder / _LEAF).mkdir(exist_ok=True)
        for pid in pids:
            with suppress(ProcessLookupError):
                cgroups.move([pid], folder / _LEAF)
    cgroups.enable(folder, controllers)


def _is_writable(folder: Path) -> bool:
    return os.access(folder, os.W_OK) and os.access(folder / "cgroup.procs", os.W_OK)


def _is_delegated(folder: Path) -> bool:
    """Whether we may arrange what is below it. A systemd has its own process in `init.scope`."""
    if not _is_writable(folder) or (folder / "init.scope").exists():
        return False
    if folder.suffix not in (".slice", ".scope", ".service") or not _is_writable(folder.parent):
        return True
    return not {"user.delegate", "trusted.delegate"}.isdisjoint(os.listxattr(folder))


def _below_slices(lineage: list[Path]) -> list[Path]:
    """What a move to the user's systemd would leave."""
    return list(takewhile(lambda folder: folder.name != f"user-{os.getuid()}.slice", lineage))


def _has_limits(folders: list[Path]) -> bool:
    """`pids.max` does not count, since systemd sets it on every unit."""
    names = (name for name in (*_COPIED, *_NOT_COPIED) if name != "pids.max")
    return any(read_words(folder / name)[:1] not in ([], ["max"]) for name in names for folder in folders)


def _lowest(folders: list[Path], name: str) -> int | None:
    """`cpu.max` has a quota and a period, which is converted to ours."""
    values = (words for folder in folders if (words := read_words(folder / name)) and words[0] != "max")
    scaled = (
        int(words[0]) * (Fraction(cgroups.CPU_PERIOD, int(words[1])) if words[1:] else 1) for words in values
    )
    return min(map(int, scaled), default=None)
