"""Carries a shell's history from one fresh home to the next in the same workspace. A kept home holds its own.

Only `sandbox shell` gets it: commands typed there may hold secrets, and a planted line could be run by mistake.
"""

import os
from contextlib import suppress

from sandbox.policy.files import read_small
from sandbox.util import paths
from sandbox.util.birth import birth_time
from sandbox.util.errors import PolicyError

# In the home. Not the shells' usual names, under which a grant could show the host's history.
_NAMES = (".sandbox_history.bash", ".sandbox_history.zsh")
_KEPT_BYTES, _MAX_BYTES = 256 << 10, 16 << 20


class ShellHistory:
    def __init__(self, workspace: str) -> None:
        self._folder = paths.workspace_state(workspace)
        # Another project may come to lie at this path.
        self._header = b"%d %d\n" % (os.stat(workspace).st_ino, birth_time(workspace))
        self.files = {name: lines for name in _NAMES if (lines := self._stored(name))}

    def save(self, home: str) -> None:
        """`home` is the host's folder. Every process in the sandbox must be dead."""
        for name in _NAMES:
            # Symlink attack: a link to a file of the host would copy that into the next shell.
            if not os.path.islink(f"{home}/{name}"):
                with suppress(PolicyError, OSError):
                    self._save(name, read_small(f"{home}/{name}", _MAX_BYTES))

    def _save(self, name: str, lines: bytes) -> None:
        if lines.startswith(given := self.files.get(name, b"")):  # Another shell may have ended meanwhile.
            lines = self._stored(name) + lines[len(given) :]
        if len(lines) > _KEPT_BYTES:
            lines = lines[-_KEPT_BYTES:].partition(b"\n")[2]
        paths.replace_file(self._folder / name, self._header + lines)

    def _stored(self, name: str) -> bytes:
        with suppress(OSError):
            if (content := (self._folder / name).read_bytes()).startswith(self._header):
                return content.removeprefix(self._header)
        return b""
