"""Seatbelt is undocumented and changes with macOS. So before any user's command, the guards are tried for real."""

import hashlib
import os
import subprocess
from contextlib import closing
from pathlib import Path

from sandbox.backends.seatbelt.profile import compile_profile
from sandbox.backends.selftest import SelfTest
from sandbox.filesystem.plan import build_mount_plan
from sandbox.policy.models import Filesystem
from sandbox.util import paths
from sandbox.util.errors import UnavailableError


def require(program: str) -> None:
    """A pass is remembered until the system or the profile changes."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.*"))]
    stamp = hashlib.sha256(repr((os.uname().version, program, sources)).encode()).hexdigest().encode()
    passed = paths.state() / "seatbelt-checked"
    if passed.exists() and passed.read_bytes() == stamp:
        return
    with closing(SelfTest()) as trial:
        mount_plan = build_mount_plan(Filesystem(), trial.workspace, {})
        command = compile_profile(mount_plan, str(trial.root / "private"), 1, ()).command(program)
        try:
            done = subprocess.run(
                [*command, *trial.command],
                cwd=trial.workspace,
                env={"PATH": os.defpath},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=30,
            )
        except subprocess.TimeoutExpired:
            raise UnavailableError("a trial of its guards did not finish") from None
        failed = [name for name, held in trial.findings(done.stdout).items() if not held]
    if failed:
        said = done.stderr.decode(errors="replace").strip()[:300]
        raise UnavailableError(f"a trial of its guards failed: {', '.join(failed)}\n{said}".strip())
    paths.replace_file(passed, stamp)
