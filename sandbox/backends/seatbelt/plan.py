"""A planned Seatbelt sandbox, which can be printed or launched."""

from dataclasses import dataclass

from sandbox.backends.base import ExecSpec, Instance, Plan, RunContext, SandboxSpec
from sandbox.backends.seatbelt import selfcheck
from sandbox.backends.seatbelt.instance import SeatbeltInstance, fresh_home, private_folder
from sandbox.backends.seatbelt.profile import compile_profile


@dataclass(frozen=True)
class SeatbeltPlan(Plan):
    program: str
    spec: SandboxSpec

    def describe(self) -> str:
        spec = self.spec
        profile = compile_profile(
            spec.mount_plan, private_folder(spec.run), fresh_home(spec), 0, spec.policy.network.ports
        )
        values = (f"P{number} = {value}" for number, value in enumerate(profile.parameters))
        return "\n".join([f"{self.program}, with the proxy's port in place of 0:", profile.text, *values])

    def launch(self, context: RunContext, single_command: ExecSpec | None) -> Instance:
        selfcheck.require(self.program)
        return SeatbeltInstance(self.program, self.spec, context)
