"""The gVisor backend: finds `runsc`, and plans a bubblewrap sandbox for it to run in.

bubblewrap builds the file tree, so the host's kernel enforces every guard on files, whatever happens to gVisor's.
"""

from collections.abc import Mapping

from sandbox.backends.base import SandboxSpec
from sandbox.backends.bubblewrap.backend import Bubblewrap
from sandbox.backends.gvisor.instance import HOW_TO_GET_RUNSC
from sandbox.backends.gvisor.plan import GvisorPlan
from sandbox.filesystem.plan import MountPlan
from sandbox.filesystem.programs import find_program, passed_over
from sandbox.util.errors import PolicyError, UnavailableError
from sandbox.util.pathnames import within


class Gvisor(Bubblewrap):
    name = "gvisor"
    capabilities = Bubblewrap.capabilities._replace(trace=False)

    def __init__(self, mount_plan: MountPlan, environ: Mapping[str, str]) -> None:
        runsc = find_program("runsc", mount_plan.taint, environ)
        if not runsc:
            raise UnavailableError(
                f"runsc is not installed (outside the folders that a sandbox can write)\n{HOW_TO_GET_RUNSC}"
                + passed_over("runsc", environ)
            )
        super().__init__(mount_plan, environ)
        self.runsc = runsc

    def plan(self, spec: SandboxSpec) -> GvisorPlan:
        for mount in spec.mount_plan.mounts:
            if mount.role == "grant" and any(within(mount.path, top) for top in ("/dev", "/proc", "/sys")):
                raise PolicyError(
                    f"gVisor has its own /dev, /proc and /sys, so it cannot show {mount.path}\n"
                    "leave that out, or add --backend bubblewrap"
                )
        return GvisorPlan(**vars(super().plan(spec)), runsc=self.runsc)
