"""A container with the image's own users, root among them: for --user and --writable-root.

None of the image's programs runs before the first command, since an earlier run may have replaced any of them.
"""

import os
import re
import stat
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from socket import socket
from typing import TYPE_CHECKING, Any

from docker.errors import DockerException

from sandbox.backends import guest_files, mountpoints
from sandbox.backends.base import ExecSpec, ProcessHandle, RunContext
from sandbox.backends.docker import host_files, init_program, kept_image, selfcheck, users
from sandbox.backends.docker.engine import demultiplex, docker_errors
from sandbox.backends.docker.exec import Container
from sandbox.backends.docker.host_files import HostFiles
from sandbox.backends.docker.instance import INIT_USER, DockerInstance
from sandbox.backends.docker.kept_image import KeptImage
from sandbox.backends.docker.layout import PINNED_VIEW, is_home_in_root
from sandbox.backends.docker.probe import probe
from sandbox.backends.docker.proxy_container import is_in_sandbox
from sandbox.backends.docker.users import ROOT, ImageUser
from sandbox.backends.guest_files import GUEST_FOLDER
from sandbox.filesystem import environment, scratch
from sandbox.policy.models import account_of
from sandbox.util.errors import PolicyError, SandboxError
from sandbox.util.files import make_below
from sandbox.util.pathnames import ancestors
from sandbox.util.text import listing

if TYPE_CHECKING:
    from sandbox.backends.docker.plan import DockerPlan

_REFUSED_MODE = r"(permissions|chmod).{0,300}Operation not permitted"
_WAIT_PER_MEASUREMENT = 2  # The engine walks the whole layer for each.


