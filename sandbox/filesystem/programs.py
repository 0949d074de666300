"""Finds the helper programs that the host runs, such as bubblewrap and git, where no sandbox could plant one."""

import os
import shlex
from collections.abc import Mapping

from sandbox.policy import trust
from sandbox.policy.taint import Taint
from sandbox.util.pathnames import ancestors, is_executable, trace

SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin", "/run/current-system/sw/bin")


def find_program(name: str, taint: Taint, environ: Mapping[str, str]) -> str | None:
    """The real path of a program: one that the user has trusted, or else the system's, or else one on PATH."""
    usable = [path for path in _candidates(name, environ) if not taint.is_hostile(path)]
    trusted = (path for path in usable if trust.is_vouched_for(os.path.realpath(path)))
    ordinary = (path for path in usable if not is_project_environment(path))
    found = next(trusted, None) or next(ordinary, None)
    return found and os.path.realpath(found)


def passed_over(name: str, environ: Mapping[str, str]) -> str:
    """A line to add to the error when `find_program` has found nothing, if there is a program that it left out."""
    found = _candidates(name, environ)[:1]
    return "".join(
        f"\n{path} may come from a sandbox; to use it: sandbox trust {shlex.quote(path)}" for path in found
    )


def is_project_environment(path: str) -> bool:
    """Whether `path` is in a virtual environment or `node_modules`, where a cloned project can put programs."""
    return any(
        "node_modules" in step.split("/")
        or any(os.path.lexists(f"{parent}/pyvenv.cfg") for parent in ancestors(step))
        for step in trace(path).steps
    )


def _candidates(name: str, environ: Mapping[str, str]) -> list[str]:
    folders = dict.fromkeys((*SYSTEM_PATH, *filter(os.path.isabs, environ.get("PATH", "").split(":"))))
    paths = (f"{folder}/{name}" for folder in folders)
    return [path for path in paths if is_executable(path)]
