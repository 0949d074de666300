"""Tells the user what was left out of their instruction files: once in a run, and in one line for each reason."""

import threading

from sandbox.util import paths
from sandbox.util.text import listing, printable

from ...permissions.settings import Notify

_MAX_NAMES, _MAX_NAMES_PER_DETAIL, _MAX_DETAILS = 50, 3, 50


class Omissions:
    """Any thread may add to it. Nothing is shown until `flush`."""

    def __init__(self, workspace: str, notify: Notify) -> None:
        self._workspace, self._notify, self._lock = workspace, notify, threading.Lock()
        self._seen: set[tuple[str, str, str]] = set()
        self._pending: dict[str, dict[str, list[str]]] = {}

    def add(self, heading: str, name: str, detail: str = "") -> None:
        """`name` is usually a path. `detail` is the part of that file that is meant, such as a field."""
        name, home = name.removeprefix(f"{self._workspace}/"), f"{paths.home()}/"
        name = f"~/{name[len(home) :]}" if name.startswith(home) else name
        with self._lock:
            if (heading, name, detail) not in self._seen:
                self._seen.add((heading, name, detail))
                self._pending.setdefault(heading, {}).setdefault(detail, []).append(printable(name))

    def skip(self, path: str, reason: object) -> None:
        """Lines of `reason` after the first say what to do about it."""
        self.add(f"passed over, as {reason}", path)

    def flush(self) -> None:
        with self._lock:
            pending, self._pending = self._pending, {}
        for heading, details in pending.items():
            parts = [
                f"{printable(detail[:100])} ({listing(names, self._workspace, _MAX_NAMES_PER_DETAIL)})"
                if detail
                else listing(names, self._workspace, _MAX_NAMES)
                for detail, names in details.items()
            ]
            first, newline, cure = heading.partition("\n")
            self._notify(f"{first}: {listing(parts, self._workspace, _MAX_DETAILS)}{newline}{cure}")