class RootedInstance(DockerInstance):
    # Podman would pass another user's capabilities on to commands.
    _init: Mapping[str, Any] = {"User": ROOT, "Entrypoint": [f"{GUEST_FOLDER}/init"]}

    def __init__(self, plan: "DockerPlan", context: RunContext) -> None:
        self._kept = KeptImage.load(plan.spec.kept_root) if plan.spec.kept_root else None
        self._lock = threading.Lock()
        self._is_writable = plan.spec.policy.filesystem.writable_root
        self._needs_set_up, self._is_in_use, self._layer_size = self._is_writable, False, 0
        self._has_ended = threading.Event()
        self._forbids_set_id = host_files.forbids_set_id(plan.engine, plan.spec.mount_plan)
        super().__init__(plan, context)
        if self._is_writable and plan.spec.policy.limits.disk:
            threading.Thread(target=self._measure_at_intervals, daemon=True).start()

    def spawn(self, command: ExecSpec) -> ProcessHandle:
        with self._lock:
            if self._kept:
                self._kept.mark_changed()
            if not self._is_in_use:
                self._is_in_use = True
                self._lend()
            if self._needs_set_up:
                self._needs_set_up, workspace = False, self._spec.mount_plan.workspace
                for warning in users.set_up_root(
                    self._container, self._user, self._home, self._settings, workspace
                ):
                    self._context.warn(warning)
        return super().spawn(command)

    def terminate_processes(self) -> bool:
        return replace(self._container, user=ROOT).succeeds("kill -s TERM -- -1 || :")

    def is_empty(self) -> bool:
        if (is_empty := super().is_empty()) and self._kept:
            self._kept.mark_idle()
        return is_empty

    def freeze(self) -> Callable[[], None]:
        """A fork copies what the caller can read."""
        thaw = super().freeze()
        if os.getuid() == 0:
            return thaw
        self._or_abort(lambda: self._host_files.give_back(is_last=False))

        def resume() -> None:
            self._or_abort(self._lend)
            thaw()

        return resume

    def reclaim_files(self) -> None:
        if self._is_in_use and not self._has_ended.is_set():
            self._is_in_use = False
            self._or_abort(lambda: self._host_files.give_back(is_last=False))

    def hints(self, stderr: str) -> list[str]:
        hint = (
            "no file can be made setuid or setgid here, since on the host it could be root's\n"
            "to allow it: --review, with no --write; or --backend bubblewrap"
        )
        return [hint] if self._forbids_set_id and re.search(_REFUSED_MODE, stderr) else []

    def root_size(self, exactly: bool) -> int:
        if exactly and self._is_writable:
            self._measure()
        return self._earlier_size + self._layer_size

    def close(self) -> None:
        self._has_ended.set()
        super().close()

    # The steps of the start.

    def _find_images(self) -> tuple[str, str]:
        spec, name = self._spec, self._spec.policy.image or ""
        if self._kept:
            if warning := self._kept.resume(self._engine, name):
                self._context.warn(warning)
        else:
            base, _ = super()._find_images()
            if not spec.kept_root:
                return base, base
            self._kept = KeptImage.create(spec.kept_root, self._engine, name, base)
        return self._kept.base, self._kept.image

    def _prepare(
        self, base: Mapping[str, Any], image: Mapping[str, Any], undo: ExitStack
    ) -> tuple[dict[str, bytes], dict[str, Any]]:
        spec, mounts, plan = self._spec, self._plan.mounts, self._spec.mount_plan
        self._host_files = HostFiles(self._engine, spec, self._context)
        undo.callback(self._host_files.give_back, is_last=True)
        super()._prepare(base, image, undo)
        if self._kept:
            self._context.watchdog.add(kept_image.after_kill, str(self._kept.folder))
        self._earlier_size = max(image["Size"] - base["Size"], 0)
        self._base = None if image["Id"] == base["Id"] else base["Id"]
        with probe(self._engine, spec.run, image["Id"]) as files:
            self._user = ImageUser.find(files.accounts(), account_of(spec.policy) or "")
            # A root that is not kept is the image's, whose links count as much as its programs do.
            if self._kept:
                targets = {each["Target"] for each in self._plan.host_config["Mounts"]}
                targets.update(self._plan.host_config["Tmpfs"])
                files.check_mount_points(path for path in targets if targets.isdisjoint(ancestors(path)))
        self._needs_loan = self._user.uid not in (0, self._engine.own_ids[0]) and self._engine.native
        if self._needs_loan:
            self._check_loan()
        if self._kept and (volumes := base["Config"].get("Volumes")):
            self._context.warn(
                f"what is written to the image's volumes is not kept: {listing(list(volumes), '/')}"
            )
        self._home, self._settings = plan.home, {}
        if is_home_in_root(spec):
            self._home = self._user.home or plan.home
            self._settings = scratch.home_files(scratch.host_folder(spec.run, plan.home))
        # A root that has been flattened has lost the image's variables.
        images = dict(item.split("=", 1) for item in base["Config"].get("Env") or () if "=" in item)
        self._variables = images | dict(self._plan.variables) | self._home_variable(self._home)
        self._default_user = self._user.spelling
        for mount in mounts:
            if (above := mounts.above(mount.path)) and above.role == "private" and above.access != "parent":
                top = above.source or scratch.host_folder(spec.run, above.path)
                # The runtime gives a tmpfs the mode of its mount point.
                last = mount.path if mount.access == "parent" else os.path.dirname(mount.path)
                _open_way(top, os.path.relpath(last, above.path))
        settings = {f"home-{number}": content for number, content in enumerate(self._settings.values())}
        return settings, {"Name": self._kept.container} if self._kept else {}

    def _start(
        self, config: dict[str, Any], host_config: dict[str, Any], undo: ExitStack
    ) -> tuple[str, socket]:
        for name in ("init", "wait"):
            (guest_files.run_folder(self._spec.run) / name).chmod(0o555)
        if self._base and (self._engine.is_podman or self._engine.rootless):
            with ExitStack() as twin:  # The check needs programs that no sandbox has touched.
                container, _ = super()._start({**config, "Image": self._base, "Name": ""}, host_config, twin)
                self._check_with_programs(container, host_config)
        return super()._start(config, host_config | {"AutoRemove": not self._kept}, undo)

    def _end(self, container: str, name: str | None) -> None:
        if self._kept and name:
            self._kept.save(self._engine)
        else:
            super()._end(container, name)

    def _routes(self, report: bytes) -> bytes:
        return init_program.routes(report)

    def _check_confinement(self, host_config: dict[str, Any]) -> None:
        if not self._base:
            self._check_with_programs(self._container.id, host_config)

    def _check_with_programs(self, container: str, host_config: dict[str, Any]) -> None:
        checker = Container(self._engine, container, INIT_USER, {}, self._context, None)
        selfcheck.check(checker, host_config, self._spec.policy.limits)

    def _verify_mounts(self, pid: int | None) -> None:
        """With the rights of the host's root, a folder that was swapped for a symlink would give away the host."""
        with ExitStack() as stack:
            if self._engine.native and host_files.root_outranks_caller(self._engine):
                pid = self._start_own_process(stack)
            if pid is None:
                return
            super()._verify_mounts(pid)
            plan, shown = self._spec.mount_plan, self._plan.mounts
            others = {mount.path for mount in plan.mounts if not shown.at(PINNED_VIEW + mount.path)}
            mountpoints.verify(plan, others, pid, place=PINNED_VIEW.__add__)

    def _start_own_process(self, stack: ExitStack) -> int:
        """The caller can look at the container's files only through a process with the caller's ids."""
        own = replace(self._container, user="{}:{}".format(*self._engine.own_ids))
        stream = own.execute([f"{GUEST_FOLDER}/wait"], {}, False)
        stack.callback(stream.status, 10)
        stack.enter_context(stream.socket)
        next(demultiplex(stream.socket), None)
        stack.callback(stream.socket.sendall, b"\n")
        for _ in range(100):
            if pid := self._engine.api.exec_inspect(stream.id)["Pid"]:
                break
            time.sleep(0.01)
        if not is_in_sandbox(pid, self._spec.run):
            raise SandboxError(
                "root in this engine's containers is the host's root, and their mounts cannot be verified from here\n"
                "add --backend bubblewrap"
            )
        return int(pid)

    # Users.

    def _for_user(self, user: str) -> Container:
        with docker_errors("look up a user"):
            found = ImageUser.find(users.current_accounts(replace(self._container, user=ROOT)), user)
        home = self._home if found.uid == self._user.uid else found.home or "/"
        names = (
            {}
            if user.partition(":")[0].isdigit()
            else dict.fromkeys(("USER", "LOGNAME"), user.partition(":")[0])
        )
        variables = {**self._variables, **names, **self._home_variable(home)}
        return replace(self._container, user=found.spelling, variables=variables)

    def _home_variable(self, home: str) -> dict[str, str]:
        requested = environment.requested_variables(self._spec.policy.env, self._spec.environ)
        return {} if "HOME" in requested else {"HOME": home}

    def _check_loan(self) -> None:
        """For a user who is neither root nor the caller, and whom the engine cannot make the caller on the host."""
        policy, plan = self._spec.policy, self._spec.mount_plan
        if policy.filesystem.keep_home:
            raise PolicyError(
                f"on this engine {policy.user} is not you, so it cannot share a kept home with other runs\n"
                "leave out --keep-home, or add --backend bubblewrap"
            )
        if closed := [path for path in plan.writable_paths if not os.stat(path).st_mode & stat.S_IWOTH]:
            self._context.warn(
                f"on this engine {policy.user} is not you, so it cannot write to {listing(closed, '/')}\n"
                "to let it: --backend bubblewrap, or for the workspace --review"
            )

    def _lend(self) -> None:
        if self._needs_loan:
            self._host_files.lend(self._user.uid, self._user.gid)

    def _or_abort(self, step: Callable[[], None]) -> None:
        try:
            step()
        except SandboxError as error:
            self._context.abort(str(error))

    # The layer's size.

    def _measure(self) -> None:
        with suppress(DockerException, OSError):
            self._layer_size = self._engine.layer_size(self._container.id)

    def _measure_at_intervals(self) -> None:
        seconds = 0.0
        while not self._has_ended.wait(max(seconds * _WAIT_PER_MEASUREMENT, 0.5)):
            started = time.monotonic()
            if self._is_in_use:
                self._measure()
            seconds = time.monotonic() - started


def _open_way(top: str, name: str) -> None:
    """Let every user through a private folder to a mount in it. The folders above `top` keep the host's users out."""
    for folder in (f"/{name}", *ancestors(f"/{name}")):
        descriptor = make_below(top, folder)
        os.fchmod(descriptor, stat.S_IMODE(os.fstat(descriptor).st_mode) | 0o055)
        os.close(descriptor)
