"""Resource limits on a whole process tree, through cgroup v2, cgroup v1, or a systemd user scope."""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from sandbox.policy.models import Limits
from sandbox.util import mountinfo

_CPU_PERIOD = 100_000  # Microseconds.


@dataclass(frozen=True)
class Hierarchy:
    version: int
    mount_point: Path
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
                mount_point = Path(mount.path)
                controllers = names.split(",") if names else _read_words(mount_point / "cgroup.controllers")
                found |= dict.fromkeys(
                    controllers,
                    Hierarchy(
                        1 if names else 2, mount_point, mount_point / Path(path).relative_to(mount.root)
                    ),
                )
    return found


def controller_limits(limits: Limits, overhead: int) -> dict[str, int]:
    """The value for each limited controller. `overhead` is the number of our own processes in the sandbox."""
    numbers = {
        "memory": limits.memory,
        "pids": limits.pids and limits.pids + overhead,
        "cpu": limits.cpus and round(limits.cpus * _CPU_PERIOD),
    }
    return {name: int(number) for name, number in numbers.items() if number}


def limit_files(controller: str, number: int, version: int) -> dict[str, str]:
    """The cgroup files to write, with their values. The first is the limit; the rest stop swap from evading it."""
    if controller == "pids":
        return {"pids.max": str(number)}
    if controller == "cpu":
        return {"cpu.max": f"{number} {_CPU_PERIOD}"} if version == 2 else {"cpu.cfs_quota_us": str(number)}
    if version == 2:
        return {"memory.max": str(number), "memory.swap.max": "0"}
    return {
        "memory.limit_in_bytes": str(number),
        "memory.memsw.limit_in_bytes": str(number),
        "memory.swappiness": "0",
    }


def run_folders(run: str, numbers: dict[str, int], by_controller: dict[str, Hierarchy]) -> dict[str, Path]:
    """Where to create this run's cgroup, for each controller under which this user can create one."""
    unified = {name for name in numbers if name in by_controller and by_controller[name].version == 2}
    found = {}
    for name in numbers.keys() & by_controller.keys():
        if parent := next(_writable_parents(by_controller[name], unified), None):
            found[name] = parent / f"sandbox-{run}"
    return found


def _writable_parents(hierarchy: Hierarchy, needed: set[str]) -> Iterator[Path]:
    if hierarchy.version == 1:
        yield from [hierarchy.own] if os.access(hierarchy.own, os.W_OK) else []
        return
    # A v2 cgroup that holds processes cannot enable controllers for children, so go beside the launcher's.
    for folder in (hierarchy.own, *hierarchy.own.parents):
        usable = folder.is_relative_to(hierarchy.mount_point) and os.access(folder / "cgroup.procs", os.W_OK)
        if (
            usable
            and os.access(folder, os.W_OK)
            and needed <= set(_read_words(folder / "cgroup.subtree_control"))
        ):
            yield folder


def _read_words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []


@dataclass
class Cgroups:
    """The cgroups of one run."""

    enforced: dict[str, Path] = field(
        default_factory=dict
    )  # The cgroup that enforces each controller's limit.

    def create(
        self, controller: str, number: int, folder: Path, hierarchy: Hierarchy, pids: list[int]
    ) -> None:
        """Create the cgroup `folder`, set its limit unless it inherited a lower one, and move `pids` into it."""
        if not folder.exists():
            folder.mkdir()
            _inherit_limits(folder, hierarchy.own)
        (limit, value), *swap = limit_files(controller, number, hierarchy.version).items()
        inherited = _read_words(folder / limit)[:1]
        if not (inherited and inherited[0].isdigit() and int(inherited[0]) < number):
            (folder / limit).write_text(value)
        for name, value in swap:
            with suppress(FileNotFoundError, PermissionError):  # Swap accounting may be off.
                (folder / name).write_text(value)
        if folder not in self.enforced.values():
            for pid in pids:
                (folder / "cgroup.procs").write_text(str(pid))
        self.enforced[controller] = folder

    def create_systemd_scope(self, busctl: str, run: str, numbers: dict[str, int], pids: list[int]) -> None:
        """Ask the user's systemd for a transient scope, since a login session cannot create cgroups itself.

        A limit counts as enforced only once it has been read back from the processes' cgroup.
        """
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
            properties.append(["CPUQuotaPerSecUSec", "t", numbers["cpu"] * 1_000_000 // _CPU_PERIOD])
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
            per_process = [hierarchies(pid) for pid in pids]
            for name, number in numbers.items():
                if all(name in found and found[name].own.name == unit for found in per_process):
                    scope = per_process[0][name]
                    value = _read_words(scope.own / next(iter(limit_files(name, number, scope.version))))[:1]
                    if value and value[0].isdigit() and int(value[0]) <= number:
                        self.enforced[name] = scope.own
            if numbers.keys() <= self.enforced.keys():
                return
            time.sleep(0.01)

    def reached(self) -> Iterator[str]:
        """The controllers whose limit was hit: by an OOM kill, or by a refused fork."""
        counters = {
            "memory": ("oom_kill", "memory.events", "memory.oom_control"),
            "pids": ("max", "pids.events"),
        }
        for name in self.enforced.keys() & counters.keys():
            key, *files = counters[name]
            words = [word for file in files for word in _read_words(self.enforced[name] / file)]
            if key in words and words[words.index(key) + 1] != "0":
                yield name


def _inherit_limits(folder: Path, own: Path) -> None:
    """Copy the launcher's limits, which a cgroup created beside the launcher's would otherwise escape."""
    for skipped in reversed([cgroup for cgroup in (own, *own.parents) if not folder.is_relative_to(cgroup)]):
        for name in ("memory.max", "pids.max", "cpu.max"):
            words = _read_words(skipped / name)
            if words and words[0] != "max" and (folder / name).exists():
                (folder / name).write_text(" ".join(words))


def remove(folders: list[str]) -> None:
    for folder in folders:
        for _ in range(200):
            try:
                os.rmdir(folder)
            except OSError as error:
                if error.errno == errno.EBUSY:  # Its last process is still exiting.
                    time.sleep(0.01)
                    continue
            break
