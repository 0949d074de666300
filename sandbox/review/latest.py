"""Finding a workspace's latest held changes, for `diff` and `apply` with no run."""

from collections.abc import Iterator
from pathlib import Path

from sandbox.audit import reader, runs
from sandbox.review.changes import Changes
from sandbox.review.store import ChangeStore, Manifest
from sandbox.util import paths
from sandbox.util.errors import SandboxError


def held(folder: Path) -> Iterator[Changes]:
    """The changes that wait to be applied to the workspace at or above `folder`, the latest run's first."""
    stores = sorted(_stores(), key=_start_time, reverse=True)
    return filter(
        None, (Changes(store.run) for store, manifest in _of(folder, stores) if manifest.may_have_pending)
    )


def applied(folder: Path) -> Iterator[Changes]:
    """The changes that can be undone there, the latest applied first."""
    stores = sorted(_stores(), key=ChangeStore.last_saved, reverse=True)
    found = (
        store for store, manifest in _of(folder, stores) if any(c.stage != "held" for c in manifest.changes)
    )
    return (Changes(store.run) for store in found)


def _stores() -> list[ChangeStore]:
    return [ChangeStore(path.parent.name) for path in paths.state().glob("held/*/held.json")]


def _of(folder: Path, stores: list[ChangeStore]) -> Iterator[tuple[ChangeStore, Manifest]]:
    """Those of the nearest workspace and of its subfolders on the way, and of --project runs that started in one."""
    nearest = runs.workspace_of(folder)
    places = [str(each) for each in (folder, *folder.parents) if each.is_relative_to(nearest)]
    for store in stores:
        try:
            manifest = store.load()
        except FileNotFoundError:
            continue
        except SandboxError:
            # Passing over this workspace's would pick older changes than the user means.
            if runs.start_event(store.run).get("workspace") in places:
                raise
        else:
            root = manifest.roots[0]
            if root in places or (
                folder.is_relative_to(root) and runs.start_event(store.run).get("cwd") in places
            ):
                yield store, manifest


def _start_time(store: ChangeStore) -> str:
    return reader.text(runs.start_event(store.run).get("time"))
