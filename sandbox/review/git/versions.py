"""Comparing a version of a file in git with a held change, or with the workspace."""

import os
from collections.abc import Callable
from typing import BinaryIO

from sandbox.review.entries import NO_MODE, Change, Entry, git_mode
from sandbox.review.git.history import FileVersion, History
from sandbox.review.git.objects import blob_id
from sandbox.review.git.scratch_repo import ScratchRepo


class VersionMatcher:
    def __init__(self, history: History, scratch: ScratchRepo) -> None:
        self._history, self._scratch = history, scratch
        self._ids: dict[tuple[str, Entry], str] = {}

    def is_result_of(self, change: Change | None, file: FileVersion) -> bool:
        return change is not None and self._matches(file, change.after, self._scratch.blobs.open)

    def is_in_workspace(self, file: FileVersion) -> bool:
        host, path = self._scratch.host, self._history.path_of(file)
        return self._matches(file, host.entry(path), lambda _: host.open(path))

    def _matches(
        self, file: FileVersion, entry: Entry | None, open_file: Callable[[Entry], BinaryIO]
    ) -> bool:
        if git_mode(entry) != file.mode or not entry or file.mode == NO_MODE:
            return git_mode(entry) == file.mode
        if entry.kind == "link":
            return blob_id(os.fsencode(entry.value), self._scratch.hash) == file.id
        if self._history.sizes.get(file.id) != entry.size:  # This also spares hashing a huge sparse file.
            return False
        if (key := (file.path, entry)) not in self._ids:
            with open_file(entry) as content:
                self._ids[key] = blob_id(content, self._scratch.hash)
        return self._ids[key] == file.id
