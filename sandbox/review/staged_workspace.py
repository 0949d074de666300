"""Setting up a run under review: its mount plan, with a writable layer in place of the workspace."""

import os
import stat
import time
from contextlib import ExitStack, suppress
from dataclasses import fields, replace

from sandbox.filesystem.mounts import Mount, Mounts
from sandbox.filesystem.plan import MountPlan
from sandbox.filesystem.protected import Inventory
from sandbox.review import overlay as overlays
from sandbox.review.baseline import BaselineWriter
from sandbox.review.entries import Entry
from sandbox.review.safe_fs import NoFollowTree
from sandbox.review.store import ChangeStore, Layers, Manifest, explain_os_errors
from sandbox.util import paths
from sandbox.util.errors import SandboxError
from sandbox.util.files import remove_tree
from sandbox.util.pathnames import ancestors, within


class StagedWorkspace:
    """A run's writable layers, and the `mount_plan` and `overlays` that use them.

    Creating one has no side effects. Call `prepare` before the launch, and `finish` once every process in the
    sandbox has ended.
    """

    def __init__(self, mount_plan: MountPlan, run: str, *, overlay: bool, resume: str | None = None) -> None:
        self._store, self._resume, self._git_dirs = ChangeStore(run), resume, mount_plan.inventory.git_dirs
        shared = [
            m.path for m in mount_plan.mounts if m.role == "workspace" and m.path != mount_plan.workspace
        ]
        self._roots = [mount_plan.workspace, *shared]
        self._resources = ExitStack()
        self._prepared = False
        self._excluded: list[Mount] = []
        self._copied: list[str] = []
        self.overlays: dict[str, tuple[str, str]] = {}
        mounts = mount_plan.mounts.copy()
        overlay = overlay and os.environ.get("SANDBOX_OVERLAY") != "0"
        for number, root in enumerate(self._roots):
            self._redirect_to_layer(number, root, mount_plan, mounts, overlay)
        inventory = {field.name: getattr(mount_plan.inventory, field.name) for field in fields(Inventory)}
        self.mount_plan = replace(
            mount_plan,
            mounts=mounts,
            scanners=tuple(scanner for scanner in mount_plan.scanners if not self._root_of(scanner.root)),
            inventory=Inventory(**{k: [p for p in v if not self._root_of(p)] for k, v in inventory.items()}),
            guard_links={link: to for link, to in mount_plan.guard_links.items() if not self._root_of(link)},
            protected_reasons={
                path: why for path, why in mount_plan.protected_reasons.items() if not self._root_of(path)
            },
        )

    def _root_of(self, path: str) -> str | None:
        return max((root for root in self._roots if within(path, root)), key=len, default=None)

    def _redirect_to_layer(
        self, number: int, root: str, mount_plan: MountPlan, mounts: Mounts, overlay: bool
    ) -> None:
        """Point the writable mounts under `root` at its layer.

        Paths that are protected by default become writable, since changes to them are flagged instead. Hidden
        paths and the user's own read-only paths keep their mounts.
        """
        layer = self._store.layer(number)
        inner = [mount for mount in mount_plan.mounts if self._root_of(mount.path) == root]
        built_in = set(mount_plan.protected_reasons.values())
        writable, excluded = [], []
        for mount in inner:  # Parents come first, so what is above each one has been decided.
            protected_by_default = mount.role == "protected" and mount.why in built_in
            if not (protected_by_default or (mount.access == "write" and not mount.source)):
                excluded.append(mount)
            elif mount.path != root and (above := mounts.above(mount.path)) and above.path in writable:
                mounts.remove(mount.path)
            elif not protected_by_default:
                writable.append(mount.path)
        if not writable:
            return
        excluded += [mount for mount in mount_plan.mounts.below(root) if mount.path in self._roots]
        self._excluded += [m for m in excluded if not any(within(path, m.path) for path in writable)]
        if overlay and writable == [root] and overlays.is_supported(root, str(self._store.folder)):
            self.overlays[root] = layer, self._store.layer(number, "work")
        else:
            self._copied.append(root)
            # An overlay's folders cannot be renamed. A copy needs anti-rename mounts above excluded paths.
            for folder in {folder for mount in excluded for folder in ancestors(mount.path)}:
                if not mounts.at(folder) and (over := mounts.covering(folder)) and over.path in writable:
                    mounts.add(Mount(folder, "write", "anti-rename", "it holds a protected path"))
                    writable.append(folder)
        for path in writable:
            if existing := mounts.at(path):
                source = layer + path[len(root) :]
                mounts.add(replace(existing, source=source, why=f"{existing.why}, held for review"))

    def prepare(self) -> None:
        store = self._store
        hint = "XDG_STATE_HOME names another place for them"
        with explain_os_errors(f"hold changes in {store.folder.parent}", hint), ExitStack() as stack:
            paths.make_private(store.folder)
            stack.enter_context(store.locked())
            manifest = Manifest(self._roots)
            if self._resume or store.exists():
                from sandbox.review.resume import inherit

                manifest = inherit(store, self._resume, self._roots)
            try:
                self._make_layers(manifest, stack)
            except BaseException:
                remove_tree(store.layers_folder if manifest.changes else store.folder)
                raise
            self._resources, self._prepared = stack.pop_all(), True

    def _make_layers(self, manifest: Manifest, stack: ExitStack) -> None:
        store, excluded = self._store, [mount.path for mount in self._excluded]
        remove_tree(store.layers_folder)
        layers = Layers(time.time_ns(), list(self.overlays), excluded, self._copy_git_originals())
        for number, root in enumerate(self._roots):
            if root in self.overlays:
                for folder in self.overlays[root]:
                    os.makedirs(folder)
                os.chmod(store.layer(number), stat.S_IMODE(os.stat(root).st_mode))
                stack.enter_context(BaselineWriter(root, store.layer(number, "census.json")))
            elif root in self._copied:
                from sandbox.review.copy_layer import make_copy

                make_copy(root, store.layer(number), store.layer(number, "listing.json"), excluded)
        manifest = replace(manifest, layers=layers)
        if manifest.changes:
            from sandbox.review.resume import replay

            replay(store, manifest, layers)
        store.save(manifest, durable=bool(manifest.changes))

    def _copy_git_originals(self) -> dict[str, Entry]:
        """Copy each index and packed-refs. The host's git may rewrite them at any time during the run."""
        originals = {}
        with NoFollowTree(self._roots) as host:
            for folder in filter(self._root_of, self._git_dirs):
                originals[f"{folder}/packed-refs"] = Entry("file")
                for path in (f"{folder}/index", f"{folder}/packed-refs"):
                    with suppress(PermissionError, FileNotFoundError):
                        if (entry := host.entry(path)) and entry.kind == "file":
                            originals[path] = self._store.blobs.copy(host, path, entry)
        return originals

    def finish(self) -> None:
        if not self._prepared:
            return
        self._prepared = False
        # On failure the layers stay. The next command that reads them tries again, and reports the error.
        with self._resources, suppress(OSError, SandboxError):
            if self._is_untouched():
                self._store.delete()
            else:
                from sandbox.review.collect import collect_changes

                collect_changes(self._store)

    def _is_untouched(self) -> bool:
        if self._copied or self._resume:
            return False
        with suppress(PermissionError):
            return not any(os.listdir(upper) for upper, _ in self.overlays.values())
        return False
