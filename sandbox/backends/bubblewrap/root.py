"""A sandbox's root and users: the host's programs or an image's, and where the workspace is among them."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack

from sandbox.backends import accounts
from sandbox.backends.base import ImageInfo, RunContext, SandboxSpec
from sandbox.backends.bubblewrap.args import Step
from sandbox.backends.bubblewrap.remount import Change
from sandbox.backends.guest_files import GUEST_FOLDER
from sandbox.backends.idmap import IdMap
from sandbox.filesystem.plan import MountPlan
from sandbox.util.errors import PolicyError


class HostRoot:
    """The host's programs, for one user. `ImageRoot` extends it."""

    image: ImageInfo | None = None
    ids: IdMap | None = None  # Only if there are several users. Otherwise bubblewrap writes the map.
    has_capabilities = False
    user: str | None = None  # For the supervisor to become, if commands would not be that user as they are.
    upper: str | None = None  # The host's folder with this run's changes to the root.
    fakes_chown = False
    runtime_folder = GUEST_FOLDER  # For the supervisor and its Python.

    def __init__(self, spec: SandboxSpec) -> None:
        self.spec, self.mount_plan = spec, spec.mount_plan
        # The mounts whose parents a command could rename, which would take their guards out of the monitor's sight.
        self.anchors = list(filter(None, [self.mount_plan.workspace_at]))

    def describe(self) -> Iterator[str]:
        if at := self.mount_plan.workspace_at:
            yield f"move    {self.mount_plan.workspace} to {at}"
        if self.spec.policy.user:
            yield f"user    {self.spec.policy.user}"

    def prepare(self, context: RunContext, cleanup: ExitStack) -> None:
        """Before the methods below. `cleanup` must end every process of the sandbox before it comes to this."""

    def own_ids(self) -> tuple[int, int]:
        """The user and group inside that stand for the caller."""
        user = self.spec.policy.user
        return accounts.on_host(user) if user else (os.getuid(), os.getgid())

    def steps(self) -> Iterator[Step]:
        if self.spec.policy.user:
            uid, gid = self.own_ids()
            yield Step(("--uid", str(uid), "--gid", str(gid)), f"you, as {self.spec.policy.user}")

    def variables(self, ours: Mapping[str, str]) -> Mapping[str, str]:
        return ours

    def changes(self) -> Iterator[Change]:
        """The last ones before "go"."""
        if at := self.mount_plan.workspace_at:
            yield "relocate", self.mount_plan.workspace, at, leaves_link(self.spec)

    def reclaim(self) -> None:
        """See `Instance.reclaim_files`."""


def leaves_link(spec: SandboxSpec) -> bool:
    """Whether a symlink can stand at the workspace's old path: not in a folder that the host or another run uses."""
    above = spec.mount_plan.mounts.above(spec.mount_plan.workspace)
    is_own = above and above.role == "private" and not spec.policy.filesystem.keep_home
    return bool(is_own or not (above and above.from_host))


def check_workspace_place(spec: SandboxSpec) -> None:
    plan = spec.mount_plan
    if not (at := plan.workspace_at):
        return
    if (over := plan.mounts.covering(at)) and over.role != "private" and not os.path.isdir(at):
        raise PolicyError(f"--workspace-at {at} would be made in the host's {over.path}; choose another path")
    if not leaves_link(spec) and _has_worktrees(plan):
        raise PolicyError(
            f"git finds this repository's worktrees by the path {plan.workspace}, which --workspace-at cannot keep here"
        )


def _has_worktrees(plan: MountPlan) -> bool:
    return any("/worktrees/" in git_dir for git_dir in plan.settings_source.git_dirs)
