"""Applying held changes to the workspace, and undoing that.

Both are crash-safe. Each file that will be replaced is backed up, and the manifest records the operation,
before the first write. An interrupted operation can be run again.
"""

import errno
from dataclasses import replace

from sandbox.filesystem import git_authorship
from sandbox.policy import taint_store
from sandbox.review import conflict_error, merge, writes
from sandbox.review.classify import ClassifiedChanges
from sandbox.review.conflicts import ConflictChecker, ConflictState, is_merged
from sandbox.review.entries import Change, Entry, Stage
from sandbox.review.git import refs
from sandbox.review.store import ChangeStore, Manifest, explain_os_errors
from sandbox.review.writer import WorkspaceWriter, remove_drafts
from sandbox.util.progress import FileCounter


def apply(
    store: ChangeStore,
    manifest: Manifest,
    classified: ClassifiedChanges,
    selected: list[Change],
    *,
    overwrite: bool,
    may_merge: bool,
) -> list[str]:
    """Apply all of `selected`, or raise `ConflictError` before writing anything. Returns the merged paths."""
    if not (dropped := classified.dropped_with(selected)) and not selected:
        return []
    states = ConflictChecker(classified, selected).check_all()
    conflicting = [change for change in selected if states[change.path].conflict]
    merged = _merge(conflicting, states, classified) if may_merge else {}
    conflicts = {
        change.path: state
        for change in conflicting
        if (state := states[change.path]).blocks_overwrite or not (overwrite or change.path in merged)
    }
    if conflicts:
        raise conflict_error.for_apply(store.run, conflicts, selected, classified, offer_merge=not may_merge)
    with (
        explain_os_errors("keep the files that would be replaced", "nothing was applied"),
        FileCounter("keeping the files that will be replaced", len(selected)) as progress,
    ):
        selected = [change._replace(after=merged.get(change.path, change.after)) for change in selected]
        selected = [_with_backup(c, states[c.path], classified) for c in progress.counting(selected)]
        stored = [e for change in selected for e in (change.before, change.after) if e and e.blob]
        classified.blobs.fsync(stored)
    hint = f"nothing is lost: `sandbox apply {store.run}` finishes the job, and --undo takes it back"
    with explain_os_errors("apply the changes", hint):
        steps = _plan(classified, selected, states)
        # A missing folder that is made on the way goes with an undo, and is not held again.
        folders = [step for step in steps if step.path not in states and step.kinds == {"folder"}]
        as_made = [*(Change(step.path, None, None) for step in folders), *conflicting, *manifest.conflicted]
        manifest = replace(
            manifest,
            changes=[change for change in manifest.changes if change.path not in dropped],
            conflicted=list({change.path: change for change in as_made}.values()),
        )
        _write(store, _with_stage(manifest, [*selected, *folders], "applying"), classified, steps, "applying")
        manifest = _with_stage(manifest, [*selected, *folders], "applied")
        store.save_and_prune(_with_stage(manifest, _objects_still_needed(selected, classified), "held"))
    return list(merged)


def undo(
    store: ChangeStore, manifest: Manifest, classified: ClassifiedChanges, selected: list[Change]
) -> list[Change]:
    """Restore what `apply` replaced, and return that. `classified` and `selected` contain the changes reversed."""
    # Added git objects stay, since later commits may need them, unless their whole repository goes.
    steps = [
        change
        for change in selected
        if classified.roles[change.path] not in ("object", "lfs")
        or change.after
        or classified.git.git_dir_of(change) in classified.git.removed
    ]
    states = ConflictChecker(classified, steps, undoing=True).check_all()
    # If the user has edited a file that an interrupted apply may not have reached, that edit just stays.
    steps = [change for change in steps if change.stage == "applied" or not _was_edited(states[change.path])]
    if conflicts := {change.path: state for change in steps if (state := states[change.path]).conflict}:
        raise conflict_error.for_undo(store.run, conflicts, classified)
    forwards = [change.reversed() for change in selected]
    hint = f"nothing is lost: `sandbox apply --undo {store.run}` finishes the job"
    with explain_os_errors("undo the changes", hint):
        remove_drafts(classified.host, store.run, (c.path for c in selected if c.stage != "applied"))
        planned = _plan(classified, steps, states)
        _write(store, _with_stage(manifest, forwards, "undoing"), classified, planned, "undoing")
        # A conflict that was merged or overwritten is a conflict again.
        as_made = {change.path: change for change in manifest.conflicted}
        manifest = _with_stage(manifest, [as_made.pop(change.path, change) for change in forwards], "held")
        changes = [change for change in manifest.changes if change.before != change.after]
        store.save_and_prune(replace(manifest, changes=changes, conflicted=list(as_made.values())))
    return steps


