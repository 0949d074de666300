"""Planning a Seatbelt sandbox."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from sandbox.backends.base import Backend, ExecSpec, Instance, Plan, RunContext, SandboxSpec
from sandbox.backends.seatbelt import selfcheck
from sandbox.backends.seatbelt.instance import SeatbeltInstance, private_folder
from sandbox.backends.seatbelt.profile import compile_profile
from sandbox.filesystem.plan import MountPlan
from sandbox.util.errors import PolicyError, UnavailableError

PROGRAM = "/usr/bin/sandbox-exec"  # Never from PATH.


class Seatbelt(Backend):
    name = "seatbelt"

    def __init__(self, mount_plan: MountPlan, environ: Mapping[str, str]) -> None:
        if not os.access(PROGRAM, os.X_OK):
            raise UnavailableError(f"Seatbelt needs macOS, with its {PROGRAM}")

    def plan(self, spec: SandboxSpec) -> "SeatbeltPlan":
        for name in ("memory", "pids", "cpus"):
            if getattr(spec.policy.limits, name):
                raise PolicyError(f"Seatbelt cannot enforce --{name}: leave it out, or add --backend docker")
        return SeatbeltPlan(spec)


@dataclass(frozen=True)
class SeatbeltPlan(Plan):
    spec: SandboxSpec

    def describe(self) -> str:
        spec = self.spec
        profile = compile_profile(spec.mount_plan, private_folder(spec.run), 0, spec.policy.network.publish)
        values = (f"P{number} = {value}" for number, value in enumerate(profile.parameters))
        return "\n".join([f"{PROGRAM}, with the proxy's port in place of 0:", profile.text, *values])

    def launch(self, context: RunContext, single_command: ExecSpec | None) -> Instance:
        selfcheck.require(PROGRAM)
        return SeatbeltInstance(PROGRAM, self.spec, context)
