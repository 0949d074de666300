"""Asks the kernel, before the first command, whether a container is confined as the engine was told.

Podman ignores settings that it does not know, and its own config can add mounts and devices. A rootless engine
with no cgroup of its own ignores limits.
"""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from sandbox.backends.docker import podman
from sandbox.backends.docker.exec import Container
from sandbox.backends.docker.limits import OWN_PROCESSES
from sandbox.backends.idmap import CAPABILITIES
from sandbox.policy.models import Limits
from sandbox.util import mountinfo
from sandbox.util.errors import SandboxError
from sandbox.util.pathnames import within

# Each line is a file's name, a colon and a line of that file. The limits are cgroup v2's and then v1's.
_SCRIPT = """cd /dev && printf 'dev:%s\\n' *; cd /sys/fs/cgroup
LC_ALL=C exec grep -s '' /proc/self/status /proc/self/mountinfo memory.max pids.max cpu.max \
memory/memory.limit_in_bytes pids/pids.max cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us"""
_STATUS = {"Seccomp": "2", "NoNewPrivs": "1"}
_DEVICES = "console core fd full init mqueue null ptmx pts random shm stderr stdin stdout tty urandom zero"
_STANDARD_MOUNTS = {"/", "/dev", "/run/podman-init", *(f"/dev/{name}" for name in _DEVICES.split())}
# Podman mounts these from its folder for the container.
_PODMANS_FILES = ("hostname", ".containerenv", "localtime")

Report = defaultdict[str, list[str]]


def check(container: Container, host_config: Mapping[str, Any], limits: Limits) -> None:
    report: Report = defaultdict(list)
    for line in os.fsdecode(container.output(_SCRIPT)).split("\n"):
        name, _, text = line.partition(":")
        report[os.path.basename(name)].append(text)
    if not (report["status"] and report["mountinfo"]):
        raise SandboxError("cannot check the container's isolation, for which its image needs grep")
    status = dict(line.partition(":\t")[::2] for line in report["status"])
    bounds = sum(1 << CAPABILITIES[name] for name in host_config.get("CapAdd", ()))
    expected = _STATUS | {"CapBnd": f"{bounds:016x}"}
    if wrong := [name for name, value in expected.items() if status.get(name) != value]:
        raise SandboxError(f"the engine did not confine the container ({wrong[0]}), so nothing was run")
    _check_limits(report, limits)
    if devices := sorted(set(report["dev"]) - set(_DEVICES.split())):
        raise SandboxError(
            f"the engine adds /dev/{devices[0]} to every container, so nothing was run\n"
            "take it out of `devices` in containers.conf"
        )
    if container.engine.is_podman and (added := _added_mount(report, container, host_config)):
        raise SandboxError(
            f"Podman adds a mount at {added} to every container, so nothing was run\n"
            "take it out of `volumes` in containers.conf, or out of mounts.conf"
        )


def _added_mount(report: Report, container: Container, host_config: Mapping[str, Any]) -> str | None:
    """Podman's API neither lists the mounts that its config adds, nor has a way to leave them out."""
    is_read_only = host_config.get("ReadonlyRootfs", True)
    mounts = list(podman.mounts(host_config["Mounts"], host_config["Tmpfs"], is_read_only))
    api = container.engine.api
    volumes = api.inspect_image(api.inspect_container(container.id)["Image"])["Config"].get("Volumes") or ()
    planned = {*(mount["destination"] for mount in mounts), *map(os.path.normpath, volumes)}
    on_host = {mount.path for mount in mountinfo.read("self")} if container.engine.native else set()
    submounts = {
        mount["destination"] + path.removeprefix(source)
        for mount in mounts
        for source in [os.path.realpath(mount["source"])] * ("rbind" in mount["options"])
        for path in on_host
        if within(path, source)
    }
    found = {
        mount.path
        for mount in mountinfo.parse(map(os.fsencode, report["mountinfo"]))
        if not _is_the_runtimes(mount, container.id)
    }
    added = found - planned - submounts - _STANDARD_MOUNTS
    # A planned mount has another path if a symlink in the image leads there, as from /var/run to /run.
    moved = [os.path.basename(path) for path in planned - found]
    if len(added) <= len(moved):
        return None
    return min(added, key=lambda path: (os.path.basename(path) in moved, path))


def _is_the_runtimes(mount: mountinfo.MountEntry, container: str) -> bool:
    if within(mount.path, "/sys"):
        return mount.read_only or mount.kind in ("tmpfs", "devtmpfs")
    return within(mount.path, "/proc") or mount.root.partition(f"{container}/userdata/")[2] in _PODMANS_FILES


def _check_limits(report: Report, limits: Limits) -> None:
    def numbers(*files: str) -> list[int]:
        return [
            int(word) for name in files for line in report[name] for word in line.split() if word.isdigit()
        ]

    cpu = numbers("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    in_force: dict[str, Sequence[float]] = {
        "memory": numbers("memory.max", "memory.limit_in_bytes"),
        "pids": [number - OWN_PROCESSES for number in numbers("pids.max")],
        "cpus": [cpu[0] / cpu[1] - 0.01] if len(cpu) == 2 else [],  # systemd rounds up to a whole percent.
    }
    for name, found in in_force.items():
        if (limit := getattr(limits, name)) and not (found and found[0] <= limit):
            raise SandboxError(
                f"the engine does not enforce --{name} here, so nothing was run\n"
                "a rootless one needs cgroup v2, and systemd to delegate that controller to you"
            )
