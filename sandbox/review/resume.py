"""Starting a run on top of an earlier one's held changes."""

import os
from collections.abc import Container
from dataclasses import replace

from sandbox.review import overlay, writes
from sandbox.review.classify import ClassifiedChanges
from sandbox.review.collect import collect_changes
from sandbox.review.entries import Change, is_a
from sandbox.review.git import checkouts, reflog, refs
from sandbox.review.git.originals import MAX_PACKED_BYTES
from sandbox.review.safe_fs import NoFollowTree
from sandbox.review.store import ChangeStore, Layers, Manifest
from sandbox.util import paths
from sandbox.util.errors import SandboxError
from sandbox.util.files import remove_tree
from sandbox.util.pathnames import Inherited, topmost_of, within


def inherit(store: ChangeStore, earlier_run: str | None, roots: list[str]) -> Manifest:
    """Move the earlier run's pending changes to `store`. Its applied ones stay with it, for undo."""
    if store.exists():  # An earlier launch attempt has moved them already.
        return store.load()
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
        heads = checkouts.still_pending(old.heads, {change.path for change in old.pending})
        manifest = Manifest(
            roots,
            _rebased(old, earlier, heads),
            search_path=old.search_path,
            heads=heads,
            protect=old.protect,
        )
        if old.pending:
            paths.make_private(store.blobs.folder)
            entries = {
                e.blob: e
                for change in manifest.changes
                for e in (change.before, change.after)
                if e and e.blob
            }
            for entry in entries.values():
                os.link(earlier.blobs.path(entry), store.blobs.path(entry))
            store.save(manifest)
            earlier.set_successor(store.run)
            earlier.save_and_prune(
                replace(old, changes=[change for change in old.changes if change.stage == "applied"])
            )
    return manifest


def _rebased(manifest: Manifest, store: ChangeStore, heads: Container[str]) -> list[Change]:
    """The pending changes, with the index and the stash merged into the user's present ones.

    Otherwise the next run's commit would revert what the user has committed since. An index stays as it is if
    the commit that it belongs to is held too.
    """
    blobs, changes = store.blobs, {change.path: change for change in manifest.pending}
    with ClassifiedChanges(manifest, manifest.pending, blobs) as classified:
        for change in filter(classified.is_git_data, manifest.pending):
            path, role = change.path, classified.roles[change.path]
            is_index = role == "index" and os.path.dirname(path) not in heads
            if not (is_index or (role == "log" and reflog.is_stash(path))):
                continue
            current = classified.host.read(path, reflog.MAX_BYTES)
            if current == blobs.read(change.before, reflog.MAX_BYTES):
                continue
            if is_index and (staged := classified.index_change(change).conflicts()):
                raise SandboxError(
                    f"both you and run {store.run} have staged {', '.join(staged)}; unstage yours first"
                )
            before = blobs.add(current) if current else None
            steps = writes.merged_steps(change, before, classified, refs.HostRefs(classified.host))
            changes |= {step.path: step for step in steps}
    return [change for change in changes.values() if change.before != change.after]


def replay(store: ChangeStore, manifest: Manifest, layers: Layers) -> None:
    """Write the inherited changes into the new run's layers."""
    is_excluded = topmost_of(layers.excluded)
    with NoFollowTree(manifest.roots) as host:
        changes = [change for change in manifest.changes if not is_excluded(change.path)]
        host_refs = refs.HostRefs(
            host, lambda path: store.blobs.read(layers.originals.get(path), MAX_PACKED_BYTES)
        )
        steps = refs.as_files(changes, host_refs, store.blobs)
        for number, root in enumerate(manifest.roots):
            if os.path.isdir(layer := store.layer(number)):
                is_deeper = topmost_of(each for each in manifest.roots if each != root and within(each, root))
                root_steps = [step for step in steps if within(step.path, root) and not is_deeper(step.path)]
                _Replay(store, host, root, layer, root in layers.overlays).run(root_steps)


class _Replay:
    """Writes changes into one layer.

    Plain paths are safe from symlink attacks here: nothing else uses the layer yet, and `make_folder`
    replaces any symlink on a path with a real folder.
    """

    def __init__(
        self, store: ChangeStore, host: NoFollowTree, root: str, layer: str, is_overlay: bool
    ) -> None:
        self.store, self.host, self.root, self.layer, self.is_overlay = store, host, root, layer, is_overlay
        self.modes: dict[str, int] = {}

    def run(self, steps: list[Change]) -> None:
        steps = [step for step in steps if step.after or self.host.status(step.path)]
        in_leaf = topmost_of(step.path for step in steps if not is_a("folder", step.after))
        make_folders = Inherited(None, lambda _, folder: self.make_folder(folder))
        for step in sorted(steps, key=lambda step: step.path.split("/")):
            if in_leaf(parent := os.path.dirname(step.path)):
                continue
            make_folders(parent)
            if step.after and step.after.kind == "folder":
                self.make_folder(step.path)
                self.modes[step.path] = step.after.mode
            else:
                self.put(step)
        for folder, mode in reversed(self.modes.items()):
            os.chmod(self.in_layer(folder), mode)

    def in_layer(self, path: str) -> str:
        return self.layer + path[len(self.root) :]

    def make_folder(self, folder: str) -> None:
        if within(folder, self.root) and folder not in self.modes:
            target, host_entry = self.in_layer(folder), self.host.entry(folder)
            self.modes[folder] = host_entry.mode if host_entry and is_a("folder", host_entry) else 0o755
            if os.path.islink(target) or _is_leaf(target):
                os.unlink(target)
            os.makedirs(target, exist_ok=True)
            os.chmod(target, 0o700)

    def put(self, step: Change) -> None:
        target = self.in_layer(step.path)
        if _is_leaf(target):
            os.unlink(target)
        remove_tree(target)
        if step.after and step.after.kind == "link":
            os.symlink(step.after.value, target)
        elif step.after:
            os.link(self.store.blobs.path(step.after), target)
            os.chmod(target, step.after.mode)
        elif self.is_overlay:
            overlay.make_whiteout(target)


def _is_leaf(path: str) -> bool:
    """Whether it is a file or a whiteout."""
    return os.path.exists(path) and not os.path.isdir(path)
