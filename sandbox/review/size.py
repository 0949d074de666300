"""The size of a run's held changes, for `sandbox runs` and `sandbox prune`."""

import os
from contextlib import suppress

from sandbox.review.store import ChangeStore
from sandbox.util.errors import SandboxError


def held_size(run: str) -> int | None:
    """The bytes that a run's held changes take up, or None if nothing waits to be applied."""
    store = ChangeStore(run)
    if not store.exists():
        return None
    # What cannot be read counts as held, so that nothing deletes it.
    with suppress(SandboxError, OSError):
        manifest = store.load()
        if manifest.layers:
            from sandbox.review.collect import collect_changes  # Slow to import, and seldom needed.

            with store.locked():
                manifest = collect_changes(store)
        pending = manifest.pending
        return sum(change.after.size for change in pending if change.after) if pending else None
    size = 0
    for folder, _, names in os.walk(store.folder):
        with suppress(OSError):
            size += sum(os.lstat(f"{folder}/{name}").st_size for name in names)
    return size
