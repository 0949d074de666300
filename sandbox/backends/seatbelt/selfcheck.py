"""Seatbelt is undocumented and changes with macOS. So before any user's command, the guards are tried for real."""

import hashlib
import os
import subprocess
from contextlib import closing
from pathlib import Path

from sandbox import places
from sandbox.backends.seatbelt.profile import compile_profile
from sandbox.backends.trial import Trial
from sandbox.errors import UnavailableError
from sandbox.policy.models import Filesystem
from sandbox.view.build import build_view


def require(program: str) -> None:
    """A pass is remembered until the system or the profile changes."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.*"))]
    stamp = hashlib.sha256(repr((os.uname().version, program, sources)).encode()).hexdigest().encode()
    passed = places.state() / "seatbelt-checked"
    if passed.exists() and passed.read_bytes() == stamp:
        return
    with closing(Trial()) as trial:
        view = build_view(Filesystem(), trial.workspace, {})
        command = compile_profile(view, str(trial.root / "private"), 1, ()).command(program)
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
    places.replace_file(passed, stamp)
