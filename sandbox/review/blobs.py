"""The content of held files, kept flat under names of our own so that no hostile path is stored."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from sandbox.review.entries import Change, Entry
from sandbox.review.reflink import clone
from sandbox.review.safe_fs import NoFollowTree, digest, open_plain
from sandbox.util import paths

_FEW = 100  # Up to this many files are flushed one by one. For more, one flush of everything is quicker.


class Blobs:
    """New blobs go in `folder`. Older ones may `also` lie in another."""

    def __init__(self, folder: Path, also: Path | None = None) -> None:
        self.folder, self._also = folder, also

    def path(self, entry: Entry) -> str:
        is_older = self._also and os.path.lexists(f"{self._also}/{entry.blob}")
        return f"{self._also if is_older else self.folder}/{entry.blob}"

    def open(self, entry: Entry) -> BinaryIO:
        return open_plain(self.path(entry))

    def read(self, entry: Entry | None, most: int) -> bytes:
        if not (entry and entry.blob):
            return b""
        with self.open(entry) as file:
            return file.read(min(most, entry.size))

    def digest(self, entry: Entry) -> str:
        if entry.value:
            return entry.value
        with self.open(entry) as file:
            return digest(file)

    def link(self, tree: NoFollowTree, path: str, entry: Entry) -> Entry:
        """Keep a file that is about to lose its other name."""
        folder, name = tree.locate(path)
        kept = self._named(entry)
        try:
            os.link(name, self.path(kept), src_dir_fd=folder, follow_symlinks=False)
        except OSError:
            return self.copy(tree, path, entry)
        return kept

    def copy(self, tree: NoFollowTree, path: str, entry: Entry) -> Entry:
        kept = self._named(entry)
        with tree.open(path) as file:
            os.close(clone(file.fileno(), self.path(kept)))
        return kept

    def add(self, content: bytes, mode: int = 0o644) -> Entry:
        entry = self._named(Entry("file", mode, len(content)))
        Path(self.path(entry)).write_bytes(content)
        return entry

    def flush(self, entries: list[Entry]) -> None:
        if is_many(len(entries)):
            os.sync()
            return
        for path in (*map(self.path, entries), *([str(self.folder)] if entries else [])):
            with suppress(PermissionError):
                flush(path)

    def keep_only(self, changes: Iterable[Change]) -> None:
        used = {entry.blob for change in changes for entry in (change.before, change.after) if entry}
        with suppress(FileNotFoundError):
            for name in set(os.listdir(self.folder)) - used:
                os.unlink(self.folder / name)

    def _named(self, entry: Entry) -> Entry:
        paths.make_private(self.folder)
        return entry._replace(blob=os.urandom(10).hex())


def is_many(files: int) -> bool:
    return files > _FEW


def flush(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
