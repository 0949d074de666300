"""The content of held files, stored in one folder under random names so that no untrusted path is used."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from sandbox.review.entries import Change, Entry
from sandbox.review.safe_fs import NoFollowTree, digest, open_regular
from sandbox.util import paths
from sandbox.util.reflink import clone

MAX_ORIGINAL_BYTES = 64 << 20  # Up to this size, an edited file's old content is kept, for a diff or a merge.
_MAX_SINGLE_FSYNCS = 100  # For more files than this, one sync() is quicker than an fsync() of each.


class BlobStore:
    """New blobs go in `folder`. Existing ones are also looked up in `fallback`."""

    def __init__(self, folder: Path, fallback: Path | None = None) -> None:
        self.folder, self._fallback = folder, fallback

    def path(self, entry: Entry) -> str:
        in_fallback = self._fallback and os.path.lexists(f"{self._fallback}/{entry.blob}")
        return f"{self._fallback if in_fallback else self.folder}/{entry.blob}"

    def open(self, entry: Entry) -> BinaryIO:
        return open_regular(self.path(entry))

    def read(self, entry: Entry | None, max_bytes: int) -> bytes:
        if not (entry and entry.blob):
            return b""
        with self.open(entry) as file:
            return file.read(min(max_bytes, entry.size))

    def digest(self, entry: Entry) -> str:
        if entry.value:
            return entry.value
        with self.open(entry) as file:
            return digest(file)

    def link(self, tree: NoFollowTree, path: str, entry: Entry) -> Entry:
        """Store a file by hard link, or else by copy. Only for a file whose original name is about to go."""
        folder, name = tree.locate(path)
        stored = self._with_new_name(entry)
        try:
            os.link(name, self.path(stored), src_dir_fd=folder, follow_symlinks=False)
        except OSError:
            return self.copy(tree, path, entry)
        return stored

    def copy(self, tree: NoFollowTree, path: str, entry: Entry) -> Entry:
        stored = self._with_new_name(entry)
        with tree.open(path) as file:
            os.close(clone(file.fileno(), self.path(stored)))
        return stored

    def add(self, content: bytes, mode: int = 0o644) -> Entry:
        entry = self._with_new_name(Entry("file", mode, len(content)))
        Path(self.path(entry)).write_bytes(content)
        return entry

    def fsync(self, entries: list[Entry]) -> None:
        if needs_full_sync(len(entries)):
            os.sync()
            return
        for path in (*map(self.path, entries), *([str(self.folder)] if entries else [])):
            with suppress(PermissionError):
                fsync_path(path)

    def remove_unused(self, changes: Iterable[Change]) -> None:
        used = {entry.blob for change in changes for entry in (change.before, change.after) if entry}
        with suppress(FileNotFoundError):
            for name in set(os.listdir(self.folder)) - used:
                os.unlink(self.folder / name)

    def _with_new_name(self, entry: Entry) -> Entry:
        paths.make_private(self.folder)
        return entry._replace(blob=os.urandom(10).hex())


def needs_full_sync(files: int) -> bool:
    return files > _MAX_SINGLE_FSYNCS


def fsync_path(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
