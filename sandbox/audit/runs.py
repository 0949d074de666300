"""Make run ids, and find a run's audit log by its id."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandbox.util import names, paths, regex
from sandbox.util.errors import SandboxError
from sandbox.util.pathnames import link_target

_LOG_NAME = regex.lazy(r"[0-9a-f]{12}\.jsonl")
_MAX_COMPLETIONS = 20


def folder() -> Path:
    return paths.state() / "runs"


def new_id() -> str:
    return os.urandom(6).hex()


def log_path(run: str) -> Path:
    return folder() / f"{run}.jsonl"


def remember_last(workspace: Path, run: str, cwd: Path | None = None) -> None:
    """Make `run` what the name `last` means in this workspace, and in the subfolder where it started."""
    for subfolder in (cwd, *cwd.parents)[: len(cwd.parts) - len(workspace.parts)] if cwd else ():
        (paths.workspace_state(subfolder) / "last").unlink(missing_ok=True)
    # A symlink, since some file systems force a flush when a regular file is replaced by a rename.
    state = paths.make_private(paths.workspace_state(workspace))
    os.symlink(run, state / f".last-{run}")
    os.replace(state / f".last-{run}", state / "last")


def workspace_of(folder: Path) -> Path:
    """The nearest folder, from `folder` upwards, in which anything has run. If there is none, `folder`."""
    has_run = (
        each for each in (folder, *folder.parents) if (paths.workspace_state(each) / "last").is_symlink()
    )
    return next(has_run, folder)


def start_event(run: str) -> dict[str, Any]:
    """The first event of a run's audit log. It is empty if that cannot be read."""
    from sandbox.audit import reader  # Starting a run does not need it.

    with suppress(SandboxError, OSError):
        return reader.parse(reader.first_line(log_path(run))) or {}
    return {}


def complete_run(incomplete: str) -> list[str]:
    """For the shell: `last`, the sandboxes' names, and the ids of the latest runs that start like this."""
    start, times = incomplete.lower(), {}
    with suppress(OSError), os.scandir(folder()) as entries:
        for entry in entries:
            if entry.name.startswith(start) and _LOG_NAME.fullmatch(entry.name):
                with suppress(OSError):
                    times[entry.name.removesuffix(".jsonl")] = entry.stat().st_mtime_ns
    latest = sorted(times, key=times.__getitem__, reverse=True)[:_MAX_COMPLETIONS]
    return [*(["last"] if "last".startswith(start) else []), *names.complete_name(start), *latest]


def find(name: str, workspace: Path) -> str:
    """Return the run id for `name`, which is a sandbox's name, an id, a unique prefix of one, or `last`."""
    name = name.strip().lower()
    if named := names.run_of(name):
        return named
    if name == "last":
        workspace = workspace_of(workspace)
        if not (run := link_target(str(paths.workspace_state(workspace) / "last"))):
            raise SandboxError(
                f"nothing has run in {workspace} yet; `sandbox runs` lists the runs of all workspaces"
            )
        if not log_path(run).exists():
            raise SandboxError(f"the record of the last run in {workspace}, {run}, has been removed")
        return run
    found = (
        sorted(path.stem for path in folder().glob(f"{name}*.jsonl"))
        if re.fullmatch("[0-9a-f]+", name)
        else []
    )
    if not found:
        raise SandboxError(f"there is no run {name!r}; `sandbox runs` lists them, and `sandbox ps` the names")
    if len(found) > 1:
        raise SandboxError(f"{name!r} is the start of several runs: {', '.join(found[:5])}")
    return found[0]
