"""The places in a workspace where the user's shell finds programs, as when a virtual environment is active."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache, partial

from sandbox.review.entries import Change
from sandbox.review.safe_fs import fold
from sandbox.util.pathnames import link_target, trace, tracer


class SearchPath:
    """`folders` are the entries of PATH. A relative one counts from the workspace."""

    def __init__(self, folders: Iterable[str], workspace: str, changes: Mapping[str, Change]) -> None:
        def held_target(path: str) -> str | None:
            if change := changes.get(path):
                return change.after.value if change.after and change.after.kind == "link" else None
            return link_target(path)

        # A run can change where an entry leads, so each is followed both as it is and as it would be.
        tracers = tracer(), partial(trace, read_link=cache(held_target))
        self._folders, self._linked = set[str](), set[str]()
        for folder in {os.path.join(workspace, os.path.expanduser(folder)) for folder in folders}:
            links = []
            with suppress(OSError), os.scandir(folder) as scan:
                links = [entry.path for entry in scan if entry.is_symlink()]
            for follow in tracers:
                self._folders.add(fold(follow(folder).real))
                self._linked.update(fold(step) for path in (folder, *links) for step in follow(path).steps)

    def finds(self, path: str) -> bool:
        """Whether a command's name would lead to an executable file at `path`, or through a symlink there."""
        path = fold(path)
        return path.rpartition("/")[0] in self._folders or path in self._linked
