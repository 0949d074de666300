"""Reads a file that decides a policy, and has later runs protect it wherever its symlinks lead."""

import os
import shlex
from pathlib import Path
from typing import NamedTuple

from sandbox.policy import trust
from sandbox.policy.files import MAX_BYTES, read_small
from sandbox.policy.taint import Taint, link_guards
from sandbox.util import paths
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import trace, within


class ConfigFile(NamedTuple):
    path: Path
    content: bytes
    # A sandbox could have written it or a symlink on the way, and the user has not trusted this content.
    suspect: bool

    @classmethod
    def read(cls, path: Path, max_bytes: int = MAX_BYTES, *, protect: bool = True) -> "ConfigFile":
        """Unless `protect` is false, later runs that could write the file get it read-only."""
        path, taint = path.absolute(), Taint()
        resolved = trace(str(path))
        content = read_small(path, max_bytes)
        # After the read, so that a running sandbox cannot change the file between the check and its use (TOCTOU).
        redirected = trace(str(path)) != resolved or taint.planted_link(resolved, strict=False)
        # Once a file has been accepted, its folders cannot be renamed. Before, a run could move another into place.
        # Every run guards the user's own.
        is_pinned = path.parent == paths.config() or taint.stored("config", resolved.real) == "accepted"
        changed = redirected or taint.was_changed(resolved.real, or_moved=not is_pinned)
        trusted = (trust.is_trusted(Path(name), content) for name in (path, resolved.real))
        suspect = bool(changed) and not any(trusted)
        # A path such as /dev/stdin means another file each time.
        if protect and not any(within(step, "/proc") for step in resolved.steps):
            links = link_guards(link for link, _ in resolved.links if not redirected)
            taint.remember({("config", resolved.real): "suspect" if suspect else "accepted", **links})
        return cls(path, content, suspect)

    def of_workspace(self) -> bytes:
        """The content of a workspace's own file, which needs trust anyway to widen the policy.

        Only its name protects such a file. Behind a symlink, a run could have taken denials out of it.
        """
        return self.content if os.path.realpath(self.path) == str(self.path) else self.accepted()

    def accepted(self) -> bytes:
        """The content, unless it is suspect."""
        if self.suspect:
            raise PolicyError(
                f"{self.path} was changed while a sandbox could write it\n"
                f"read it, and then accept it: sandbox trust {shlex.quote(str(self.path))}"
            )
        return self.content
