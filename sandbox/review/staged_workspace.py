"""Setting up a run under review: its mount plan, with a writable layer in place of the workspace."""

import os
import stat
import time
from contextlib import ExitStack, suppress
from dataclasses import fields, replace

from sandbox.filesystem.mounts import Mount, Mounts
from sandbox.filesystem.plan import MountPlan
from sandbox.filesystem.protected import Inventory
from sandbox.policy.taint import ctime
from sandbox.review import overlay as overlays
from sandbox.review.baseline import BaselineWriter, Fingerprint, fingerprint
from sandbox.review.git import originals, overlay_seed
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
        self._store, self._git_dirs = ChangeStore(run), mount_plan.inventory.git_dirs
        self.resumed = resume and ChangeStore(resume).holder().run  # The run whose changes this one takes.
        shared = [
            m.path for m in mount_plan.mounts if m.role == "workspace" and m.path != mount_plan.workspace
        ]
        self._roots = [mount_plan.workspace, *shared]
        self._resources = ExitStack()
        self._prepared = False
        self._excluded: list[Mount] = []
        self._copied: list[str] = []
        self._seeded: dict[str, Fingerprint] = {}  # What we put in the overlays' upper folders.
        self.overlays: dict[str, tuple[str, str]] = {}
        mounts = mount_plan.mounts.copy()
        overlay = overlay and os.environ.get("SANDBOX_OVERLAY") != "0"
        for number, root in enumerate(self._roots):
            self._redirect_to_layer(number, root, mount_plan, mounts, overlay)
        inventory = {field.name: getattr(mount_plan.inventory, field.name) for field in fields(Inventory)}
        self.mount_plan = mount_plan._replace(
            mounts=mounts,
            git_configs=tuple(path for path in mount_plan.git_configs if not self._root_of(path)),
            has_overlay=bool(self.overlays),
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
                mounts.add(existing._replace(source=source, why=f"{existing.why}, held for review"))

    def prepare(self) -> None:
        store = self._store
        hint = "XDG_STATE_HOME names another place for them"
        with explain_os_errors(f"hold changes in {store.folder.parent}", hint), ExitStack() as stack:
            paths.make_private(store.folder)
            stack.enter_context(store.locked())
            manifest = Manifest(self._roots)
            if self.resumed or store.exists():
                from sandbox.review.resume import inherit

                manifest = inherit(store, self.resumed, self._roots)
            try:
                self._make_layers(manifest, stack)
            except BaseException:
                remove_tree(store.layers_folder if manifest.changes else store.folder)
                raise
            self._resources, self._prepared = stack.pop_all(), True

    def _make_layers(self, manifest: Manifest, stack: ExitStack) -> None:
        store, excluded = self._store, [mount.path for mount in self._excluded]
        remove_tree(store.layers_folder)
        started = time.time_ns()
        with NoFollowTree(self._roots) as host:
            git_files = originals.take(host, store.blobs, filter(self._root_of, self._git_dirs))
        layers = Layers(started, list(self.overlays), excluded, git_files)
        for number, root in enumerate(self._roots):
            if root in self.overlays:
                for folder in self.overlays[root]:
                    os.makedirs(folder)
                os.chmod(store.layer(number), stat.S_IMODE(os.stat(root).st_mode))
                stack.enter_context(BaselineWriter(root, store.layer(number, "baseline"), started))
            elif root in self._copied:
                from sandbox.review.copy_layer import make_copy

                make_copy(root, store.layer(number), store.layer(number, "listing.json"), excluded)
        if self.overlays:
            self._seeded = overlay_seed.seed(layers, store.blobs, self._in_upper)
        search_path = list(dict.fromkeys([*manifest.search_path, *os.get_exec_path()]))
        protect = list(dict.fromkeys([*manifest.protect, *self.mount_plan.protect_globs]))
        manifest = replace(manifest, layers=layers, search_path=search_path, protect=protect)
        if manifest.changes:
            from sandbox.review.resume import replay

            replay(store, manifest, layers)
        store.save(manifest, durable=bool(manifest.changes))

    @property
    def held_roots(self) -> list[str]:
        return [*self.overlays, *self._copied]

    def layer_folders(self) -> dict[str, int]:
        """After `prepare`: each layer, with the ctime from which a file in it is a change and not our copy."""
        layer = self._store.layer
        return {
            layer(number): ctime(layer(number, "listing.json")) if root in self._copied else 0
            for number, root in enumerate(self._roots)
        }

    def _in_upper(self, path: str) -> str | None:
        root = self._root_of(os.path.dirname(path)) or ""
        return (
            self.overlays[root][0] + path[len(root) :]
            if root in self.overlays and path not in self._roots
            else None
        )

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
        if self._copied or self.resumed:
            return False
        pending = [upper for upper, _ in self.overlays.values()]
        with suppress(PermissionError):
            for folder in pending:
                for path in (f"{folder}/{name}" for name in os.listdir(folder)):
                    if self._seeded.get(path) != fingerprint(status := os.lstat(path)):
                        return False
                    pending += [path] if stat.S_ISDIR(status.st_mode) else []
            return True
        return False
