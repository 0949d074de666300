"""Planning a bubblewrap sandbox."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from sandbox.backends import furnishing, masks, seccomp
from sandbox.backends.base import Backend, Cell, Context, Job, Plan, Spec
from sandbox.backends.bubblewrap.cell import BubblewrapCell
from sandbox.backends.bubblewrap.steps import Step, file_step, root_steps, sealing_steps
from sandbox.backends.furnishing import FOLDER
from sandbox.backends.spawning import find_program
from sandbox.errors import UnavailableError
from sandbox.view.build import View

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

    def __init__(self, view: View, environ: Mapping[str, str]) -> None:
        program = find_program("bwrap", view, environ)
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

    def plan(self, spec: Spec) -> "BubblewrapPlan":
        inside, mounts = spec.sidecar.inside(FOLDER), spec.view.mounts
        ours = {**inside.files, **furnishing.git_files(spec.view, FOLDER)}
        generated = {
            f"/etc/{name}": data
            for name, data in furnishing.etc_files(spec.view, inside, os.getuid(), os.getgid()).items()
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
        variables = furnishing.variables(spec, inside, FOLDER)
        return BubblewrapPlan(self.program, spec, steps, tuple(sealing_steps(mounts)), variables)


@dataclass(frozen=True)
class BubblewrapPlan(Plan):
    program: str
    spec: Spec
    steps: tuple[Step, ...]
    last_steps: tuple[Step, ...]
    variables: Mapping[str, str]

    def describe(self) -> str:
        lines = [self.program, *(f"  {step}" for step in (*self.steps, *self.last_steps))]
        lines.append(f"seccomp denies: {', '.join(seccomp.GROUPS)}, foreign ABIs")
        lines.append(f"variables: {' '.join(sorted(self.variables))}")
        return "\n".join(lines)

    def launch(self, context: Context, only: Job | None) -> Cell:
        return BubblewrapCell(self, context, only)
