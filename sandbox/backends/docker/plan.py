"""A planned container, which can be printed or launched."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sandbox.backends import masks, seccomp
from sandbox.backends.base import ExecSpec, Instance, Plan, RunContext, SandboxSpec
from sandbox.backends.docker import host_files
from sandbox.backends.docker.engine import Engine
from sandbox.backends.docker.instance import DockerInstance
from sandbox.backends.docker.layout import container_mounts
from sandbox.backends.docker.rooted_instance import RootedInstance
from sandbox.filesystem.mounts import Mounts
from sandbox.policy.models import account_of


@dataclass(frozen=True)
class DockerPlan(Plan):
    engine: Engine
    spec: SandboxSpec
    mounts: Mounts  # By their paths inside.
    host_config: dict[str, Any]
    files: Mapping[str, bytes]
    variables: Mapping[str, str]

    def describe(self) -> str:
        settings = (
            f"{key}={value}" for key, value in self.host_config.items() if key not in ("Mounts", "Tmpfs")
        )
        policy, account = self.spec.policy, account_of(self.spec.policy)
        user = account or "{}:{}".format(*self.engine.own_ids)
        root = "a writable root" if policy.filesystem.writable_root else "a read-only root"
        set_id = "setuid and setgid modes, " * bool(
            account and host_files.forbids_set_id(self.engine, self.spec.mount_plan)
        )
        return "\n".join(
            [
                f"a container of {policy.image or 'our workspace image'}, as user {user}",
                f"  {root}, {'' if account else 'no capabilities, '}no new privileges, {', '.join(settings)}",
                *(f"  {mount}" for mount in container_mounts(self.mounts)),
                f"seccomp denies: {', '.join(seccomp.GROUPS)}, {set_id}foreign ABIs, and all that Docker does",
                f"variables: {' '.join(sorted(self.variables))}",
            ]
        )

    def launch(self, context: RunContext, single_command: ExecSpec | None) -> Instance:
        masks.create(container_mounts(self.mounts))
        if account_of(self.spec.policy):
            return RootedInstance(self, context)
        return DockerInstance(self, context)
