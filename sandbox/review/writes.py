"""The one list of what applying some changes writes. `diff --json` prints it, and `apply` writes nothing else."""

import os
from collections.abc import Mapping

from sandbox.review.classify import ClassifiedChanges
from sandbox.review.conflicts import ConflictState, is_merged
from sandbox.review.entries import Change, Entry, is_a
from sandbox.review.git import index, reflog, refs
from sandbox.util.pathnames import Inherited


def plan(
    classified: ClassifiedChanges, changes: list[Change], states: Mapping[str, ConflictState]
) -> list[Change]:
    """A step for each file, symlink and folder that will differ. Its `before` is what is there now."""
    host_refs, steps = refs.HostRefs(classified.host), []
    for change in (change for change in changes if not states[change.path].up_to_date):
        current = states[change.path].current
        if is_merged(change, classified):
            steps += merged_steps(change, current, classified, host_refs)
        else:
            steps.append(change._replace(before=current))
    steps = refs.as_files([step for step in steps if step.before != step.after], host_refs, classified.blobs)
    steps = sorted([*steps, *_missing_folders(steps, classified)], key=lambda step: step.path.split("/"))
    removed = set[str]()
    for step in (step for step in reversed(steps) if not step.after):
        # A folder stays if anything else is in it.
        names = classified.host.names(step.path) if step.removes_folder else ()
        removed |= {step.path} if all(f"{step.path}/{name}" in removed for name in names) else set()
    return [step for step in steps if step.after or step.path in removed]


def merged_steps(
    change: Change, current: Entry | None, classified: ClassifiedChanges, host_refs: refs.HostRefs
) -> list[Change]:
    """The write that merges a change into the user's index or reflog and, for the stash, the one to its ref."""
    existing = classified.host.read(change.path, index.MAX_BYTES)
    if classified.roles[change.path] == "index":
        content = classified.index_change(change).merged()
    else:
        content = reflog.merged(change, existing, classified.blobs)
    after = current
    if content != existing:
        after = classified.blobs.add(content, current.mode if current else 0o644) if content else None
    # The ref is set even if the log needs no write, as an interrupted apply may have written only that.
    stash = [reflog.stash_ref_change(change.path, content, host_refs)] if reflog.is_stash(change.path) else []
    return [Change(change.path, current, after), *stash]


def _missing_folders(steps: list[Change], classified: ClassifiedChanges) -> list[Change]:
    """Git removes its empty folders, and --overwrite brings back those of the user's. Each gets its parent's mode."""
    planned, missing = {step.path: step.after for step in steps if is_a("folder", step.after)}, []

    def find(above: Entry | None, folder: str) -> Entry | None:
        if not classified.host.contains(folder):
            return None
        if not (entry := planned.get(folder) or classified.host.entry(folder)):
            missing.append(Change(folder, None, entry := above))
        return entry

    visit = Inherited(None, find)
    for step in steps:
        if step.after:
            visit(os.path.dirname(step.path))
    return missing
