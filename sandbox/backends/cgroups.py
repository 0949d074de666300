"""Limits on a whole process tree: by cgroup v2, cgroup v1, or a scope from the user's systemd."""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from sandbox.policy.models import Limits
from sandbox.util import mountinfo

_PERIOD = 100_000  # Microseconds.


@dataclass(frozen=True)
class Hierarchy:
    version: int
    top: Path  # Where it is mounted.
    own: Path  # The cgroup of the process that was asked about.


def hierarchies(pid: int | str = "self") -> dict[str, Hierarchy]:
    """The hierarchy that holds each controller."""
    found: dict[str, Hierarchy] = {}
    mounts = [mount for mount in mountinfo.read("self") if mount.kind.startswith("cgroup")]
    for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
        _, names, path = line.split(":", 2)
        for mount in mounts:
            matches = names.split(",")[0] in mount.options if names else mount.kind == "cgroup2"
            if matches and ".." not in path.split("/") and Path(path).is_relative_to(mount.root):
                top = Path(mount.path)
                controllers = names.split(",") if names else _words(top / "cgroup.controllers")
                found |= dict.fromkeys(
                    controllers, Hierarchy(1 if names else 2, top, top / Path(path).relative_to(mount.root))
                )
    return found


def wanted(limits: Limits, overhead: int) -> dict[str, int]:
    """The number for each controller. `overhead` is how many of the processes are ours."""
    numbers = {
        "memory": limits.memory,
        "pids": limits.pids and limits.pids + overhead,
        "cpu": limits.cpus and round(limits.cpus * _PERIOD),
    }
    return {name: int(number) for name, number in numbers.items() if number}


def settings(controller: str, number: int, version: int) -> dict[str, str]:
    """The files to write. The first is the limit, and a second closes the way round it through swap."""
    if controller == "pids":
        return {"pids.max": str(number)}
    if controller == "cpu":
        return {"cpu.max": f"{number} {_PERIOD}"} if version == 2 else {"cpu.cfs_quota_us": str(number)}
    if version == 2:
        return {"memory.max": str(number), "memory.swap.max": "0"}
    return {
        "memory.limit_in_bytes": str(number),
        "memory.memsw.limit_in_bytes": str(number),
        "memory.swappiness": "0",
    }


def folders(run: str, numbers: dict[str, int], known: dict[str, Hierarchy]) -> dict[str, Path]:
    """Where this run's cgroup can be made, for each controller that has such a place."""
    unified = {name for name in numbers if name in known and known[name].version == 2}
    found = {}
    for name in numbers.keys() & known.keys():
        if parent := next(_parents(known[name], unified), None):
            found[name] = parent / f"sandbox-{run}"
    return found


def _parents(hierarchy: Hierarchy, needed: set[str]) -> Iterator[Path]:
    if hierarchy.version == 1:
        yield from [hierarchy.own] if os.access(hierarchy.own, os.W_OK) else []
        return
    # In v2 a cgroup with processes cannot hand controllers down, so ours goes beside the launcher's.
    for folder in (hierarchy.own, *hierarchy.own.parents):
        usable = folder.is_relative_to(hierarchy.top) and os.access(folder / "cgroup.procs", os.W_OK)
        if usable and os.access(folder, os.W_OK) and needed <= set(_words(folder / "cgroup.subtree_control")):
            yield folder


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []


@dataclass
class Cgroups:
    held: dict[str, Path] = field(default_factory=dict)  # The controllers that are in force.

    def make(self, controller: str, number: int, folder: Path, hierarchy: Hierarchy, pids: list[int]) -> None:
        if not folder.exists():
            folder.mkdir()
            _inherit(folder, hierarchy.own)
        (limit, value), *swap = settings(controller, number, hierarchy.version).items()
        inherited = _words(folder / limit)[:1]
        if not (inherited and inherited[0].isdigit() and int(inherited[0]) < number):
            (folder / limit).write_text(value)
        for name, value in swap:
            with suppress(FileNotFoundError, PermissionError):  # The kernel may not count swap.
                (folder / name).write_text(value)
        if folder not in self.held.values():
            for pid in pids:
                (folder / "cgroup.procs").write_text(str(pid))
        self.held[controller] = folder

    def ask_systemd(self, busctl: str, run: str, numbers: dict[str, int], pids: list[int]) -> None:
        """A login session may not make cgroups, but its user's systemd will. Only what we then see counts."""
        import subprocess

        properties: list[list[object]] = [
            ["PIDs", "au", len(pids), *pids],
            ["CollectMode", "s", "inactive-or-failed"],
        ]
        if "memory" in numbers:
            properties += [["MemoryMax", "t", numbers["memory"]], ["MemorySwapMax", "t", 0]]
        if "pids" in numbers:
            properties.append(["TasksMax", "t", numbers["pids"]])
        if "cpu" in numbers:
            properties.append(["CPUQuotaPerSecUSec", "t", numbers["cpu"] * 1_000_000 // _PERIOD])
        unit = f"sandbox-{run}.scope"
        manager = [
            "org.freedesktop.systemd1",
            "/org/freedesktop/systemd1",
            "org.freedesktop.systemd1.Manager",
        ]
        call = ["StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "fail", len(properties)]
        argv = [
            busctl,
            "--user",
            "call",
            *manager,
            *map(str, [*call, *(w for p in properties for w in p), 0]),
        ]
        env = {"XDG_RUNTIME_DIR": os.environ.get("XDG_RUNTIME_DIR", f"/run/user/{os.getuid()}")}
        try:
            subprocess.run(
                argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=10, check=True
            )
        except (OSError, subprocess.SubprocessError):
            return
        for _ in range(200):
            places = [hierarchies(pid) for pid in pids]
            for name, number in numbers.items():
                if all(name in each and each[name].own.name == unit for each in places):
                    scope = places[0][name]
                    value = _words(scope.own / next(iter(settings(name, number, scope.version))))[:1]
                    if value and value[0].isdigit() and int(value[0]) <= number:
                        self.held[name] = scope.own
            if numbers.keys() <= self.held.keys():
                return
            time.sleep(0.01)

    def reached(self) -> Iterator[str]:
        """The controllers whose limit has stopped something."""
        counters = {
            "memory": ("oom_kill", "memory.events", "memory.oom_control"),
            "pids": ("max", "pids.events"),
        }
        for name in self.held.keys() & counters.keys():
            key, *files = counters[name]
            words = [word for file in files for word in _words(self.held[name] / file)]
            if key in words and words[words.index(key) + 1] != "0":
                yield name


def _inherit(folder: Path, own: Path) -> None:
    """A cgroup beside the launcher's must not be a way out of the launcher's own limits."""
    for skipped in reversed([each for each in (own, *own.parents) if not folder.is_relative_to(each)]):
        for name in ("memory.max", "pids.max", "cpu.max"):
            words = _words(skipped / name)
            if words and words[0] != "max" and (folder / name).exists():
                (folder / name).write_text(" ".join(words))


def remove(made: list[str]) -> None:
    for folder in made:
        for _ in range(200):
            try:
                os.rmdir(folder)
            except OSError as error:
                if error.errno == errno.EBUSY:  # Its last process is still on the way out.
                    time.sleep(0.01)
                    continue
            break
