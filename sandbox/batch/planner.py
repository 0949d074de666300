"""Work out the workspace and the whole policy of each task, for the local executor and for Ray alike."""

import os
import threading
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

from sandbox.batch.tasks import Task, rebase
from sandbox.filesystem.mounts import Mounts
from sandbox.filesystem.plan import build_mount_plan
from sandbox.filesystem.sensitive import AUTORUN_NAMES, is_dotenv
from sandbox.policy import anchors, project, trust
from sandbox.policy.config_files import ConfigFile
from sandbox.policy.extension_tables import GUARD_EVENTS
from sandbox.policy.files import parse_layer
from sandbox.policy.layers import WORKSPACE_FILE, addons_of, extended, merge, other_layer, restrictions
from sandbox.policy.models import Filesystem, Policy
from sandbox.policy.system_policy import SystemPolicy
from sandbox.runtime.run_config import RunConfig
from sandbox.util import paths
from sandbox.util.errors import PolicyError
from sandbox.util.text import say


class BatchOptions(Protocol):
    """The command's `PolicyOptions`."""

    @property
    def workspace(self) -> Path: ...

    @property
    def cwd(self) -> Path: ...

    @property
    def policy(self) -> Policy: ...

    @property
    def discover(self) -> bool: ...


@dataclass(frozen=True)
class PlannedTask:
    task: Task
    folder: Path
    policy: Policy
    provenance: object = None  # For the agent, which alone reads it.
    start: str = "."  # Where its commands start, relative to `folder`.

    @property
    def run_config(self) -> RunConfig:
        command = self.task.command or ("run", self.task.task[:2000])
        return RunConfig(self.policy, self.folder, command, cwd=self.folder / self.start)


class Planner:
    """A task in a subfolder has the denials of the batch's workspace and those of its own folder."""

    def __init__(self, options: BatchOptions) -> None:
        self._options, self.root = options, options.workspace
        system = SystemPolicy.load()
        # The system policy's relative paths must mean the same in a subfolder, and its denials hold on a node.
        denials = {
            "filesystem": {key: system.value("filesystem", key) or () for key in ("hide", "protect")},
            "network": {"deny": system.value("network", "deny") or ()},
        }
        self.policy = extended(options.policy, denials)
        self._imposed_labels = system.value("audit", "labels")
        self._notify, self._lock = cache(say), threading.Lock()  # Each notice is shown once.

    def plan(self, task: Task) -> PlannedTask:
        """Raises SandboxError if the task must not run. Any thread may call it."""
        with self._lock:
            batch = self._for_agent(self.policy, self.root)[0] if task.task else self.policy
            folder, policy = (
                task.resolve_workspace(self.root, batch),
                task.narrow_policy(self.root, self.policy),
            )
            if self._imposed_labels:  # On a node too.
                policy = extended(policy, {"audit": {"labels": self._imposed_labels}})
            if folder != self.root:
                policy = extended(policy, {"filesystem": self._root_restrictions(folder)})
                policy = extended(self._with_files_above(folder, policy), {"filesystem": {"project": False}})
                policy = extended(policy, self._own_restrictions(folder, policy))
            start = os.path.relpath(self._options.cwd, folder) if task.workspace == "." else "."
            if task.task:
                return PlannedTask(task, folder, *self._for_agent(policy, folder), start)
            return PlannedTask(task, folder, policy, start=start)

    def _for_agent(self, policy: Policy, folder: Path) -> tuple[Policy, object]:
        # The agent is a higher layer, so it is loaded by name, as the CLI loads its commands.
        configure = import_module(f"{paths.AGENT_PACKAGE}.extensions.configure")
        configured: tuple[Policy, object] = configure.unattended(
            self._options, self._notify, policy, folder, lambda pattern: rebase(pattern, self.root, folder)
        )
        return configured

    @cached_property
    def _root_mounts(self) -> Mounts | None:
        """What a sandbox on the batch's workspace would see. Home cannot be a workspace, though it can hold tasks."""
        if paths.home().resolve().is_relative_to(self.root):
            return None
        files = Filesystem(**self.policy.filesystem.model_dump(include={"write", "hide", "protect"}))
        return build_mount_plan(files, self.root, os.environ).mounts

    def _root_restrictions(self, folder: Path) -> dict[str, tuple[str, ...]]:
        """What only a look from the root shows, such as a git hook that is a symlink to a script in `folder`."""
        if (mounts := self._root_mounts) is None:
            return {}
        if not mounts.is_writable(str(folder)) and (mount := mounts.covering(str(folder))):
            raise PolicyError(f"the workspace {folder} lies in {mount.path}, which is guarded: {mount.why}")
        found: dict[str, tuple[str, ...]] = {"hide": (), "protect": ()}
        for mount in mounts.below(str(folder)):
            path = Path(mount.path).relative_to(folder)
            # The task's own plan guards these by their names.
            if is_dotenv(path.name) or path.name in AUTORUN_NAMES or ".git" in path.parts:
                continue
            if mount.role in ("hidden", "protected"):
                found["hide" if mount.role == "hidden" else "protect"] += (f"./{path}",)
        return found

    def _with_files_above(self, folder: Path, policy: Policy) -> Policy:
        """Add the denials of each sandbox.toml between the batch's workspace and `folder`."""
        for place in project.holding(WORKSPACE_FILE, folder.parent) if self._options.discover else ():
            if self.root in place.parents and (layer := other_layer(place, self._notify)):
                kept = restrictions(layer, policy.model_dump(exclude_unset=True))
                policy = extended(
                    policy, merge(anchors.of_file_in(place, kept), addons_of(layer, place, self._notify))
                )
        return policy

    def _own_restrictions(self, folder: Path, policy: Policy) -> dict[str, Any]:
        """What the folder's sandbox.toml takes away. Its guard hooks run a command, so they need trust."""
        if not (self._options.discover and os.path.lexists(path := folder / WORKSPACE_FILE)):
            return {}
        file = ConfigFile.read(path)
        layer = parse_layer(path, file.of_workspace())
        kept = restrictions(layer, policy.model_dump(exclude_unset=True))
        kept = merge(kept, addons_of(layer, folder, self._notify))
        if hooks := {e: listed for e, listed in layer.tables.get("hooks", {}).items() if e in GUARD_EVENTS}:
            if trust.is_trusted(path, file.content):
                kept["hooks"] = hooks
            elif trust.was_ever_trusted(path):  # An edit must not lift a guard that was in force.
                raise PolicyError(
                    f"{path} has hooks, and has changed since it was trusted\nto accept it: sandbox trust -C {folder}"
                )
            else:
                self._notify(
                    f"{path} is not trusted, so its hooks are passed over\nto accept them: sandbox trust -C {folder}"
                )
        return kept
