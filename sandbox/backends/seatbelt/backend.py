"""The Seatbelt backend: finds `sandbox-exec`."""

import os
from collections.abc import Mapping

from sandbox.backends.base import Backend, Capabilities, SandboxSpec
from sandbox.backends.seatbelt.plan import SeatbeltPlan
from sandbox.filesystem.plan import MountPlan
from sandbox.util.errors import UnavailableError

PROGRAM = "/usr/bin/sandbox-exec"  # Never from PATH.


class Seatbelt(Backend):
    name = "seatbelt"
    capabilities = Capabilities(host_tools=True)

    def __init__(self, mount_plan: MountPlan, environ: Mapping[str, str]) -> None:
        if not os.access(PROGRAM, os.X_OK):
            raise UnavailableError(f"Seatbelt needs macOS, with its {PROGRAM}")

    def plan(self, spec: SandboxSpec) -> SeatbeltPlan:
        return SeatbeltPlan(PROGRAM, spec)
