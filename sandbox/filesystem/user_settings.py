"""The user's settings that a sandbox gets a copy of, without their credentials."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from sandbox.filesystem.mounts import Mounts
from sandbox.policy.files import MAX_BYTES, read_small
from sandbox.policy.models import Policy
from sandbox.policy.taint import Taint, planted_link_error
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import trace


class SettingsSource(NamedTuple):
    """The host, as far as a run may take settings from it."""

    environ: Mapping[str, str]
    home: str
    workspace: str
    taint: Taint
    # The finished mounts.
    mounts: Mounts
    # Whether a `hide` pattern matches a real path, or a folder above it.
    hidden: Callable[[str], bool]
    # The git folders in the workspace and the writable grants, and those of the checkouts above them.
    git_dirs: Collection[str]
    # The run's whole policy, and its command if it has just one.
    policy: Policy
    command: tuple[str, ...] = ()
    # Each `.git` that leads to one of `git_dirs`.
    dot_gits: Collection[str] = ()

    def read(self, path: str, max_bytes: int = MAX_BYTES) -> bytes | None:
        """A settings file, or None if it is missing or the user hides it. Raises PolicyError if it is unusable."""
        if not os.path.exists(path):
            return None
        resolved = trace(path)
        if any(map(self.hidden, resolved.steps)):
            return None
        # Symlink attack: a run links a settings file to a secret, so that the next run gets a copy.
        if link := self.taint.planted_link(resolved, strict=False):
            raise planted_link_error(link, resolved.real)
        if (mount := self.mounts.covering(resolved.real)) and mount.role in ("hidden", "mandatory"):
            raise PolicyError(f"{path} is hidden: {mount.why}")
        return read_small(resolved.real, max_bytes)


@dataclass
class UserSettings:
    # Files for the private home, by their paths relative to it.
    files: dict[str, bytes] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    # For the user, whenever the run ends.
    warnings: list[str] = field(default_factory=list)
    # For the user, if the command fails and its last messages match the regular expression that is the key.
    hints: dict[str, str] = field(default_factory=dict)
    # Read-only files by their absolute paths: in a folder above the workspace, in /etc or in place of a mask.
    copies: dict[str, bytes] = field(default_factory=dict)
    # Files with which git reaches its remotes. See `GuestGit.add_files`.
    git_files: dict[str, str] = field(default_factory=dict)

    def hints_for(self, output: str) -> list[str]:
        return [hint for sign, hint in self.hints.items() if re.search(sign, output)]

    def __or__(self, other: "UserSettings") -> "UserSettings":
        return UserSettings(
            self.files | other.files,
            self.variables | other.variables,
            self.warnings + other.warnings,
            self.hints | other.hints,
            self.copies | other.copies,
            self.git_files | other.git_files,
        )
