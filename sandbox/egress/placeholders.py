"""Makes the random values that stand for secrets in a sandbox."""

import os
from pathlib import Path

from sandbox.policy.secret_names import REGISTRY_LOGIN
from sandbox.util import state_files

_MIN_LENGTH = 16


class Placeholders:
    """One for each secret of a run. Programs store them in a kept home, so there they come from the file `kept_in`."""

    def __init__(self, kept_in: Path | None = None) -> None:
        self._kept_in, self._by_name = kept_in, dict[str, str]()

    def get(self, name: str, value: str) -> str:
        if name not in self._by_name:
            # With a placeholder of equal length, redaction does not change a response's Content-Length.
            length = max(len(value.strip().encode(errors="replace")), _MIN_LENGTH)
            new = os.urandom(length).hex()[:length]
            self._by_name[name] = f"{new[:7]}:{new[8:]}" if name.startswith(REGISTRY_LOGIN) else new
            if self._kept_in:
                with state_files.editing(self._kept_in, "placeholders") as kept:
                    self._by_name[name] = kept.setdefault(name, self._by_name[name])
        return self._by_name[name]
