"""Turning a run's layers into a list of changes, after which the two mechanisms are alike."""

import os
from collections.abc import Iterator
from contextlib import suppress

from sandbox.filesystem.mounts import ancestors
from sandbox.review.blobs import Blobs
from sandbox.review.entries import Change, Entry, is_a
from sandbox.review.git import index, refs
from sandbox.review.git.files import GitFiles, is_merged
from sandbox.review.layers import CopyLayer, OverlayLayer, WritableLayer
from sandbox.review.safe_fs import NoFollowTree
from sandbox.review.store import ChangeStore, Layers, Manifest

_LARGEST_ORIGINAL = 64 << 20  # Up to this size, an edited file's old content is kept for the diff.


def collect_changes(shelf: ChangeStore) -> Manifest:
    """The held changes, read from the layers if that has not been done yet. The caller has the lock."""
    manifest = shelf.load()
    if manifest.layers:
        manifest = read_layers(shelf, manifest, shelf.blobs, ended=True)
        shelf.keep(manifest)
    return manifest


def read_layers(shelf: ChangeStore, manifest: Manifest, blobs: Blobs, *, ended: bool) -> Manifest:
    if not (layers := manifest.layers):
        return manifest
    found: list[Change] = []
    layered = set()
    with NoFollowTree(manifest.roots) as host:
        for number, root in enumerate(manifest.roots):
            if not os.path.isdir(shelf.layer(number)):
                continue
            host.folder(root)  # If the workspace has gone, everything would look new.
            layered.add(root)
            if ended:
                os.chmod(shelf.layer(number), 0o700)
            with NoFollowTree({root: shelf.layer(number)}) as files:
                layer: WritableLayer
                if root in layers.overlays:
                    census = shelf.layer(number, "census.json")
                    layer = OverlayLayer(root, files, host, census, layers.started, ended)
                else:
                    layer = CopyLayer(root, files, shelf.layer(number, "listing.json"), ended)
                found += _compare(layer, files, host, blobs, layers)
        git = GitFiles(host, found)
        found = refs.from_files(
            [change for change in found if not git.is_dropped(change)], git, blobs, layers
        )
        found = list(_continued(found, manifest.changes, blobs))
        found = index.without_refreshes(found, git, blobs)
    spared = set(layers.spared)
    found += [
        change
        for change in manifest.changes
        if is_among(change.path, spared) or not is_among(change.path, layered)
    ]
    return Manifest(manifest.roots, sorted(found, key=lambda change: change.path.split("/")))


def is_among(path: str, tops: set[str]) -> bool:
    return bool(tops) and (path in tops or not tops.isdisjoint(ancestors(path)))


def _compare(
    layer: WritableLayer, files: NoFollowTree, host: NoFollowTree, blobs: Blobs, layers: Layers
) -> Iterator[Change]:
    spared = set(layers.spared)
    holders = {folder for path in spared for folder in ancestors(path)}
    for path, status in layer.touched():
        after = files.entry(path, status) if status else None
        if is_among(path, spared) or (path in holders and not is_a("folder", after)):
            continue
        outside = host.status(path)
        before = host.entry(path, outside) if outside else None
        if is_a("special", after):
            before, after = None if is_a("special", before) else before, None
        if before and before.kind == "file":
            before = before._replace(value=host.digest(path))
            if after and after.kind == "file" and after.size == before.size:
                after = after._replace(value=files.digest(path))
        if _alike(before, after):
            continue
        if after and after.kind == "file":
            after = blobs.link(files, path, after)
        if path in layers.originals and is_a("file", after):
            yield Change(path, layers.originals[path], after)
            continue
        if before and before.kind == "file" and before.size <= _LARGEST_ORIGINAL:
            with suppress(PermissionError):
                before = blobs.copy(host, path, before) if after or is_merged(path) else before
        yield Change(path, before, after, layer.is_contested(path, outside))


def _alike(one: Entry | None, other: Entry | None) -> bool:
    return (one and one[:4]) == (other and other[:4])


def _continued(found: list[Change], earlier: list[Change], blobs: Blobs) -> Iterator[Change]:
    """A resumed run's changes are measured from where the first run began."""
    first = {change.path: change for change in earlier}
    removed = {change.path for change in earlier if change.removes_folder}
    for change in found:
        if old := first.get(change.path):
            before, after = old.before, change.after
            if before and after and before.kind == after.kind == "file" and before.size == after.size:
                after = after._replace(value=blobs.digest(after))
            if old.contested or not _alike(before, after):
                yield Change(change.path, before, after, old.contested)
        elif change.before and is_among(change.path, removed):  # The user put it there between the runs.
            yield change._replace(contested=True)
        else:
            yield change
