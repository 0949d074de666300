"""Private, writable layers over the host's caches and toolchains. In a kept home they last from run to run."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack

from sandbox.backends.base import RunContext, SandboxSpec
from sandbox.backends.bubblewrap.args import Step
from sandbox.backends.bubblewrap.remount import Change, Failures
from sandbox.backends.guest_files import GUEST_FOLDER
from sandbox.filesystem import scratch
from sandbox.util import paths
from sandbox.util.text import listing

# Both are unmounted before any command starts.
_FRESH, _KEPT = f"{GUEST_FOLDER}/layers", f"{GUEST_FOLDER}/kept-layers"


class PrivateLayers:
    def __init__(self, spec: SandboxSpec) -> None:
        self._mounts, self._workspace = spec.mount_plan.mounts, spec.mount_plan.workspace
        self._layered = [mount for mount in self._mounts if mount.layered]
        self._folders = {_FRESH: scratch.layers_folder(spec.run)} if self._layered else {}
        if self._layered and spec.mount_plan.kept_home:
            self._folders[_KEPT] = spec.mount_plan.kept_home.layers

    def steps(self) -> Iterator[Step]:
        for guest, host in self._folders.items():
            yield Step(("--bind", host, guest), "for the layers, until they are mounted")

    def prepare(self, late: set[str], context: RunContext, cleanup: ExitStack) -> list[Change]:
        """Make the layers' folders. `late` has the mounts that are made after the layers."""
        for folder in self._folders.values():
            os.makedirs(folder, 0o700, exist_ok=True)
        written = _KEPT if _KEPT in self._folders and self._lock(cleanup) else _FRESH
        changes: list[Change] = []
        uppers = {}
        for mount in self._layered:
            name = scratch.layer_name(mount.path)
            uppers[mount.path] = f"{self._folders[written]}/{name}"
            for folder in (uppers[mount.path], f"{uppers[mount.path]}.work"):
                os.makedirs(folder, 0o755, exist_ok=True)
            is_shared = written == _FRESH and _KEPT in self._folders
            lower = (
                f"{_KEPT}/{name}:" if is_shared and os.path.isdir(f"{self._folders[_KEPT]}/{name}") else ""
            )
            options = (
                f"userxattr,lowerdir={lower}{{host}},upperdir={written}/{name},workdir={written}/{name}.work"
            )
            early = [inner.path for inner in self._mounts.below(mount.path) if inner.path not in late]
            children = (path for path in early if self._mounts.above(path) is mount)
            changes.append(("layer", mount.path, options, *children))
        if written == _FRESH:
            cleanup.callback(self._warn_of_dropped_changes, uppers, context)
        # Inner layers first, as an outer one puts them back on top.
        return [*reversed(changes), *(("detach", guest) for guest in self._folders)]

    def after_failures(self, failures: Failures, context: RunContext) -> None:
        # Where the user asked for no layer, a refused write says enough.
        if failures and (_KEPT in self._folders or any(mount.role == "cache" for mount in self._layered)):
            context.warn(
                f"{listing(list(failures), self._workspace)} stayed read-only, since a layer could not be mounted "
                f"({next(iter(failures.values())).rpartition(': ')[2]})\n"
                f"that needs Linux 5.11, and {paths.state()} on a local file system"
            )

    def _lock(self, cleanup: ExitStack) -> bool:
        """Two overlays with one upper folder would not see each other's changes or locks."""
        lock = cleanup.enter_context(open(f"{self._folders[_KEPT]}.lock", "wb"))  # noqa: SIM115
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _warn_of_dropped_changes(self, uppers: dict[str, str], context: RunContext) -> None:
        toolchains = (mount.path for mount in self._layered if mount.role == "toolchain")
        if changed := [path for path in toolchains if not _is_empty(uppers[path])]:
            why = (
                ", since another run was using this kept home\nrepeat the command when that run has ended"
                if _KEPT in self._folders
                else " with the run's private home\nto keep them from run to run: --keep-home"
            )
            context.warn(f"the changes to {listing(changed, self._workspace)} were dropped{why}")


def _is_empty(folder: str) -> bool:
    """Python writes byte code beside a package as it imports it."""
    return not any(files for parent, _, files in os.walk(folder) if not parent.endswith("/__pycache__"))
