"""A planned container, which can be printed or launched."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from sandbox.backends import masks, seccomp
from sandbox.backends.base import ExecSpec, Instance, Plan, RunContext, SandboxSpec
from sandbox.backends.docker.engine import Engine
from sandbox.backends.docker.instance import DockerInstance
from sandbox.filesystem.mounts import WORKTREE_MARKER, Mount, Mounts

_HOST_TOOLS = ("system", "toolchain", "cache")


@dataclass(frozen=True)
class DockerPlan(Plan):
    engine: Engine
    spec: SandboxSpec
    user: str
    host_config: dict[str, Any]
    files: Mapping[str, bytes]
    variables: Mapping[str, str]

    def describe(self) -> str:
        settings = (
            f"{key}={value}" for key, value in self.host_config.items() if key not in ("Mounts", "Tmpfs")
        )
        return "\n".join(
            [
                f"a container of {self.spec.policy.image or 'our workspace image'}, as user {self.user}",
                f"  a read-only root, no capabilities, no new privileges, {', '.join(settings)}",
                *(f"  {mount}" for mount in container_mounts(self.spec.mount_plan.mounts)),
                f"seccomp denies: {', '.join(seccomp.GROUPS)}, foreign ABIs, and all that Docker does",
                f"variables: {' '.join(sorted(self.variables))}",
            ]
        )

    def launch(self, context: RunContext, single_command: ExecSpec | None) -> Instance:
        masks.create(container_mounts(self.spec.mount_plan.mounts))
        return DockerInstance(
            self.engine, self.spec, self.user, self.host_config, self.files, self.variables, context
        )


def container_mounts(mounts: Mounts) -> Iterator[Mount]:
    """The mounts that apply to a container. Its image has its own programs, so the host's are left out.

    So are the mounts that hide files among those programs.
    """
    for mount in mounts:
        above = mounts.above(mount.path)
        in_tools = mount.access == "hide" and above and above.role in _HOST_TOOLS
        if mount.why == WORKTREE_MARKER:  # Docker makes no symlinks, and any file will do.
            yield replace(mount, access="blank", source=None)
        elif mount.role not in _HOST_TOOLS and mount.access != "link" and not in_tools:
            yield mount
