"""A running container. Its main process is a shell that exits when the launcher's end of its stdin closes."""

import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from docker.errors import DockerException

from sandbox.backends import guest_files, mountpoints
from sandbox.backends.base import ExecSpec, Instance, ProcessHandle, RunContext, SandboxSpec
from sandbox.backends.docker import images, limits, proxy_container, seccomp_profile, selfcheck
from sandbox.backends.docker.engine import Engine, demultiplex, docker_errors, one_line, remove_run
from sandbox.backends.docker.exec import Container, ExecProcess
from sandbox.backends.docker.limits import OWN_PROCESSES
from sandbox.backends.docker.mount_monitor import DockerMountMonitor
from sandbox.backends.docker.proxy_container import is_in_sandbox
from sandbox.egress.attachment import InNamespace
from sandbox.util.errors import SandboxError

# Prints the container's first route, of which there must be none, and then waits on stdin.
_IDLE_SCRIPT = '{ read -r _; read -r route; } < /proc/net/route; echo "$route"; read -r _'
PINNED_VIEW = "/.sandbox-pins/view"
_INIT_USER = "65533:65533"  # Not the commands' user, so that none of them can signal or ptrace it.


class DockerInstance(Instance):
    def __init__(
        self,
        engine: Engine,
        spec: SandboxSpec,
        user: str,
        host_config: dict[str, Any],
        files: Mapping[str, bytes],
        variables: Mapping[str, str],
        context: RunContext,
    ) -> None:
        requested = spec.policy.image
        image = (
            images.ensure_pulled(engine, requested)
            if requested
            else images.ensure_built(engine, "workspace", spec.environ)
        )
        with ExitStack() as undo, docker_errors("start the sandbox"):
            folder = str(guest_files.run_folder(spec.run))
            context.watchdog.queue(shutil.rmtree, folder)
            context.watchdog.add(remove_run, engine.path, spec.run)
            undo.callback(shutil.rmtree, folder, ignore_errors=True)
            seccomp = seccomp_profile.profile()
            if engine.is_podman:  # It takes a path. No sandbox can write this folder.
                files, seccomp = {**files, "seccomp.json": seccomp.encode()}, f"{folder}/seccomp.json"
            guest_files.write_files(folder, files)
            mountpoints.check_mount_targets(spec.mount_plan.mounts)
            mountpoints.make_in_private_folders(spec.mount_plan.mounts, spec.run)
            monitor = DockerMountMonitor(spec.mount_plan.mounts, context, check_sockets=engine.native)
            undo.callback(monitor.close)
            # With NetworkDisabled it still gets a network namespace, and the engine skips half of its start-up work.
            config = {"Image": image, "User": _INIT_USER, "WorkingDir": "/", "NetworkDisabled": True}
            host_config = host_config | {"SecurityOpt": [f"seccomp={seccomp}"]}
            try:
                container_id = engine.create(
                    spec.run, config | {"Entrypoint": ["/bin/sh", "-c", _IDLE_SCRIPT]}, host_config
                )
            except SandboxError:
                remove_run(engine.path, spec.run)
                raise
            undo.callback(engine.remove, container_id)
            stdio = undo.enter_context(engine.attach(container_id))
            engine.api.start(container_id)
            stream, output = next(demultiplex(stdio), (2, b"it ended at once"))
            if stream != 1:
                raise SandboxError(
                    f"the image {image} needs a /bin/sh: {one_line(output.decode(errors='replace'))}"
                )
            if output != b"\n":
                raise SandboxError("the engine gave the sandbox a route to a network, so nothing was run")
            pid = engine.api.inspect_container(container_id)["State"]["Pid"]
            visible = engine.native and is_in_sandbox(pid, spec.run)
            self.monitor, self.pid, self.end_fd = monitor, pid if visible else None, stdio.fileno()
            self._container = Container(engine, container_id, user, variables, context, self.pid)
            if engine.is_podman or engine.rootless:
                selfcheck.check(self._container, host_config, spec.policy.limits)
            self.limits = limits.report(engine, spec.policy.limits, container_id, pid)
            if visible:
                # Only root can enter the view that holds the pins.
                pins = {
                    m.path for m in spec.mount_plan.mounts if m.role == "anti-rename" and os.getuid() != 0
                }
                mountpoints.verify(spec.mount_plan, pins, pid, PINNED_VIEW)
            self._attach_proxy(spec, context, self.pid, undo)
            monitor.check()
            self._cleanup = undo.pop_all()

    def spawn(self, command: ExecSpec) -> ProcessHandle:
        with docker_errors("start a command"):
            return ExecProcess(self._container, command)

    def terminate_processes(self) -> bool:
        return self._container.succeeds(
            "kill -s TERM -- -1 || :"
        )  # The container's own two are another user's.

    def is_empty(self) -> bool:
        """By the cgroup's own count, which a process cannot dodge by forking as it could a listing."""
        with suppress(DockerException, OSError, KeyError):
            if self.pid and self._container.engine.rootless:  # It may have no cgroup.
                return _has_only_own_processes(self.pid)
            counters = self._container.engine.api.stats(self._container.id, stream=False, one_shot=True)
            return bool(counters["pids_stats"]["current"] == OWN_PROCESSES)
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

    def _attach_proxy(self, spec: SandboxSpec, context: RunContext, pid: int | None, undo: ExitStack) -> None:
        """`pid` is the container's process, or None if the launcher cannot enter its namespaces."""
        engine, container_id = self._container.engine, self._container.id
        # If nothing is allowed, the proxy only logs refusals, which is not worth starting two more containers.
        # In a container of rootless Docker, it could not reach the host's loopback.
        if pid is None or (spec.proxy.allows_traffic and engine.shares_network):
            try:
                image = images.ensure_built(engine, "proxy", spec.environ)
            except SandboxError as error:
                if pid is None:
                    raise
                context.warn(
                    f"the proxy ran on the host, with the same rules, and not in a container: {error}"
                )
            else:
                proxy_container.start(engine, image, spec, context, container_id, undo)
                return
        context.attach_egress(InNamespace(pid))


def _has_only_own_processes(pid: int) -> bool:
    """A listing counts only if the kernel gave out no pid meanwhile. The second finds a fork that had begun before."""
    for _ in range(20):
        before = _last_pid()
        counts = {sum(map(str.isdigit, os.listdir(f"/proc/{pid}/root/proc"))) for _ in range(2)}
        if _last_pid() == before:
            return counts == {OWN_PROCESSES}
    return False


def _last_pid() -> str:
    return Path("/proc/loadavg").read_text().split()[-1]
