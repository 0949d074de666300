"""Copies a run's pending changes into a new store, for a fork. The cost follows what has changed."""

import os
from dataclasses import replace

from sandbox.review.blobs import BlobStore
from sandbox.review.collect import collect_changes, read_layers
from sandbox.review.entries import Entry
from sandbox.review.safe_fs import NoFollowTree
from sandbox.review.store import ChangeStore, Manifest, explain_os_errors
from sandbox.util import paths
from sandbox.util.errors import SandboxError
from sandbox.util.reflink import clone


class _CopyingBlobStore(BlobStore):
    """A hard link would share the file between the two sandboxes, so that each could write the other's."""

    def link(self, tree: NoFollowTree, path: str, entry: Entry) -> Entry:
        return self.copy(tree, path, entry)


def copy_changes(source: ChangeStore, target: ChangeStore, *, is_live: bool) -> None:
    """The processes of a live run should be frozen meanwhile."""
    if not source.exists():
        return
    with explain_os_errors(f"copy the changes of run {source.run}"):
        if is_live:
            blobs = _CopyingBlobStore(target.blobs.folder, fallback=source.blobs.folder)
            _save(read_layers(source, source.load(), blobs, ended=False), source, target)
        else:
            with source.locked():
                _save(collect_changes(source), source, target)


def _save(manifest: Manifest, source: ChangeStore, target: ChangeStore) -> None:
    if manifest.interrupted:
        raise SandboxError(f"run {source.run} is half applied; finish with `sandbox apply {source.run}`")
    paths.make_private(target.blobs.folder)
    for change in manifest.pending:
        for entry in (entry for entry in (change.before, change.after) if entry and entry.blob):
            if not os.path.exists(path := target.blobs.path(entry)):
                with source.blobs.open(entry) as file:
                    os.close(clone(file.fileno(), path))
            if entry.written:  # With new mtimes, build tools would rebuild everything.
                os.utime(path, ns=(entry.written, entry.written))
    target.save_and_prune(replace(manifest, changes=manifest.pending, conflicted=[]))
