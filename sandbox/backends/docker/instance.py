"""A running container. Its main process is a shell that exits when the launcher's end of its stdin closes."""

import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from socket import socket
from typing import TYPE_CHECKING, Any

from docker.errors import DockerException

from sandbox.backends import guest_files, mountpoints
from sandbox.backends.base import ExecSpec, ImageInfo, Instance, ProcessHandle, RunContext
from sandbox.backends.docker import images, limits, seccomp_profile, selfcheck, users
from sandbox.backends.docker.engine import demultiplex, docker_errors, one_line, remove_run
from sandbox.backends.docker.exec import Container, ExecProcess
from sandbox.backends.docker.layout import PINNED_VIEW
from sandbox.backends.docker.limits import OWN_PROCESSES
from sandbox.backends.docker.mount_monitor import DockerMountMonitor
from sandbox.backends.docker.proxy_container import ProxyContainers, is_in_sandbox
from sandbox.backends.oci.accounts import Accounts
from sandbox.egress.attachment import InNamespace
from sandbox.util.errors import PolicyError, SandboxError

if TYPE_CHECKING:
    from sandbox.backends.docker.plan import DockerPlan

# Prints the container's first route, of which there must be none, and then waits on stdin.
_IDLE_SCRIPT = '{ read -r _; read -r route; } < /proc/net/route; echo "$route"; read -r _'
INIT_USER = "65533:65533"  # Not the commands' user, so that none of them can signal or ptrace it.


