"""A planned bubblewrap sandbox, which can be printed or launched."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from sandbox.backends import seccomp
from sandbox.backends.base import ExecSpec, Instance, Plan, RunContext, SandboxSpec
from sandbox.backends.bubblewrap.args import DATA_FD, Step
from sandbox.backends.bubblewrap.entrypoint import choose_entrypoint, traced_entrypoint
from sandbox.backends.bubblewrap.instance import BubblewrapInstance
from sandbox.backends.bubblewrap.root import HostRoot
from sandbox.backends.limits import cgroups, defaults
from sandbox.filesystem.mounts import Mount, Mounts
from sandbox.policy.units import show_size


@dataclass(frozen=True)
class BubblewrapPlan(Plan):
    program: str
    spec: SandboxSpec
    steps: tuple[Step, ...]
    last_steps: tuple[Step, ...]  # These follow the entry point's steps.
    late: Mapping[str, Mount]  # What is mounted after all the steps, by path.
    variables: Mapping[str, str]
    root: HostRoot
    host_mounts: Mounts  # With the host's programs, even where an image replaces them.

    def describe(self) -> str:
        lines = [self.program, *(f"  {step}" for step in (*self.steps, *self.last_steps))]
        layered = (f"layer   {mount.path}" for mount in self.spec.mount_plan.mounts if mount.layered)
        if later := [*layered, *map(str, self.late.values()), *self.root.describe()]:
            lines += ("then, before the command starts:", *(f"  {line}" for line in later))
        lines.append(f"seccomp denies: {', '.join(seccomp.GROUPS)}, foreign ABIs")
        if self.spec.policy.audit.trace:
            lines.append("seccomp reports, for the record: programs that start, refused file accesses")
        limits = self.spec.policy.limits
        lines.append(
            f"limits: {limits.pids or defaults.processes(cgroups.hierarchies())} processes, "
            f"{show_size(defaults.shared_memory(limits))} in /dev/shm, killed first when memory runs out"
        )
        lines.append(f"variables: {' '.join(sorted(self.variables))}")
        return "\n".join(lines)

    def launch(self, context: RunContext, single_command: ExecSpec | None) -> Instance:
        root = self.root
        with ExitStack() as cleanup:
            root.prepare(context, cleanup)
            variables, runtime = root.variables(self.variables), (self.host_mounts, root.runtime_folder)
            if self.spec.policy.audit.trace:
                entrypoint = traced_entrypoint(*runtime)
            elif single_command and not root.user:
                command = single_command._replace(cwd=self.spec.mount_plan.to_guest(single_command.cwd))
                entrypoint = choose_entrypoint(command, variables, *runtime)
            else:
                entrypoint = choose_entrypoint(None, variables, *runtime)
            seccomp_step = Step(("--seccomp", DATA_FD), "", seccomp.program(fakes_chown=root.fakes_chown))
            steps = (*self.steps, *root.steps(), *entrypoint.steps, *self.last_steps, seccomp_step)
            return BubblewrapInstance(
                self.program, root, steps, self.late, entrypoint, variables, context, cleanup.pop_all()
            )
