"""The Docker backend: finds the engine, and plans the container's mounts, limits and generated files."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from sandbox.backends import guest_files, masks
from sandbox.backends.base import Backend, Capabilities, SandboxSpec
from sandbox.backends.docker import limits
from sandbox.backends.docker.engine import Engine
from sandbox.backends.docker.instance import PINNED_VIEW
from sandbox.backends.docker.plan import DockerPlan, container_mounts
from sandbox.backends.guest_files import GUEST_FOLDER
from sandbox.backends.sockets import chooser, find_socket
from sandbox.filesystem import scratch
from sandbox.filesystem.mounts import Mount, Mounts, check_count
from sandbox.filesystem.plan import MountPlan
from sandbox.util.errors import PolicyError, UnavailableError
from sandbox.util.pathnames import within, within_any

_MAX_MOUNTS = 2000  # The engine takes several milliseconds for each.


class Docker(Backend):
    name = "docker"
    capabilities = Capabilities(mounts=True, own_network=True, limits=True)

    def __init__(self, mount_plan: MountPlan, environ: Mapping[str, str]) -> None:
        path = find_socket(environ, mount_plan.taint)
        if mount_plan.taint.is_hostile(path):
            raise UnavailableError(f"the engine's socket {path} lies where a sandbox could have made it")
        try:
            self.engine = Engine(path, mount_plan.taint)
        except UnavailableError as error:
            if source := chooser(environ, mount_plan.taint):
                raise UnavailableError(f"{error}\nthis engine was chosen by {source}") from None
            raise

    def plan(self, spec: SandboxSpec) -> DockerPlan:
        guest_env, run_folder = spec.proxy.guest_env(GUEST_FOLDER), str(guest_files.run_folder(spec.run))
        check_count(len(spec.mount_plan.mounts), _MAX_MOUNTS)
        _check_names(spec.mount_plan.mounts)
        # A rootless engine maps its root to the user.
        uid, gid = (0, 0) if self.engine.rootless else (os.getuid(), os.getgid())
        etc = guest_files.etc_files(spec.mount_plan, guest_env, uid, gid)
        files = guest_env.files | guest_files.git_files(spec.mount_plan, GUEST_FOLDER, host_tools=False) | etc
        mounts = [
            _bind(run_folder, GUEST_FOLDER),
            *(_bind(f"{run_folder}/{name}", f"/etc/{name}") for name in etc),
        ]
        for number, (path, content) in enumerate(_etc_copies(spec.mount_plan).items()):
            files[f"copy-{number}"] = content
            mounts.append(_bind(f"{run_folder}/copy-{number}", path))
        if "ca.pem" in files:
            mounts.append(_bind(f"{run_folder}/ca.pem", "/etc/ssl/certs/ca-certificates.crt"))
        # An engine in a virtual machine shares the host's folders without their unix sockets, which /tmp must hold.
        on_disk = {
            mount.path: scratch.host_folder(spec.run, mount.path)
            for mount in spec.mount_plan.mounts
            if mount.access == "scratch" and (self.engine.native or mount.path == spec.mount_plan.home)
        }
        size = limits.tmpfs_size(self.engine, spec.policy.limits)
        host_config = {
            "Init": True,
            "NetworkMode": "none",
            "IpcMode": "private",
            "Mounts": [*mounts, *_binds(spec.mount_plan.mounts, on_disk)],
            "Tmpfs": dict(_tmpfs_mounts(spec.mount_plan.mounts, on_disk, size)),
            # Otherwise only root could listen on port 80, and the netns helper would need one more capability.
            "Sysctls": {"net.ipv4.ip_unprivileged_port_start": "0"},
            **limits.settings(self.engine, spec.policy.limits),
        }
        variables = guest_files.variables(spec, guest_env, GUEST_FOLDER, host_tools=False)
        return DockerPlan(self.engine, spec, f"{uid}:{gid}", host_config, files, variables)


def _check_names(mounts: Mounts) -> None:
    """The engine would replace a byte that is not UTF-8, and so hide or protect a file of another name."""
    for mount in container_mounts(mounts):
        if mount.path != mount.path.encode(errors="replace").decode():
            raise PolicyError(f"the engine cannot mount {mount.path!a}, whose name is not UTF-8; rename it")


def _etc_copies(mount_plan: MountPlan) -> dict[str, bytes]:
    """None goes into a folder of the host, where the engine would create its mount point."""
    taken = [mount.path for mount in container_mounts(mount_plan.mounts)]
    copies = mount_plan.user_settings(host_tools=False).copies
    return {path: copies[path] for path in copies if within(path, "/etc") and not within_any(path, taken)}


def _bind(source: str, target: str, writable: bool = False) -> dict[str, Any]:
    bind = {"Type": "bind", "Source": source, "Target": target, "ReadOnly": not writable}
    # Docker would leave the submounts of a read-only bind writable, so they are left out.
    return bind if writable else bind | {"BindOptions": {"NonRecursive": True}}


def _binds(mounts: Mounts, on_disk: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    views: set[str] = set()
    for mount in container_mounts(mounts):
        if mount.role == "anti-rename":
            yield from _pin(mount, mounts, views)
        elif mount.path in on_disk:
            yield _bind(on_disk[mount.path], mount.path, True)
        elif mount.from_host:
            yield _bind(mount.source or mount.path, mount.path, mount.access == "write")
        elif mount.access in masks.MODES and not mount.folder:
            yield _bind(masks.path(mount.access), mount.path)


def _pin(mount: Mount, mounts: Mounts, views: set[str]) -> Iterator[dict[str, Any]]:
    """The kernel renames no folder that is a mount point, even in a view of the files that nothing can enter.

    In the view that the sandbox uses, it stays part of one mount, so files can be renamed into and out of it.
    """
    for shown in filter(None, (mounts.above(mount.path), mount)):
        if shown.path not in views:
            views.add(shown.path)
            yield _bind(shown.source or shown.path, PINNED_VIEW + shown.path)


def _tmpfs_mounts(mounts: Mounts, on_disk: Mapping[str, str], size: int) -> Iterator[tuple[str, str]]:
    yield os.path.dirname(PINNED_VIEW), "ro,mode=0"  # That view has none of the masks.
    if not mounts.at("/tmp"):  # On a Mac, the mount plan has it under /private.
        yield "/tmp", f"exec,mode=1777,size={size}"
    for mount in container_mounts(mounts):
        if mount.access == "scratch" and mount.path not in on_disk:
            yield mount.path, f"exec,mode=1777,size={size}"
        elif mount.access == "parent":
            yield mount.path, "ro,mode=755"
        elif mount.access == "hide" and mount.folder:
            yield mount.path, f"ro,mode={111 if mounts.below(mount.path) else 0}"
