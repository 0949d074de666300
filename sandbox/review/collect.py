"""Collecting a run's writable layers, overlay or copy, into one list of changes."""

import os
from collections.abc import Iterator
from contextlib import suppress

from sandbox.review.blobs import BlobStore
from sandbox.review.entries import Change, Entry, is_a
from sandbox.review.git import index, refs
from sandbox.review.git.files import GitFiles, may_be_merged
from sandbox.review.layers import CopyLayer, OverlayLayer, WritableLayer
from sandbox.review.safe_fs import NoFollowTree
from sandbox.review.store import ChangeStore, Layers, Manifest
from sandbox.util.pathnames import ancestors

_MAX_ORIGINAL_BYTES = 64 << 20  # Up to this size, an edited file's old content is kept for the diff.


def collect_changes(store: ChangeStore) -> Manifest:
    """The held changes, read from the layers if that has not been done yet. The caller has the lock."""
    manifest = store.load()
    if manifest.layers:
        manifest = read_layers(store, manifest, store.blobs, ended=True)
        store.save_and_prune(manifest)
    return manifest


def read_layers(store: ChangeStore, manifest: Manifest, blobs: BlobStore, *, ended: bool) -> Manifest:
    """Compare the manifest's layers with the workspace, and return a manifest of the changes.

    Unless the run has `ended`, the modes in its layers are left as they are.
    """
    if not (layers := manifest.layers):
        return manifest
    changes: list[Change] = []
    layered_roots = set()
    with NoFollowTree(manifest.roots) as host:
        for number, root in enumerate(manifest.roots):
            if not os.path.isdir(store.layer(number)):
                continue
            host.folder(root)  # If the workspace has gone, everything would look new.
            layered_roots.add(root)
            if ended:
                os.chmod(store.layer(number), 0o700)
            with NoFollowTree({root: store.layer(number)}) as files:
                layer: WritableLayer
                if root in layers.overlays:
                    baseline_file = store.layer(number, "census.json")
                    layer = OverlayLayer(root, files, host, baseline_file, layers.started, ended)
                else:
                    layer = CopyLayer(root, files, store.layer(number, "listing.json"), ended)
                changes += _compare(layer, files, host, blobs, layers)
        git = GitFiles(host, changes)
        changes = refs.from_files(
            [change for change in changes if not git.is_dropped(change)], git, blobs, layers.originals
        )
        changes = list(_combined_with_earlier(changes, manifest.changes, blobs))
        changes = index.without_refreshes(changes, git, blobs)
    excluded = set(layers.excluded)
    changes += [
        change
        for change in manifest.changes
        if is_under_any(change.path, excluded) or not is_under_any(change.path, layered_roots)
    ]
    return Manifest(manifest.roots, sorted(changes, key=lambda change: change.path.split("/")))


def is_under_any(path: str, folders: set[str]) -> bool:
    """Whether `path` is one of `folders` or lies under one."""
    return bool(folders) and (path in folders or not folders.isdisjoint(ancestors(path)))


def _compare(
    layer: WritableLayer, files: NoFollowTree, host: NoFollowTree, blobs: BlobStore, layers: Layers
) -> Iterator[Change]:
    excluded = set(layers.excluded)
    above_excluded = {folder for path in excluded for folder in ancestors(path)}
    for path, status in layer.touched():
        after = files.entry(path, status) if status else None
        if is_under_any(path, excluded) or (path in above_excluded and not is_a("folder", after)):
            continue
        host_status = host.status(path)
        before = host.entry(path, host_status) if host_status else None
        if is_a("special", after):  # Never applied. If it replaced something, that counts as deleted.
            before, after = None if is_a("special", before) else before, None
        if before and before.kind == "file":
            before = before._replace(value=host.digest(path))
            if after and after.kind == "file" and after.size == before.size:
                after = after._replace(value=files.digest(path))
        if _same_entry(before, after):
            continue
        if after and after.kind == "file":
            after = blobs.link(files, path, after)
        if path in layers.originals and is_a("file", after):
            yield Change(path, layers.originals[path], after)
            continue
        if before and before.kind == "file" and before.size <= _MAX_ORIGINAL_BYTES:
            with suppress(PermissionError):
                before = blobs.copy(host, path, before) if after or may_be_merged(path) else before
        yield Change(path, before, after, layer.is_contested(path, host_status))


def _same_entry(one: Entry | None, other: Entry | None) -> bool:
    return (one and one[:4]) == (other and other[:4])


def _combined_with_earlier(
    changes: list[Change], earlier: list[Change], blobs: BlobStore
) -> Iterator[Change]:
    """Measure a resumed run's changes from the state at which the first run began."""
    first = {change.path: change for change in earlier}
    removed = {change.path for change in earlier if change.removes_folder}
    for change in changes:
        if old := first.get(change.path):
            before, after = old.before, change.after
            if before and after and before.kind == after.kind == "file" and before.size == after.size:
                after = after._replace(value=blobs.digest(after))
            if old.contested or not _same_entry(before, after):
                yield Change(change.path, before, after, old.contested)
        elif change.before and is_under_any(change.path, removed):
            # The user put it there between the runs.
            yield change._replace(contested=True)
        else:
            yield change
