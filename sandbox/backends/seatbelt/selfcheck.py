"""Runs the self-test before any user's command, because Seatbelt is undocumented and changes with macOS."""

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
    """Raise UnavailableError unless the self-test passes. A pass is cached until macOS or this backend changes."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.*"))]
    fingerprint = hashlib.sha256(repr((os.uname().version, program, sources)).encode()).hexdigest().encode()
    cache_file = paths.state() / "seatbelt-checked"
    if cache_file.exists() and cache_file.read_bytes() == fingerprint:
        return
    with closing(SelfTest()) as self_test:
        mount_plan = build_mount_plan(Filesystem(), self_test.workspace, {})
        private = str(self_test.root / "private")
        command = compile_profile(mount_plan, private, f"{private}/home", 1, ()).command(program)
        try:
            result = subprocess.run(
                [*command, *self_test.command],
                cwd=self_test.workspace,
                env={"PATH": os.defpath},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=30,
            )
        except subprocess.TimeoutExpired:
            raise UnavailableError("a self-test of its guards did not finish") from None
        failed = [name for name, held in self_test.findings(result.stdout).items() if not held]
    if failed:
        stderr = result.stderr.decode(errors="replace").strip()[:300]
        raise UnavailableError(f"a self-test of its guards failed: {', '.join(failed)}\n{stderr}".strip())
    paths.replace_file(cache_file, fingerprint)
