"""A run's side of review: its view with the workspace swapped for a layer, and that layer's life."""

import os
import stat
import time
from contextlib import ExitStack, suppress
from dataclasses import fields, replace

from sandbox.filesystem.mounts import Mount, Mounts, ancestors, within
from sandbox.filesystem.plan import MountPlan
from sandbox.filesystem.protected import Inventory
from sandbox.review import overlay as overlays
from sandbox.review.baseline import Census
from sandbox.review.entries import Entry
from sandbox.review.safe_fs import NoFollowTree
from sandbox.review.store import ChangeStore, Layers, Manifest, explained
from sandbox.util import paths
from sandbox.util.errors import SandboxError
from sandbox.util.files import remove_tree


class StagedWorkspace:
    """Making one changes nothing. `prepare` comes before the launch, and `finish` once all inside is dead."""

    def __init__(self, mount_plan: MountPlan, run: str, *, overlay: bool, resume: str | None = None) -> None:
        self._shelf, self._resume, self._git_dirs = ChangeStore(run), resume, mount_plan.inventory.git_dirs
        shared = [
            m.path for m in mount_plan.mounts if m.role == "workspace" and m.path != mount_plan.workspace
        ]
        self._roots = [mount_plan.workspace, *shared]
        self._held = ExitStack()
        self._prepared = False
        self._spared: list[Mount] = []
        self._copied: list[str] = []
        self.overlays: dict[str, tuple[str, str]] = {}
        mounts = mount_plan.mounts.copy()
        for number, root in enumerate(self._roots):
            self._hold(number, root, mount_plan, mounts, overlay and os.environ.get("SANDBOX_OVERLAY") != "0")
        found = {each.name: getattr(mount_plan.inventory, each.name) for each in fields(Inventory)}
        self.mount_plan = replace(
            mount_plan,
            mounts=mounts,
            scanners=tuple(survey for survey in mount_plan.scanners if not self._root_of(survey.root)),
            inventory=Inventory(**{k: [p for p in v if not self._root_of(p)] for k, v in found.items()}),
            protected_reasons={
                path: why for path, why in mount_plan.protected_reasons.items() if not self._root_of(path)
            },
        )

    def _root_of(self, path: str) -> str | None:
        return max((root for root in self._roots if within(path, root)), key=len, default=None)

    def _hold(self, number: int, root: str, mount_plan: MountPlan, mounts: Mounts, overlay: bool) -> None:
        layer = self._shelf.layer(number)
        inner = [mount for mount in mount_plan.mounts if self._root_of(mount.path) == root]
        built_in = set(mount_plan.protected_reasons.values())
        writable, spared = [], []
        for mount in inner:  # Parents come first, so what is above each one has been decided.
            unprotected = mount.role == "protected" and mount.why in built_in
            if not (unprotected or (mount.access == "write" and not mount.source)):
                spared.append(mount)
            elif mount.path != root and (above := mounts.above(mount.path)) and above.path in writable:
                mounts.remove(mount.path)
            elif not unprotected:
                writable.append(mount.path)
        if not writable:
            return
        spared += [mount for mount in mount_plan.mounts.below(root) if mount.path in self._roots]
        self._spared += [m for m in spared if not any(within(path, m.path) for path in writable)]
        if overlay and writable == [root] and overlays.can_cover(root, str(self._shelf.folder)):
            self.overlays[root] = layer, self._shelf.layer(number, "work")
        else:
            self._copied.append(root)
            # An overlay's folders cannot be renamed. In a copy, those above a spared path are pinned.
            for folder in {folder for mount in spared for folder in ancestors(mount.path)}:
                if not mounts.at(folder) and (over := mounts.over(folder)) and over.path in writable:
                    mounts.add(Mount(folder, "write", "anti-rename", "it holds a guarded path"))
                    writable.append(folder)
        for path in writable:
            if held := mounts.at(path):
                mounts.add(
                    replace(held, source=layer + path[len(root) :], why=f"{held.why}, held for review")
                )

    def prepare(self) -> None:
        shelf = self._shelf
        hint = "XDG_STATE_HOME names another place for them"
        with explained(f"hold changes in {shelf.folder.parent}", hint), ExitStack() as held:
            paths.make_private(shelf.folder)
            held.enter_context(shelf.locked())
            manifest = Manifest(self._roots)
            if self._resume or shelf.exists():
                from sandbox.review.resume import inherit

                manifest = inherit(shelf, self._resume, self._roots)
            try:
                self._make_layers(manifest, held)
            except BaseException:
                remove_tree(shelf.live if manifest.changes else shelf.folder)
                raise
            self._held, self._prepared = held.pop_all(), True

    def _make_layers(self, manifest: Manifest, held: ExitStack) -> None:
        shelf, spared = self._shelf, [mount.path for mount in self._spared]
        remove_tree(shelf.live)
        layers = Layers(time.time_ns(), list(self.overlays), spared, self._keep_originals())
        for number, root in enumerate(self._roots):
            if root in self.overlays:
                for folder in self.overlays[root]:
                    os.makedirs(folder)
                os.chmod(shelf.layer(number), stat.S_IMODE(os.stat(root).st_mode))
                held.enter_context(Census(root, shelf.layer(number, "census.json")))
            elif root in self._copied:
                from sandbox.review.copy_layer import make_copy

                make_copy(root, shelf.layer(number), shelf.layer(number, "listing.json"), spared)
        manifest = replace(manifest, layers=layers)
        if manifest.changes:
            from sandbox.review.resume import replay

            replay(shelf, manifest, layers)
        shelf.save(manifest, durable=bool(manifest.changes))

    def _keep_originals(self) -> dict[str, Entry]:
        """Git on the host rewrites these freely, so only a copy can show what the run started from."""
        kept = {}
        with NoFollowTree(self._roots) as host:
            for folder in filter(self._root_of, self._git_dirs):
                kept[f"{folder}/packed-refs"] = Entry("file")
                for path in (f"{folder}/index", f"{folder}/packed-refs"):
                    with suppress(PermissionError, FileNotFoundError):
                        if (entry := host.entry(path)) and entry.kind == "file":
                            kept[path] = self._shelf.blobs.copy(host, path, entry)
        return kept

    def finish(self) -> None:
        if not self._prepared:
            return
        self._prepared = False
        # If this fails the layers stay as they are, and the next look at them tries again and says why.
        with self._held, suppress(OSError, SandboxError):
            if self._is_untouched():
                self._shelf.erase()
            else:
                from sandbox.review.collect import collect_changes

                collect_changes(self._shelf)

    def _is_untouched(self) -> bool:
        if self._copied or self._resume:
            return False
        with suppress(PermissionError):
            return not any(os.listdir(upper) for upper, _ in self.overlays.values())
        return False
