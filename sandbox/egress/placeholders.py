"""Makes the random values that stand for secrets in a sandbox."""

import os
from collections.abc import Callable

_MIN_LENGTH = 16


class Placeholders:
    """One for each secret of a run. `remember` is given a name and a new one, and may return an earlier one."""

    def __init__(self, remember: Callable[[str, str], str] | None = None) -> None:
        self._remember, self._by_name = remember, dict[str, str]()

    def get(self, name: str, value: str) -> str:
        if name not in self._by_name:
            # With a placeholder of equal length, redaction does not change a response's Content-Length.
            length = max(len(value.strip().encode(errors="replace")), _MIN_LENGTH)
            new = os.urandom(length).hex()[:length]
            self._by_name[name] = self._remember(name, new) if self._remember else new
        return self._by_name[name]
