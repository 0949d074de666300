"""Finds the project that a folder belongs to."""

from pathlib import Path

from sandbox.policy.models import Policy


def workspace_for(folder: Path, policy: Policy) -> Path:
    """The workspace of a run whose commands start in `folder`, which is a real path."""
    return folder
