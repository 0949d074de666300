"""Starting a run on top of an earlier one's held changes."""

import os
from dataclasses import replace

from sandbox.filesystem.mounts import ancestors, within
from sandbox.review import overlay
from sandbox.review.collect import collect_changes, is_among
from sandbox.review.entries import Change, is_a
from sandbox.review.git import refs
from sandbox.review.safe_fs import NoFollowTree
from sandbox.review.store import ChangeStore, Layers, Manifest
from sandbox.util import paths
from sandbox.util.errors import SandboxError
from sandbox.util.files import remove_tree


def inherit(shelf: ChangeStore, earlier_run: str | None, roots: list[str]) -> Manifest:
    """Move what the earlier run still holds to `shelf`. What it has applied stays, to be undone."""
    if shelf.exists():  # A first try at launching has moved it already.
        return shelf.load()
    if not earlier_run or not (earlier := ChangeStore(earlier_run)).exists():
        return Manifest(roots)
    with earlier.locked():
        old = collect_changes(earlier)
        if old.pending and old.roots != roots:
            raise SandboxError(f"run {earlier_run} holds changes for {old.roots[0]}; resume it there")
        if old.interrupted:
            raise SandboxError(
                f"run {earlier_run} is half applied; finish with `sandbox apply {earlier_run}`"
            )
        manifest = Manifest(roots, old.pending)
        if manifest.changes:
            paths.make_private(shelf.blobs.folder)
            entries = {
                e.blob: e for change in old.pending for e in (change.before, change.after) if e and e.blob
            }
            for entry in entries.values():
                os.link(earlier.blobs.path(entry), shelf.blobs.path(entry))
            shelf.save(manifest)
            earlier.keep(
                replace(old, changes=[change for change in old.changes if change.stage == "applied"])
            )
    return manifest


def replay(shelf: ChangeStore, manifest: Manifest, layers: Layers) -> None:
    """Make fresh layers show the inherited changes."""
    spared = set(layers.spared)
    with NoFollowTree(manifest.roots) as host:
        changes = [change for change in manifest.changes if not is_among(change.path, spared)]
        steps = refs.as_files(changes, host, shelf.blobs)
        for number, root in enumerate(manifest.roots):
            if os.path.isdir(layer := shelf.layer(number)):
                deeper = {other for other in manifest.roots if other != root and within(other, root)}
                own = [step for step in steps if within(step.path, root) and not is_among(step.path, deeper)]
                _Replay(shelf, host, root, layer, root in layers.overlays).run(own)


class _Replay:
    """Nothing else uses the layer yet, and each folder on a path is made real before it is entered."""

    def __init__(
        self, shelf: ChangeStore, host: NoFollowTree, root: str, layer: str, is_overlay: bool
    ) -> None:
        self.shelf, self.host, self.root, self.layer, self.is_overlay = shelf, host, root, layer, is_overlay
        self.modes: dict[str, int] = {}

    def run(self, steps: list[Change]) -> None:
        leaves: set[str] = set()
        for step in sorted(steps, key=lambda step: step.path.split("/")):
            if is_among(step.path, leaves) or not (step.after or self.host.status(step.path)):
                continue
            for folder in reversed([folder for folder in ancestors(step.path) if within(folder, self.root)]):
                self.enter(folder)
            if step.after and step.after.kind == "folder":
                self.enter(step.path)
                self.modes[step.path] = step.after.mode
            else:
                leaves.add(step.path)
                self.put(step)
        for folder, mode in reversed(self.modes.items()):
            os.chmod(self.place(folder), mode)

    def place(self, path: str) -> str:
        return self.layer + path[len(self.root) :]

    def enter(self, folder: str) -> None:
        if folder not in self.modes:
            place, outside = self.place(folder), self.host.entry(folder)
            self.modes[folder] = outside.mode if outside and is_a("folder", outside) else 0o755
            if os.path.islink(place) or os.path.isfile(place):
                os.unlink(place)
            os.makedirs(place, exist_ok=True)
            os.chmod(place, 0o700)

    def put(self, step: Change) -> None:
        place = self.place(step.path)
        if os.path.islink(place) or os.path.isfile(place):
            os.unlink(place)
        remove_tree(place)
        if step.after and step.after.kind == "link":
            os.symlink(step.after.value, place)
        elif step.after:
            os.link(self.shelf.blobs.path(step.after), place)
            os.chmod(place, step.after.mode)
        elif self.is_overlay:
            overlay.make_whiteout(place)
