"""The host's files under a container that has several users. An engine cannot map one of those to the caller.

So what they make is theirs on the host until it is given back, and on a rootful engine their root is the host's.
"""

import json
import os
import stat
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from importlib import resources
from typing import Any

from sandbox.backends.base import RunContext, SandboxSpec
from sandbox.backends.docker import chown, images
from sandbox.backends.docker.engine import Engine, bind, demultiplex, docker_errors, one_line
from sandbox.backends.docker.layout import container_mounts, is_home_in_root
from sandbox.filesystem import scratch
from sandbox.filesystem.mounts import Mount
from sandbox.filesystem.plan import MountPlan
from sandbox.filesystem.scratch import home_files
from sandbox.policy.taint import ctime
from sandbox.util.errors import PolicyError, SandboxError
from sandbox.util.files import read_below, write_below

_CURE = "or add --backend bubblewrap"
_IN_HELPER = "/host"


def root_outranks_caller(engine: Engine) -> bool:
    return not engine.rootless and os.getuid() != 0


def forbids_set_id(engine: Engine, plan: MountPlan) -> bool:
    """Our private folders are as closed as the engine's own storage, which has the image's setuid programs."""
    return root_outranks_caller(engine) and bool(plan.writable_paths)


def check_reach(plan: MountPlan) -> None:
    """Refuse a run in which the host's root could read, change or ask for more than the caller can."""
    why = "root in this engine's containers is the host's root"
    skipped = {mount.path for mount in plan.mounts if mount.role != "anti-rename"}
    for mount in container_mounts(plan.mounts):
        if mount.from_host and not mount.source and mount.role != "anti-rename":
            try:
                for entry in chown.walk(mount.path, skipped):
                    if problem := _problem(mount, entry):
                        raise PolicyError(f"{why}, and could {problem}, {_CURE}")
            except PermissionError:
                raise PolicyError(
                    f"{why}, and {mount.path} has a folder that you cannot list\n--hide that, {_CURE}"
                ) from None


def _problem(mount: Mount, entry: chown.WalkedFile) -> str | None:
    mode, name = entry.status.st_mode, os.path.basename(entry.path)
    if stat.S_ISSOCK(mode):
        return f"use the socket {entry.path} as root\nleave it out"
    if entry.status.st_uid == os.getuid() or stat.S_ISLNK(mode):
        return None
    if mount.access == "write":
        return f"change {entry.path}, which is not yours\nadd it to `protect` under [filesystem], or use --review"
    needed = os.R_OK | os.X_OK * stat.S_ISDIR(mode)
    return (
        None
        if os.access(name, needed, dir_fd=entry.folder)
        else f"read {entry.path}, which you cannot\n--hide it"
    )


class HostFiles:
    """Make it before the container starts, and call `give_back` when that has ended."""

    def __init__(self, engine: Engine, spec: SandboxSpec, context: RunContext) -> None:
        plan, self._engine = spec.mount_plan, engine
        # The sandbox's own image must not be given the folders without their masks.
        helper = None if os.getuid() == 0 else images.ensure_built(engine, "proxy", spec.environ)
        skipped = {mount.path for mount in plan.mounts if mount.access != "write" or mount.source}
        foreign = [inode for top in plan.writable_paths for inode in _foreign(top, skipped)]
        since = ctime(scratch.run_folder(spec.run))
        job = {"run": spec.run, "image": helper, "skipped": list(skipped), "foreign": foreign, "since": since}
        sources = [
            m.source for m in plan.mounts if m.access == "write" and m.source and m.role != "anti-rename"
        ]
        fresh = {m.path: scratch.host_folder(spec.run, m.path) for m in plan.mounts if m.access == "scratch"}

        def job_for(*tops: str) -> dict[str, Any]:
            return job | {"tops": dict(_identities(map(os.path.realpath, tops)))}

        self._all = job_for(*plan.writable_paths, *sources, *fresh.values())
        self._lasting = job_for(*plan.writable_paths, *sources)
        self._home = None if is_home_in_root(spec) else fresh.get(plan.home)
        self._private = job_for(*sources, *filter(None, [self._home]))
        self._settings, self._was_lent = home_files(self._home) if self._home else {}, False
        context.watchdog.add(after_kill, engine.path, self._all)

    def lend(self, uid: int, gid: int) -> None:
        """Give the home and the copy for review to the sandbox's user. The host's own folders are never lent."""
        self._was_lent = True
        _change_owner(self._engine, self._private, uid, gid)

    def give_back(self, *, is_last: bool) -> None:
        """While the sandbox lives, what is in /tmp keeps its owner."""
        _give_back(self._engine, self._all if is_last else self._lasting)
        # A new owner makes a file look changed, and so like work that the run has left in its home.
        for name, content in self._settings.items() if is_last and self._was_lent else ():
            with suppress(OSError):
                if self._home and read_below(self._home, name, len(content)) == content:
                    write_below(self._home, name, None)


def after_kill(path: str, job: dict[str, Any]) -> None:
    _give_back(Engine(path), job)


def _identities(paths: Iterable[str]) -> Iterable[tuple[str, list[int]]]:
    for path in paths:
        with suppress(OSError):
            yield path, [(status := os.lstat(path)).st_dev, status.st_ino]


def _foreign(top: str, skipped: set[str]) -> list[int]:
    """The topmost files of other users, such as a database's volume, which keep their owner."""
    return [
        entry.status.st_ino
        for entry in chown.walk(top, skipped, is_strict=False)
        if entry.status.st_uid not in (os.getuid(), entry.parent and entry.parent.st_uid)
    ]


def _give_back(engine: Engine, job: dict[str, Any]) -> None:
    with suppress(PermissionError):  # Looking is much quicker than starting a container.
        if job["image"] and not any(chown.due(job, os.getuid(), os.getgid())):
            return
    _change_owner(engine, job, *engine.own_ids)


def _change_owner(engine: Engine, job: dict[str, Any], uid: int, gid: int) -> None:
    try:
        if job["image"]:
            _run_helper(engine, job, uid, gid)
        else:
            chown.hand_over(job, uid, gid)
    except (OSError, SandboxError) as error:
        raise SandboxError(f"cannot change the owner of the sandbox's files: {error}") from None


def _run_helper(engine: Engine, job: dict[str, Any], uid: int, gid: int) -> None:
    source = resources.files(__package__).joinpath("chown.py").read_text()
    config = {
        "Image": job["image"],
        "User": "0:0",
        "Entrypoint": ["python3", "-c", source],
        "NetworkDisabled": True,
    }
    host_config = {
        "NetworkMode": "none",
        "IpcMode": "private",
        "CapAdd": ["CHOWN", "DAC_OVERRIDE", "FOWNER"],
        "Mounts": [bind(top, _IN_HELPER + top, True) for top in job["tops"] if os.path.lexists(top)],
    }
    with ExitStack() as undo, docker_errors("run a helper"):
        undo.callback(engine.remove, helper := engine.create(job["run"], config, host_config))
        stdio = undo.enter_context(engine.attach(helper))
        engine.api.start(helper)
        stdio.sendall(json.dumps([job, uid, gid, _IN_HELPER]).encode() + b"\n")
        output = b"".join(data for _, data in demultiplex(stdio)).decode(errors="replace").strip()
    if output != "done":
        raise SandboxError(one_line(output.rpartition("\n")[2] or "the helper died"))
