"""For `doctor`: what would stop `exec` in this folder, apart from its backend. The self-tests use neither the user's
config nor the state folder, so they would not notice.
"""

import tempfile
from pathlib import Path

from sandbox.audit import run_state, runs
from sandbox.audit.signer import Signer
from sandbox.filesystem import scratch
from sandbox.filesystem.grants import check_workspace, real_workspace
from sandbox.policy import layers, taint_store
from sandbox.policy.files import Layer
from sandbox.policy.models import Policy
from sandbox.policy.system_policy import SystemPolicy
from sandbox.runtime.run_config import RunConfig
from sandbox.runtime.session import Session
from sandbox.util import paths
from sandbox.util.errors import PolicyError, SandboxError


def check_state() -> None:
    """Raises unless a run could keep its record and its private folders."""
    folder = paths.state()
    try:
        for folder in (paths.state(), runs.folder(), run_state.folder(), Path(scratch.run_folder(""))):
            with tempfile.TemporaryFile(buffering=0, dir=paths.make_private(folder)) as file:
                file.write(b".")
        folder = paths.state()
        Signer()
        taint_store.check(create=True)
    except OSError as error:
        raise SandboxError(
            f"cannot keep a record in {folder}: {error.strerror}\n"
            "make it writable, or set XDG_STATE_HOME to a folder that is"
        ) from None


def checked_policy(flags: dict[str, str], config: str | None) -> Policy:
    """The policy that `exec` would have. Raises if it would be refused."""
    named = Path(config).expanduser() if config else None
    found = layers.load(cwd := real_workspace("."), named, Layer.of("the flags", flags))
    policy = layers.combine(found.layers)
    try:
        check_workspace(str(found.workspace), ())
    except PolicyError:  # `doctor` is often typed in the home folder, where nobody means to run a command.
        return SystemPolicy.load().apply(policy, found.workspace)
    return Session(RunConfig(policy, found.workspace, cwd=cwd)).policy
