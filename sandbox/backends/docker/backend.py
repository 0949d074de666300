"""The Docker backend: finds the engine, and plans the container's mounts, limits and generated files."""

import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from sandbox.backends import guest_files, masks
from sandbox.backends.base import Backend, Capabilities, SandboxSpec
from sandbox.backends.docker import host_files, init_program, limits
from sandbox.backends.docker.engine import Engine, bind
from sandbox.backends.docker.kept_image import KeptImage
from sandbox.backends.docker.layout import PINNED_VIEW, container_mounts, guest_mounts
from sandbox.backends.docker.plan import DockerPlan
from sandbox.backends.docker.users import CA_BUNDLE
from sandbox.backends.guest_files import GUEST_FOLDER
from sandbox.backends.idmap import CAPABILITIES
from sandbox.backends.sockets import chooser, find_socket
from sandbox.filesystem import scratch
from sandbox.filesystem.mounts import Mount, Mounts, check_count
from sandbox.filesystem.plan import MountPlan
from sandbox.policy.models import account_of
from sandbox.util.errors import PolicyError, SandboxError, UnavailableError
from sandbox.util.pathnames import within, within_any
from sandbox.util.text import say

_MAX_MOUNTS = 2000  # The engine takes several milliseconds for each.


class Docker(Backend):
    name = "docker"
    capabilities = Capabilities(mounts=True, own_network=True, limits=True, images=True)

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
        planned, is_writable = guest_mounts(spec), spec.policy.filesystem.writable_root
        check_count(len(planned), _MAX_MOUNTS)
        _check_names(spec.mount_plan.mounts)
        etc = guest_files.etc_files(spec.mount_plan, guest_env, *self.engine.own_ids)
        if account := account_of(spec.policy):
            self._check_users(spec)
            etc = {name: etc[name] for name in ("hosts", "resolv.conf")}
        files = guest_env.files | guest_files.git_files(spec.mount_plan, GUEST_FOLDER, host_tools=False) | etc
        mounts = [
            bind(run_folder, GUEST_FOLDER),
            *(bind(f"{run_folder}/{name}", f"/etc/{name}") for name in etc),
        ]
        for number, (path, content) in enumerate(_etc_copies(spec.mount_plan).items()):
            files[f"copy-{number}"] = content
            mounts.append(bind(f"{run_folder}/copy-{number}", path))
        if (
            "ca.pem" in files and not is_writable
        ):  # There it is a copy, which update-ca-certificates can replace.
            mounts.append(bind(f"{run_folder}/ca.pem", CA_BUNDLE))
        # An engine in a virtual machine shares the host's folders without their unix sockets, which /tmp must hold.
        on_disk = {
            mount.path: scratch.host_folder(spec.run, mount.path)
            for mount in planned
            if mount.access == "scratch" and (self.engine.native or mount.path == spec.mount_plan.home)
        }
        size = limits.tmpfs_size(self.engine, spec.policy.limits)
        host_config: dict[str, Any] = {
            "Init": not account,
            "NetworkMode": "none",
            "IpcMode": "private",
            "Mounts": [*mounts, *_binds(planned, on_disk)],
            "Tmpfs": dict(_tmpfs_mounts(planned, on_disk, size)),
            # Otherwise only root could listen on port 80, and the netns helper would need one more capability.
            "Sysctls": {"net.ipv4.ip_unprivileged_port_start": "0"},
            **limits.settings(self.engine, spec.policy.limits, limits.own_processes(spec.policy)),
        }
        if account:
            host_config |= {"CapAdd": list(CAPABILITIES), "ReadonlyRootfs": not is_writable}
            host_config["Tmpfs"][os.path.dirname(PINNED_VIEW)] = "ro,mode=755"
            for name, calls in (("init", init_program.INIT), ("wait", init_program.WAIT)):
                files[name] = init_program.build(calls, self.engine.info["Architecture"])
        variables = guest_files.variables(spec, guest_env, GUEST_FOLDER, host_tools=False)
        return DockerPlan(self.engine, spec, planned, host_config, files, variables)

    @classmethod
    def copy_root(cls, source: str, target: str, live_run: str | None) -> None:
        if kept := KeptImage.load(source):
            kept.copy(target, is_live=bool(live_run))

    @classmethod
    def remove_root(cls, folder: str) -> None:
        """An engine that is gone, or a damaged file, must not keep a name taken for ever."""
        try:
            if kept := KeptImage.load(folder):
                kept.remove()
        except SandboxError as error:
            say(f"{error}\nits images, named sandbox-root, may still be in the engine")

    def _check_users(self, spec: SandboxSpec) -> None:
        if sys.platform == "linux" and not self.engine.native:
            raise PolicyError(
                "what the users of an engine in a virtual machine write could not be given back to you\n"
                "leave out --user and --writable-root, or add --backend bubblewrap"
            )
        if host_files.root_outranks_caller(self.engine):
            host_files.check_reach(spec.mount_plan)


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


def _binds(mounts: Mounts, on_disk: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    views: set[str] = set()
    for mount in container_mounts(mounts):
        if mount.role == "anti-rename":
            yield from _pin(mount, mounts, views)
        elif mount.path in on_disk:
            yield bind(on_disk[mount.path], mount.path, True)
        elif mount.from_host:
            yield bind(mount.source or mount.path, mount.path, mount.access == "write")
        elif mount.access in masks.MODES and not mount.folder:
            yield bind(masks.path(mount.access), mount.path)


def _pin(mount: Mount, mounts: Mounts, views: set[str]) -> Iterator[dict[str, Any]]:
    """The kernel renames no folder that is a mount point, even in a view of the files that nothing can enter.

    In the view that the sandbox uses, it stays part of one mount, so files can be renamed into and out of it.
    """
    for shown in filter(None, (mounts.above(mount.path), mount)):
        if shown.path not in views:
            views.add(shown.path)
            yield bind(shown.source or shown.path, PINNED_VIEW + shown.path)


def _tmpfs_mounts(mounts: Mounts, on_disk: Mapping[str, str], size: int) -> Iterator[tuple[str, str]]:
    yield os.path.dirname(PINNED_VIEW), "ro,mode=0"  # Unless there is a root user, that view has no masks.
    if not mounts.at("/tmp"):  # On a Mac, the mount plan has it under /private.
        yield "/tmp", f"exec,mode=1777,size={size}"
    for mount in container_mounts(mounts):
        if mount.access == "scratch" and mount.path not in on_disk:
            yield mount.path, f"exec,mode=1777,size={size}"
        elif mount.access == "parent":
            yield mount.path, "ro,mode=755"
        elif mount.access == "hide" and mount.folder:
            yield mount.path, f"ro,mode={111 if mounts.below(mount.path) else 0}"
