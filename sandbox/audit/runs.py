"""Make run ids, and find a run's audit log by its id."""

import os
import re
from pathlib import Path

from sandbox.util import paths
from sandbox.util.errors import SandboxError


def folder() -> Path:
    return paths.state() / "runs"


def new_id() -> str:
    return os.urandom(6).hex()


def log_path(run: str) -> Path:
    return folder() / f"{run}.jsonl"


def remember_last(workspace: Path, run: str) -> None:
    """Make `run` what the name `last` means in this workspace."""
    # A symlink, since some file systems force a flush when a regular file is replaced by a rename.
    state = paths.make_private(paths.workspace_state(workspace))
    os.symlink(run, state / f".last-{run}")
    os.replace(state / f".last-{run}", state / "last")


def find(name: str, workspace: Path) -> str:
    """Return the run id for `name`, which is an id, a unique prefix of one, or `last`."""
    name = name.strip().lower()
    if name == "last":
        for candidate in (workspace, *workspace.parents):
            last = paths.workspace_state(candidate) / "last"
            if last.is_symlink():
                if not log_path(run := os.readlink(last)).exists():
                    raise SandboxError(f"the record of the last run in {candidate}, {run}, has been removed")
                return run
        raise SandboxError(
            f"nothing has run in {workspace} yet; `sandbox runs` lists the runs of all workspaces"
        )
    found = (
        sorted(path.stem for path in folder().glob(f"{name}*.jsonl"))
        if re.fullmatch("[0-9a-f]+", name)
        else []
    )
    if not found:
        raise SandboxError(f"there is no run {name!r}; `sandbox runs` lists them")
    if len(found) > 1:
        raise SandboxError(f"{name!r} is the start of several runs: {', '.join(found[:5])}")
    return found[0]
