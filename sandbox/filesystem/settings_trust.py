"""Reads a package manager's settings file, and tells the user's own from one that a project or a run supplied."""

import os
import shlex
from pathlib import Path

from sandbox.filesystem import git
from sandbox.filesystem.programs import is_project_environment
from sandbox.filesystem.user_settings import SettingsSource
from sandbox.policy import trust
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import trace, within, within_any


def read_own(source: SettingsSource, path: str) -> bytes | None:
    """A file, unless it is missing, hidden or a project's. Raises PolicyError if a sandbox could have changed it."""
    content, steps = read_unchanged(source, path), trace(path).steps
    in_project = is_in_project(source, path) or is_project_environment(path)
    return None if in_project and not (content and trust.is_trusted(Path(steps[-1]), content)) else content


def is_in_project(source: SettingsSource, path: str) -> bool:
    """Whether a path leads through the workspace or a checkout around it, which the user may have cloned."""
    tops = (top for top in git.enclosing_checkouts(source.workspace) if not within(source.home, top))
    projects = [source.workspace, *tops]
    return any(within_any(step, projects) for step in trace(path).steps)


def read_unchanged(source: SettingsSource, path: str) -> bytes | None:
    """Raises PolicyError if a sandbox could have changed the file."""
    content = source.read(path) if os.path.isfile(path) else None
    real = trace(path).real
    # A run could have changed a mirror or turned off a safety switch. This comes after the read, against TOCTOU.
    if content is not None and source.taint.was_changed(real) and not trust.is_trusted(Path(real), content):
        raise PolicyError(
            f"it was changed while a sandbox could write it\nto accept it: sandbox trust {shlex.quote(real)}"
        )
    return content
