"""The Seatbelt backend: finds `sandbox-exec`, and refuses the limits that it cannot enforce."""

import os
from collections.abc import Mapping

from sandbox.backends.base import Backend, SandboxSpec
from sandbox.backends.seatbelt.plan import SeatbeltPlan
from sandbox.filesystem.plan import MountPlan
from sandbox.util.errors import PolicyError, UnavailableError

PROGRAM = "/usr/bin/sandbox-exec"  # Never from PATH.


class Seatbelt(Backend):
    name = "seatbelt"

    def __init__(self, mount_plan: MountPlan, environ: Mapping[str, str]) -> None:
        if not os.access(PROGRAM, os.X_OK):
            raise UnavailableError(f"Seatbelt needs macOS, with its {PROGRAM}")

    def plan(self, spec: SandboxSpec) -> SeatbeltPlan:
        for name in ("memory", "pids", "cpus"):
            if getattr(spec.policy.limits, name):
                raise PolicyError(f"Seatbelt cannot enforce --{name}: leave it out, or add --backend docker")
        if spec.policy.limits.upload is not None and spec.policy.network.publish:
            raise PolicyError("Seatbelt cannot count a published port against `upload`: add --backend docker")
        return SeatbeltPlan(PROGRAM, spec)
