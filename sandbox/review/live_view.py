"""Showing a second, read-only sandbox the workspace as a live run under review has it."""

import os

from sandbox.filesystem.mounts import Mount, Mounts
from sandbox.filesystem.plan import MountPlan
from sandbox.review.store import ChangeStore, explain_os_errors
from sandbox.util.pathnames import within


def redirect(mount_plan: MountPlan, run: str) -> tuple[MountPlan, list[str]]:
    """The plan with the copies that `run` works in, and the folders on which that run has an overlay instead.

    An overlay cannot be mounted twice, so the backend must take it from the other sandbox. Either way the plan's
    own guards and grants stay on top.
    """
    store, mounts = ChangeStore(run), mount_plan.mounts.copy()
    with explain_os_errors(f"read the changes of run {run}"):
        manifest = store.load()
    overlays, excluded = (manifest.layers.overlays, manifest.layers.excluded) if manifest.layers else ([], [])
    shown = [root for root in manifest.roots if (mount := mounts.at(root)) and mount.access == "read"]
    for number, root in enumerate(manifest.roots):
        if root in shown and root not in overlays and os.path.isdir(layer := store.layer(number)):
            _use_copy(mounts, root, layer, excluded)
    has_overlay = [root for root in shown if root in overlays]
    return mount_plan._replace(mounts=mounts), has_overlay


def _use_copy(mounts: Mounts, root: str, layer: str, excluded: list[str]) -> None:
    top = mounts.at(root)
    assert top
    # The copy has only an empty mount point for these. One that this plan hides has its own mount already.
    for path in excluded:
        if within(path, root) and mounts.covering(path) is top and os.path.realpath(path) == path:
            mounts.add(Mount(path, "read", "grant", "as the other run has it", folder=os.path.isdir(path)))
    for mount in mounts.below(root):
        if not (os.path.lexists(layer + mount.path[len(root) :]) and os.path.lexists(mount.path)):
            mounts.remove(mount.path)
    mounts.add(top._replace(source=layer, why=f"{top.why}, with the changes that are held"))