def _objects_still_needed(selected: list[Change], classified: ClassifiedChanges) -> list[Change]:
    """Objects stay held while a ref or the index of their repository does, as the user's `git gc` may remove them."""
    paths, roles = {change.path for change in selected}, classified.roles
    waiting = {
        classified.git.common_dir_of(change)
        for path, change in classified.changes.items()
        if path not in paths and (roles[path] == "index" or change.kinds == {"ref"})
    }
    objects = (change for change in selected if roles[change.path] == "object" and change.after)
    return [Change(c.path, None, c.after) for c in objects if classified.git.common_dir_of(c) in waiting]


def _was_edited(state: ConflictState) -> bool:
    return bool(state.conflict) and not state.is_locked


def _merge(
    conflicting: list[Change], states: dict[str, ConflictState], classified: ClassifiedChanges
) -> dict[str, Entry]:
    """The files that could be merged. Each of the others has the reason added to its conflict."""
    merged = {}
    with FileCounter("merging", len(conflicting)) as progress:
        for change in progress.counting(conflicting):
            if isinstance(result := merge.merge(change, states[change.path], classified), str):
                states[change.path].conflict += f", and {result}"
            else:
                merged[change.path] = result
    return merged


def _with_backup(change: Change, state: ConflictState, classified: ClassifiedChanges) -> Change:
    """Back up what the change will replace, and return it with that as `before`, so it can be undone."""
    current, before, blobs = state.current, change.before, classified.blobs
    if change.stage != "held" and not state.conflict:
        return change
    if is_merged(change, classified):
        if classified.roles[change.path] != "index" or change.stage != "held":
            return change
        content = classified.index_change(change).merged()
        before = current and blobs.copy(classified.host, change.path, current)
        return Change(change.path, before, blobs.add(content) if content else None)
    if state.up_to_date:
        before = change.after
    elif not (current and current.kind == "file"):
        before = current
    elif not (before and before.blob and before[:4] == current[:4]):
        status = classified.host.status(change.path)
        back_up = blobs.link if status and status.st_nlink == 1 else blobs.copy
        before = back_up(classified.host, change.path, current)
    return change._replace(before=before, contested=False)


def _plan(
    classified: ClassifiedChanges, changes: list[Change], states: dict[str, ConflictState]
) -> list[Change]:
    classified.host.close()  # A folder that was opened for the checks may have been moved since.
    steps = writes.plan(classified, changes, states)
    host_refs = refs.HostRefs(classified.host)
    for change in changes:
        if change.kinds == {"ref"} and host_refs.entry(change.path) != states[change.path].current:
            raise OSError(errno.EBUSY, "it changed just now", change.path)
    return steps


def _write(
    store: ChangeStore, manifest: Manifest, classified: ClassifiedChanges, steps: list[Change], action: str
) -> None:
    """Save the manifest, which records the operation, and then take the steps."""
    if not steps:
        return
    store.save(manifest)
    # The order keeps a repository valid after a crash. packed-refs goes first, or deleting a loose ref would
    # uncover its stale packed value. Refs and the index go last, after the objects that they point to.
    first = {s.path for s in steps if s.path.endswith("/packed-refs") and s.path not in classified.roles}
    last = {
        s.path
        for s in steps
        if s.after
        and s.after.kind == "file"
        and classified.roles.get(s.path, "ref") in ("ref", "index")
        and s.path not in first
    }
    git_authorship.note(step.path for step in steps)
    periods = taint_store.begin_periods(manifest.roots)  # What is applied came from a sandbox.
    try:
        with FileCounter(action, len(steps)) as progress:
            WorkspaceWriter(classified.host, classified.blobs, store.run, progress).write(
                [step for step in steps if step.path in first],
                [step for step in steps if step.path not in first and step.path not in last],
                [step for step in steps if step.path in last],
            )
    finally:
        taint_store.end_periods(periods)
        git_authorship.note((step.path for step in steps), by_run=True)


def _with_stage(manifest: Manifest, changes: list[Change], stage: Stage) -> Manifest:
    by_path = {change.path: change for change in manifest.changes}
    by_path |= {change.path: change._replace(stage=stage) for change in changes}
    return replace(manifest, changes=sorted(by_path.values(), key=lambda change: change.path.split("/")))
