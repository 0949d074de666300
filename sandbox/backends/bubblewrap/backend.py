"""Planning a bubblewrap sandbox."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from sandbox.backends import guest_files, masks, seccomp
from sandbox.backends.base import Backend, ExecSpec, Instance, Plan, RunContext, SandboxSpec
from sandbox.backends.bubblewrap.args import Step, file_step, root_steps, sealing_steps
from sandbox.backends.bubblewrap.instance import BubblewrapInstance
from sandbox.backends.guest_files import FOLDER
from sandbox.backends.spawn import find_program
from sandbox.filesystem.plan import MountPlan
from sandbox.util.errors import UnavailableError

_ISOLATION = (
    Step(("--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try")),
    Step(("--unshare-net",), "only loopback, where the proxy listens"),
    Step(("--cap-drop", "ALL")),
    Step(("--new-session", "--die-with-parent")),
)
# Where programs that ignore SSL_CERT_FILE look for authorities.
_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/ssl/cert.pem", "/etc/pki/tls/certs/ca-bundle.crt")


class Bubblewrap(Backend):
    name = "bubblewrap"

    def __init__(self, mount_plan: MountPlan, environ: Mapping[str, str]) -> None:
        program = find_program("bwrap", mount_plan, environ)
        if not program:
            raise UnavailableError(
                "bubblewrap is not installed (outside the folders that a sandbox can write)\n"
                "install it: sudo apt install bubblewrap, or the same with dnf, pacman or zypper"
            )
        self.program = program

    @cached_property
    def overlays(self) -> bool:  # type: ignore[override]
        # Reading the program is quicker than asking it.
        with open(self.program, "rb") as file:
            return b"--overlay-src" in file.read()

    def plan(self, spec: SandboxSpec) -> "BubblewrapPlan":
        inside, mounts = spec.proxy.guest_env(FOLDER), spec.mount_plan.mounts
        ours = {**inside.files, **guest_files.git_files(spec.mount_plan, FOLDER)}
        generated = {
            f"/etc/{name}": data
            for name, data in guest_files.etc_files(spec.mount_plan, inside, os.getuid(), os.getgid()).items()
        }
        generated["/etc/gitconfig"] = ours["gitconfig"]
        if bundle := inside.files.get(os.path.basename(inside.variables.get("SSL_CERT_FILE", ""))):
            generated |= dict.fromkeys(filter(os.path.exists, _BUNDLES), bundle)
        steps = (
            *_ISOLATION,
            *root_steps(mounts, spec.overlays, generated),
            *(file_step(f"{FOLDER}/{name}", content) for name, content in ours.items()),
            *(
                file_step(f"{FOLDER}/{name}", b"", "to guard a replaced file with", mode)
                for name, mode in masks.MODES.items()
            ),
        )
        variables = guest_files.variables(spec, inside, FOLDER)
        return BubblewrapPlan(self.program, spec, steps, tuple(sealing_steps(mounts)), variables)


@dataclass(frozen=True)
class BubblewrapPlan(Plan):
    program: str
    spec: SandboxSpec
    steps: tuple[Step, ...]
    last_steps: tuple[Step, ...]
    variables: Mapping[str, str]

    def describe(self) -> str:
        lines = [self.program, *(f"  {step}" for step in (*self.steps, *self.last_steps))]
        lines.append(f"seccomp denies: {', '.join(seccomp.GROUPS)}, foreign ABIs")
        lines.append(f"variables: {' '.join(sorted(self.variables))}")
        return "\n".join(lines)

    def launch(self, context: RunContext, single_command: ExecSpec | None) -> Instance:
        return BubblewrapInstance(self, context, single_command)
