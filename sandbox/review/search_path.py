"""The places in a workspace where the user's shell finds programs, as when a virtual environment is active."""

import os
from collections.abc import Iterable
from contextlib import suppress

from sandbox.review.safe_fs import fold
from sandbox.util.pathnames import folders_above, tracer


class SearchPath:
    """`folders` are the entries of PATH. A relative one counts from the workspace."""

    def __init__(self, folders: Iterable[str], workspace: str) -> None:
        trace = tracer()
        self._folders, self._linked = set[str](), set[str]()
        for folder in {os.path.join(workspace, os.path.expanduser(folder)) for folder in folders}:
            found = trace(folder)
            self._folders.add(fold(found.real))
            self._linked.update(map(fold, found.steps))
            with suppress(OSError), os.scandir(found.real) as scan:
                links = (entry.path for entry in scan if entry.is_symlink())
                self._linked.update(fold(step) for link in links for step in trace(link).steps)
        self._redirecting = self._linked | folders_above(self._linked)

    def finds(self, path: str, *, is_link: bool, is_executable: bool) -> bool:
        """Whether a command's name would lead to this file, or through this symlink."""
        path = fold(path)
        on_path = path.rpartition("/")[0] in self._folders
        return (
            on_path or path in self._redirecting
            if is_link
            else is_executable and (on_path or path in self._linked)
        )