class DockerInstance(Instance):
    _init: Mapping[str, Any] = {"User": INIT_USER, "Entrypoint": ["/bin/sh", "-c", _IDLE_SCRIPT]}
    _forbids_set_id = False

    def __init__(self, plan: "DockerPlan", context: RunContext) -> None:
        self._plan, self._context = plan, context
        self._engine, self._spec = engine, spec = plan.engine, plan.spec
        self._default_user, self._variables = "{}:{}".format(*engine.own_ids), plan.variables
        with ExitStack() as undo, docker_errors("start the sandbox"):
            base, image = map(engine.api.inspect_image, self._find_images())
            settings = base["Config"] or {}
            digest = f"sha256:{base['Id'].removeprefix('sha256:')}"
            self.image = ImageInfo(digest, settings.get("User") or "", settings.get("WorkingDir") or "")
            folder = str(guest_files.run_folder(spec.run))
            context.watchdog.add(shutil.rmtree, folder)
            undo.callback(shutil.rmtree, folder, ignore_errors=True)
            mountpoints.check_mount_targets(plan.mounts)
            mountpoints.make_in_private_folders(plan.mounts, spec.run)
            files, config = self._prepare(base, image, undo)
            seccomp = seccomp_profile.profile(forbids_set_id=self._forbids_set_id)
            if engine.is_podman:  # It takes a path. No sandbox can write this folder.
                files, seccomp = {**files, "seccomp.json": seccomp.encode()}, f"{folder}/seccomp.json"
            guest_files.write_files(folder, {**plan.files, **files})
            monitor = DockerMountMonitor(spec.mount_plan.mounts, context, check_sockets=engine.native)
            undo.callback(monitor.close)
            # With NetworkDisabled it still gets a network namespace, and the engine skips half of its start-up work.
            config |= {"Image": image["Id"], "WorkingDir": "/", "NetworkDisabled": True, **self._init}
            host_config = plan.host_config | {"SecurityOpt": [f"seccomp={seccomp}"]}
            proxy = self._early_proxy(undo)
            container_id, stdio = self._start(config, host_config, undo)
            pid = engine.api.inspect_container(container_id)["State"]["Pid"]
            visible = engine.native and is_in_sandbox(pid, spec.run)
            self.monitor, self.pid, self.end_fd = monitor, pid if visible else None, stdio.fileno()
            self._container = Container(
                engine,
                container_id,
                self._default_user,
                self._variables,
                context,
                self.pid,
                spec.policy.filesystem.writable_root,
            )
            if engine.is_podman or engine.rootless:
                self._check_confinement(host_config)
            self.limits = limits.report(engine, spec.policy.limits, container_id, pid)
            self._verify_mounts(self.pid)
            if self.pid and not proxy:
                context.attach_egress(InNamespace(self.pid))
            else:
                (proxy or self._start_proxy(undo)).attach(context, container_id, undo)
            monitor.check()
            self._cleanup = undo.pop_all()

    def spawn(self, command: ExecSpec) -> ProcessHandle:
        container, command = self._container, command._replace(cwd=self.to_guest_path(command.cwd))
        try:
            container = self._for_user(command.user) if command.user else container
        except PolicyError as error:
            command = users.refused(command, str(error))
        with docker_errors("start a command"):
            return ExecProcess(container, command)

    def to_guest_path(self, path: str) -> str:
        return self._spec.mount_plan.to_guest(path)

    def terminate_processes(self) -> bool:
        return self._container.succeeds(
            "kill -s TERM -- -1 || :"
        )  # The container's own two are another user's.

    def is_empty(self) -> bool:
        """By the cgroup's own count, which a process cannot dodge by forking as it could a listing."""
        own = limits.own_processes(self._spec.policy)
        with suppress(DockerException, OSError, KeyError):
            if self.pid and self._container.engine.rootless:  # It may have no cgroup.
                return _has_only_own_processes(self.pid, own)
            counters = self._container.engine.api.stats(self._container.id, stream=False, one_shot=True)
            return bool(counters["pids_stats"]["current"] == own)
        return False

    def freeze(self) -> Callable[[], None]:
        api, container_id = self._container.engine.api, self._container.id
        with docker_errors("pause the sandbox"):
            api.pause(container_id)

        def resume() -> None:
            with suppress(DockerException):
                api.unpause(container_id)

        return resume

    def close(self) -> None:
        with docker_errors("remove the sandbox"):
            self._cleanup.close()

    def _find_images(self) -> tuple[str, str]:
        """The image that was asked for, and the one to start."""
        requested = self._spec.policy.image
        image = (
            images.ensure_pulled(self._engine, requested)
            if requested
            else images.ensure_built(self._engine, "workspace", self._spec.environ)
        )
        return image, image

    def _prepare(
        self, base: Mapping[str, Any], image: Mapping[str, Any], undo: ExitStack
    ) -> tuple[dict[str, bytes], dict[str, Any]]:
        """Returns more generated files, and more of the container's config."""
        self._context.watchdog.add(remove_run, self._engine.path, self._spec.run)
        return {}, {}

    def _start(
        self, config: dict[str, Any], host_config: dict[str, Any], undo: ExitStack
    ) -> tuple[str, socket]:
        engine = self._engine
        try:
            container = engine.create(self._spec.run, config, host_config)
        except SandboxError:
            remove_run(engine.path, self._spec.run)
            raise
        undo.callback(self._end, container, config.get("Name"))
        stdio = undo.enter_context(engine.attach(container))
        engine.api.start(container)
        stream, output = next(demultiplex(stdio), (2, b"it ended at once"))
        if stream != 1:
            image = self._spec.policy.image or "for workspaces"
            raise SandboxError(
                f"the image {image} needs a /bin/sh: {one_line(output.decode(errors='replace'))}"
            )
        if self._routes(output) != b"\n":
            raise SandboxError("the engine gave the sandbox a route to a network, so nothing was run")
        return container, stdio

    def _end(self, container: str, name: str | None) -> None:
        self._engine.remove(container)

    def _routes(self, report: bytes) -> bytes:
        return report

    def _check_confinement(self, host_config: dict[str, Any]) -> None:
        selfcheck.check(self._container, host_config, self._spec.policy.limits)

    def _verify_mounts(self, pid: int | None) -> None:
        if pid is None:
            return
        plan = self._spec.mount_plan
        pins = {mount.path for mount in plan.mounts if mount.role == "anti-rename"}
        # Only root can enter the view that holds the pins.
        mountpoints.verify(plan, pins if os.getuid() != 0 else (), pid, PINNED_VIEW)
        if plan.workspace_at:
            mountpoints.verify(plan, pins, pid, place=plan.to_guest)

    def _for_user(self, user: str) -> Container:
        own = Accounts.parse(self._plan.files["passwd"], self._plan.files["group"])
        with suppress(PolicyError):
            uid, gid, _ = own.resolve(user)
            if (uid, gid) == self._engine.own_ids:
                return self._container
        raise PolicyError(
            f"cannot run as {user}: a container has other users only with --user or --writable-root"
        )

    def _early_proxy(self, undo: ExitStack) -> ProxyContainers | None:
        """The proxy's container, if it is known already that the run will use one."""
        engine = self._engine
        cannot_enter = not engine.native or (os.getuid() != 0 and not engine.rootless)
        # If nothing is allowed, the proxy only logs refusals, which is not worth starting two more containers.
        # In a container of rootless Docker, it could not reach the host's loopback.
        if cannot_enter or (self._spec.proxy.allows_traffic and engine.shares_network):
            try:
                return self._start_proxy(undo)
            except SandboxError as error:
                if cannot_enter:
                    raise
                self._context.warn(
                    f"the proxy ran on the host, with the same rules, and not in a container: {error}"
                )
        return None

    def _start_proxy(self, undo: ExitStack) -> ProxyContainers:
        image = images.ensure_built(self._engine, "proxy", self._spec.environ)
        return undo.enter_context(closing(ProxyContainers(self._engine, image, self._spec)))


def _has_only_own_processes(pid: int, own: int = OWN_PROCESSES) -> bool:
    """A listing counts only if the kernel gave out no pid meanwhile. The second finds a fork that had begun before."""
    for _ in range(20):
        before = _last_pid()
        counts = {sum(map(str.isdigit, os.listdir(f"/proc/{pid}/root/proc"))) for _ in range(2)}
        if _last_pid() == before:
            return counts == {own}
    return False


def _last_pid() -> str:
    return Path("/proc/loadavg").read_text().split()[-1]
