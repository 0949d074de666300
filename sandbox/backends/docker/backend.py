"""Planning a container."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from sandbox.backends import guest_files, masks, seccomp
from sandbox.backends.base import Backend, ExecSpec, Instance, Plan, RunContext, SandboxSpec
from sandbox.backends.docker.engine import Engine, find_socket
from sandbox.backends.docker.instance import DockerInstance
from sandbox.backends.guest_files import FOLDER
from sandbox.filesystem.mounts import Mount, Mounts
from sandbox.filesystem.plan import MountPlan
from sandbox.policy.models import Limits
from sandbox.util.errors import UnavailableError

_OWN_PROCESSES = 2  # The init, and the shell that keeps the container alive.


class Docker(Backend):
    name = "docker"

    def __init__(self, mount_plan: MountPlan, environ: Mapping[str, str]) -> None:
        path = find_socket(environ)
        if mount_plan.is_sandbox_writable(path):
            raise UnavailableError(f"Docker's socket {path} lies where a sandbox could have made it")
        self.engine = Engine(path)

    def plan(self, spec: SandboxSpec) -> "DockerPlan":
        inside, own = spec.proxy.guest_env(FOLDER), str(guest_files.run_folder(spec.run))
        # A rootless engine maps its root to the user.
        uid, gid = (0, 0) if self.engine.rootless else (os.getuid(), os.getgid())
        etc = guest_files.etc_files(spec.mount_plan, inside, uid, gid)
        files = {**inside.files, **guest_files.git_files(spec.mount_plan, FOLDER), **etc}
        mounts = [_bind(own, FOLDER), *(_bind(f"{own}/{name}", f"/etc/{name}") for name in etc)]
        if "ca.pem" in files:
            mounts.append(_bind(f"{own}/ca.pem", "/etc/ssl/certs/ca-certificates.crt"))
        host = {
            "Init": True,
            "NetworkMode": "none",
            "IpcMode": "private",
            "ShmSize": 1 << 30,
            "Mounts": [*mounts, *_binds(spec.mount_plan.mounts)],
            "Tmpfs": dict(_scratch(spec.mount_plan.mounts, uid, gid)),
            # Or only root could serve on port 80, and the proxy's helper would need one more capability.
            "Sysctls": {"net.ipv4.ip_unprivileged_port_start": "0"},
            **_limits(spec.policy.limits, self.engine.info.get("NCPU", 1)),
        }
        variables = guest_files.variables(spec, inside, FOLDER, host_tools=False)
        return DockerPlan(self.engine, spec, f"{uid}:{gid}", host, files, variables)


@dataclass(frozen=True)
class DockerPlan(Plan):
    engine: Engine
    spec: SandboxSpec
    user: str
    host: dict[str, Any]  # Docker's HostConfig.
    files: Mapping[str, bytes]
    variables: Mapping[str, str]

    def describe(self) -> str:
        settings = (f"{key}={value}" for key, value in self.host.items() if key not in ("Mounts", "Tmpfs"))
        return "\n".join(
            [
                f"a container of {self.spec.policy.image or 'our workspace image'}, as user {self.user}",
                f"  a read-only root, no capabilities, no new privileges, {', '.join(settings)}",
                *(f"  {mount}" for mount in _ours(self.spec.mount_plan.mounts)),
                f"seccomp denies: {', '.join(seccomp.GROUPS)}, foreign ABIs, and all that Docker does",
                f"variables: {' '.join(sorted(self.variables))}",
            ]
        )

    def launch(self, context: RunContext, single_command: ExecSpec | None) -> Instance:
        return DockerInstance(self, context)


def _ours(mounts: Mounts) -> Iterator[Mount]:
    """The image has its own programs, so the host's are left out, with whatever guards them."""
    for mount in mounts:
        above = mounts.above(mount.path)
        in_tools = mount.access == "hide" and above and above.role in ("system", "toolchain")
        if mount.role not in ("system", "toolchain") and mount.access != "link" and not in_tools:
            yield mount


def _bind(source: str, target: str, writable: bool = False) -> dict[str, Any]:
    bind = {"Type": "bind", "Source": source, "Target": target, "ReadOnly": not writable}
    # Docker leaves the mounts below a read-only one writable.
    return bind if writable else bind | {"BindOptions": {"NonRecursive": True}}


def _binds(mounts: Mounts) -> Iterator[dict[str, Any]]:
    for mount in _ours(mounts):
        if mount.from_host:
            yield _bind(mount.source or mount.path, mount.path, mount.access == "write")
        elif mount.access in masks.MODES and not mount.folder:
            yield _bind(masks.path(mount.access), mount.path)


def _scratch(mounts: Mounts, uid: int, gid: int) -> Iterator[tuple[str, str]]:
    if not mounts.at("/tmp"):  # On a Mac, the view has it under /private.
        yield "/tmp", "exec,mode=1777"
    for mount in _ours(mounts):
        if mount.access == "scratch":
            yield mount.path, f"exec,uid={uid},gid={gid},mode={1777 if mount.path.endswith('/tmp') else 700}"
        elif mount.access == "hide" and mount.folder:
            yield mount.path, f"ro,mode={111 if mounts.below(mount.path) else 0}"


def _limits(limits: Limits, processors: int) -> dict[str, int]:
    wanted = {
        "Memory": limits.memory,
        "MemorySwap": limits.memory,
        "PidsLimit": limits.pids and limits.pids + _OWN_PROCESSES,
        "NanoCpus": limits.cpus and int(min(limits.cpus, processors) * 1e9),
    }
    return {key: int(value) for key, value in wanted.items() if value}
