"""A running container. Its first process is a shell that waits for our end of a stream to close."""

import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from docker.errors import DockerException

from sandbox.backends import guest_files, masks, mountpoints
from sandbox.backends.base import ExecSpec, Instance, ProcessHandle, RunContext
from sandbox.backends.docker import images, proxy_container, seccomp_profile
from sandbox.backends.docker.engine import explained, frames, remove_run
from sandbox.backends.docker.exec import Container, Exec
from sandbox.backends.docker.mount_monitor import DockerMountMonitor
from sandbox.util.errors import SandboxError

if TYPE_CHECKING:
    from sandbox.backends.docker.backend import DockerPlan

# It prints the first route, of which there must be none.
_WAIT = '{ read -r _; read -r route; } < /proc/net/route; echo "$route"; read -r _'
_KEEPER = "65533:65533"  # Not the commands' user, so that none of them can end or trace it.


class DockerInstance(Instance):
    def __init__(self, plan: "DockerPlan", context: RunContext) -> None:
        spec, engine = plan.spec, plan.engine
        named = spec.policy.image
        image = images.fetch(engine, named) if named else images.ours(engine, "workspace", spec.environ)
        with ExitStack() as undo, explained("start the sandbox"):
            folder = str(guest_files.run_folder(spec.run))
            context.watchdog.queue(shutil.rmtree, folder)
            context.watchdog.add(remove_run, engine.path, spec.run)
            undo.callback(shutil.rmtree, folder, ignore_errors=True)
            guest_files.write_files(folder, plan.files)
            masks.make(spec.mount_plan.mounts)
            mountpoints.check_mount_targets(spec.mount_plan.mounts)
            vigil = DockerMountMonitor(spec.mount_plan.mounts, context, sockets=engine.native)
            undo.callback(vigil.close)
            # It still gets a network of its own, and the engine skips half of its start-up work.
            config = {"Image": image, "User": _KEEPER, "WorkingDir": "/", "NetworkDisabled": True}
            host = plan.host | {"SecurityOpt": [f"seccomp={seccomp_profile.profile()}"]}
            try:
                name = engine.create(spec.run, config | {"Entrypoint": ["/bin/sh", "-c", _WAIT]}, host)
            except SandboxError:
                remove_run(engine.path, spec.run)
                raise
            undo.callback(engine.remove, name)
            lifeline = undo.enter_context(engine.attach(name))
            engine.api.start(name)
            stream, said = next(frames(lifeline), (2, b"it ended at once"))
            if stream != 1:
                raise SandboxError(
                    f"the image {image} needs a /bin/sh: {said.decode(errors='replace').strip()}"
                )
            if said != b"\n":
                raise SandboxError("Docker gave the sandbox a route to a network, so nothing was run")
            self._container = Container(engine, name, plan.user, plan.variables, context)
            self._connect(plan, context, name, undo)
            vigil.check()
            self._cleanup = undo.pop_all()

    def spawn(self, job: ExecSpec) -> ProcessHandle:
        with explained("start a command"):
            return Exec(self._container, job)

    def freeze(self) -> Callable[[], None]:
        api, name = self._container.engine.api, self._container.name
        with explained("pause the sandbox"):
            api.pause(name)

        def thaw() -> None:
            with suppress(DockerException):
                api.unpause(name)

        return thaw

    def close(self) -> None:
        with explained("remove the sandbox"):
            self._cleanup.close()

    def _connect(self, plan: "DockerPlan", context: RunContext, name: str, undo: ExitStack) -> None:
        spec, engine = plan.spec, plan.engine
        pid = engine.api.inspect_container(name)["State"]["Pid"]
        reachable = engine.native and _is_within_reach(pid, name)
        if reachable:
            mountpoints.verify(spec.mount_plan, (), pid)
        # With only refusals to record, two more containers are not worth their time.
        if not reachable or spec.proxy.allows_traffic:
            try:
                image = images.ours(engine, "proxy", spec.environ)
            except SandboxError as error:
                if not reachable:
                    raise
                context.warn(
                    f"the proxy ran on the host, with the same rules, and not in a container: {error}"
                )
            else:
                proxy_container.start(engine, image, spec, context, name, undo)
                return
        spec.proxy.attach_namespace(context.loop, context.audit_log, pid)


def _is_within_reach(pid: int, container: str) -> bool:
    """Whether that pid means the container's process here too, and we may enter its namespaces."""
    try:
        os.stat(f"/proc/{pid}/ns/net")
        with open(f"/proc/{pid}/cgroup") as groups:
            return container in groups.read()
    except OSError:
        return False
