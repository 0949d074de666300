"""Collecting a run's writable layers, overlay or copy, into one list of changes."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from sandbox.review.baseline import Fingerprint
from sandbox.review.blobs import MAX_ORIGINAL_BYTES, BlobStore
from sandbox.review.bytecode import is_bytecode
from sandbox.review.entries import Change, Entry, is_a
from sandbox.review.git import bases, checkouts, index, refs
from sandbox.review.git.files import GitFiles, may_be_merged
from sandbox.review.layers import CopyLayer, OverlayLayer, WritableLayer
from sandbox.review.safe_fs import NoFollowTree
from sandbox.review.store import ChangeStore, Layers, Manifest
from sandbox.util.pathnames import folders_above, topmost_of
from sandbox.util.progress import FileCounter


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
                    layer = OverlayLayer(root, files, host, store.layer(number, "baseline"), layers, ended)
                else:
                    layer = CopyLayer(root, files, store.layer(number, "listing.json"), ended)
                compared = list(_compare(layer, files, host, blobs, layers))
                changes += _from_start_of_run(compared, layer, host, blobs, layers)
        git = GitFiles(host, changes)
        changes = refs.from_files(
            [change for change in changes if not git.is_dropped(change)], git, blobs, layers.originals
        )
        changes = list(_combined_with_earlier(changes, manifest.changes, blobs))
        changes = index.without_refreshes(changes, git, blobs)
    is_excluded, is_layered = topmost_of(layers.excluded), topmost_of(layered_roots)
    changes += [
        change for change in manifest.changes if is_excluded(change.path) or not is_layered(change.path)
    ]
    if all(is_bytecode(change, manifest.roots[0]) for change in changes):
        changes = []
    changes.sort(key=lambda change: change.path.split("/"))
    has_refs = any("ref" in change.kinds for change in changes)
    heads = checkouts.heads_at_start(layers.originals, blobs) | manifest.heads if has_refs else {}
    return replace(manifest, changes=changes, layers=None, heads=heads)


def _compare(
    layer: WritableLayer, files: NoFollowTree, host: NoFollowTree, blobs: BlobStore, layers: Layers
) -> Iterator[Change]:
    is_excluded, above_excluded = topmost_of(layers.excluded), folders_above(layers.excluded)
    with FileCounter("collecting the changes") as progress:
        for path, status in progress.counting(layer.touched()):
            after = files.entry(path, status) if status else None
            if is_excluded(path) or (path in above_excluded and not is_a("folder", after)):
                continue
            if is_a("special", after):  # Never applied. If it replaced something, that counts as deleted.
                after = None
            if not _is_users_change(layer.original(path), after):
                yield from _change(path, after, layer, files, host, blobs, layers.originals.get(path))


def _is_users_change(original: Fingerprint | None, after: Entry | None) -> bool:
    """Whether the run left a path as it was, so that any difference from the workspace is the user's doing."""
    if not after:
        return original == []
    return bool(original and after.kind == "folder" and original[0] == stat.S_IFDIR | after.mode)


def _change(
    path: str,
    after: Entry | None,
    layer: WritableLayer,
    files: NoFollowTree,
    host: NoFollowTree,
    blobs: BlobStore,
    git_original: Entry | None,
) -> Iterator[Change]:
    host_status = host.status(path)
    before = host.entry(path, host_status) if host_status else None
    # Under an overlay the original packed-refs may be one of our own making, which a deletion does not concern.
    is_copied = is_a("file", git_original) and (is_a("file", after) or not (after or "packed-refs" in path))
    if git_original and is_copied:
        before = git_original._replace(value=blobs.digest(git_original)) if git_original.blob else None
    elif before and before.kind == "file":
        before = before._replace(value=host.digest(path))
    elif git_original and git_original.kind == "ref":  # The user's git may have packed it since.
        before = before or Entry("file", value=git_original.value)
    if before and after and before.kind == after.kind == "file" and after.size == before.size:
        after = after._replace(value=files.digest(path))
    if _same_entry(before, after) or (is_a("special", before) and not after):
        return
    if after and after.kind == "file":
        after = blobs.link(files, path, after)
    if is_copied:
        yield Change(path, before, after)
        return
    if host_status and before and before.kind == "file" and before.size <= MAX_ORIGINAL_BYTES:
        with suppress(PermissionError):
            before = blobs.copy(host, path, before) if after or may_be_merged(path) else before
    yield Change(path, before, after, layer.is_contested(path, host_status))


def _from_start_of_run(
    changes: list[Change], layer: WritableLayer, host: NoFollowTree, blobs: BlobStore, layers: Layers
) -> Iterator[Change]:
    """Measure a contested file's change from its content at the start, where that can be recovered."""
    originals = {change.path: layer.original(change.path) for change in changes if change.contested}
    files = {path: found for path, found in originals.items() if found and stat.S_ISREG(found[0])}
    recovered = bases.recover(host, blobs, layers.originals, files) if files else {}
    for change in changes:
        if not (base := recovered.get(change.path)):
            yield change
        elif not _same_content(base, change.after, blobs):
            yield Change(change.path, base, change.after)


def _same_entry(one: Entry | None, other: Entry | None) -> bool:
    return (one and one[:4]) == (other and other[:4])


def _same_content(before: Entry | None, after: Entry | None, blobs: BlobStore) -> bool:
    if before and after and before.kind == after.kind == "file" and before.size == after.size:
        before, after = (entry._replace(value=blobs.digest(entry)) for entry in (before, after))
    return _same_entry(before, after)


def _combined_with_earlier(
    changes: list[Change], earlier: list[Change], blobs: BlobStore
) -> Iterator[Change]:
    """Measure a resumed run's changes from the state at which the first run began."""
    first = {change.path: change for change in earlier}
    is_below = topmost_of(change.path for change in earlier if not is_a("folder", change.after))
    above = folders_above(first)
    for change in changes:
        if old := first.get(change.path):
            if old.contested or not _same_content(old.before, change.after, blobs):
                yield Change(change.path, old.before, change.after, old.contested)
        elif change.before and (
            is_below(change.path) or (change.path in above and not is_a("folder", change.before))
        ):
            # The user put it there between the runs.
            yield change._replace(contested=True)
        else:
            yield change
