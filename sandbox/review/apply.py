"""Applying held changes to the workspace, and undoing that.

Both are crash-safe. Each file that will be replaced is backed up, and the manifest records the operation,
before the first write. An interrupted operation can be run again.
"""

from dataclasses import replace

from sandbox.policy import taint_store
from sandbox.review.classify import ClassifiedChanges
from sandbox.review.conflicts import ConflictChecker, ConflictState, is_merged
from sandbox.review.entries import Change, Entry, Stage
from sandbox.review.git import index, refs
from sandbox.review.store import ChangeStore, Manifest, explain_os_errors
from sandbox.review.writer import WorkspaceWriter
from sandbox.util.errors import SandboxError
from sandbox.util.text import pluralize, printable

_MAX_LISTED = 20


class ConflictError(SandboxError):
    """The workspace changed in a way that conflicts with the run's changes. Nothing was written."""


def apply(
    store: ChangeStore,
    manifest: Manifest,
    classified: ClassifiedChanges,
    selected: list[Change],
    overwrite: bool,
) -> None:
    """Apply all of `selected`, or raise `ConflictError` before writing anything."""
    checker = ConflictChecker(classified, selected)
    states = {change.path: checker.check(change) for change in selected}
    conflicts = {
        path: state
        for path, state in states.items()
        if state.blocks_overwrite or (state.conflict and not overwrite)
    }
    if conflicts:
        hint = f"name the paths that you want, as in `sandbox apply {store.run} PATH`"
        if not any(state.blocks_overwrite for state in conflicts.values()):
            hint += ", or add --overwrite"
        raise _conflict_error("applied", conflicts, classified, hint)
    with explain_os_errors("keep the files that would be replaced", "nothing was applied"):
        selected = [_with_backup(change, states[change.path], classified) for change in selected]
        stored = [e for change in selected for e in (change.before, change.after) if e and e.blob]
        classified.blobs.fsync(stored)
    hint = f"nothing is lost: `sandbox apply {store.run}` finishes the job, and --undo takes it back"
    with explain_os_errors("apply the changes", hint):
        _write(store, manifest, classified, selected, states, selected, "applying")
        store.save_and_prune(_with_stage(manifest, selected, "applied"))


def undo(
    store: ChangeStore, manifest: Manifest, classified: ClassifiedChanges, selected: list[Change]
) -> None:
    """Restore what `apply` replaced. `classified` and `selected` contain the changes reversed."""
    # Added git objects stay, since later commits may need them, unless their whole repository goes.
    steps = [
        change
        for change in selected
        if classified.roles[change.path] != "object"
        or change.after
        or classified.git.git_dir_of(change) in classified.git.removed
    ]
    checker = ConflictChecker(classified, steps, undoing=True)
    states = {change.path: checker.check(change) for change in steps}
    if conflicts := {path: state for path, state in states.items() if state.conflict}:
        hint = f"name the paths to restore, as in `sandbox apply --undo {store.run} PATH`"
        raise _conflict_error("undone", conflicts, classified, hint)
    forwards = [change.reversed() for change in selected]
    hint = f"nothing is lost: `sandbox apply --undo {store.run}` finishes the job"
    with explain_os_errors("undo the changes", hint):
        _write(store, manifest, classified, steps, states, forwards, "undoing")
        manifest = _with_stage(manifest, forwards, "held")
        store.save_and_prune(replace(manifest, changes=[c for c in manifest.changes if c.before != c.after]))


def _conflict_error(
    verb: str, conflicts: dict[str, ConflictState], classified: ClassifiedChanges, hint: str
) -> ConflictError:
    lines = [
        f"  {printable(classified.display_path(path))}: {printable(state.conflict)}"
        for path, state in conflicts.items()
    ]
    if len(lines) > _MAX_LISTED:
        lines[_MAX_LISTED:] = [f"  and {len(lines) - _MAX_LISTED:,} more"]
    return ConflictError(
        "\n".join([f"nothing was {verb}: {pluralize(len(conflicts), 'conflict')}", *lines, hint])
    )


def _with_backup(change: Change, state: ConflictState, classified: ClassifiedChanges) -> Change:
    """Back up what the change will replace, and return it with that as `before`, so it can be undone."""
    current, before = state.current, change.before
    if is_merged(change, classified) or (change.stage != "held" and not state.conflict):
        return change
    if state.up_to_date:
        before = change.after
    elif not (current and current.kind == "file"):
        before = current
    elif not (before and before.blob and before[:4] == current[:4]):
        status = classified.host.status(change.path)
        back_up = classified.blobs.link if status and status.st_nlink == 1 else classified.blobs.copy
        before = back_up(classified.host, change.path, current)
    return change._replace(before=before, contested=False)


def _write(
    store: ChangeStore,
    manifest: Manifest,
    classified: ClassifiedChanges,
    changes: list[Change],
    states: dict[str, ConflictState],
    recorded: list[Change],
    stage: Stage,
) -> None:
    """Save the manifest with `recorded` at `stage`, then make those `changes` that are still needed."""
    steps = [_step(c, states[c.path].current, classified) for c in changes if not states[c.path].up_to_date]
    steps = refs.as_files(steps, classified.host, classified.blobs)
    store.save(_with_stage(manifest, recorded, stage))
    # The order keeps a repository valid after a crash. packed-refs (the one step with no held change) goes
    # first, or deleting a loose ref would uncover its stale packed value. Refs and the index go last, after
    # the objects that they point to.
    first = {step.path for step in steps if step.path not in classified.roles}
    last = {
        s.path
        for s in steps
        if s.after and s.after.kind == "file" and classified.roles.get(s.path) in ("ref", "index")
    }
    periods = taint_store.begin_periods(manifest.roots)  # What is applied came from a sandbox.
    try:
        WorkspaceWriter(classified.host, classified.blobs, store.run).write(
            [step for step in steps if step.path in first],
            [step for step in steps if step.path not in first and step.path not in last],
            [step for step in steps if step.path in last],
        )
    finally:
        taint_store.end_periods(periods)


def _step(change: Change, current: Entry | None, classified: ClassifiedChanges) -> Change:
    """The write that makes a change. For an index or a reflog, that is the result of a merge."""
    if not is_merged(change, classified):
        return change if change.kinds == {"ref"} else change._replace(before=current)
    if classified.roles[change.path] == "index":
        content = classified.index_change(change).merged()
    else:
        log = classified.host.read(change.path, index.MAX_BYTES)
        content = index.merged_log(change, log, classified.blobs)
    return index.as_file(change, current, content, classified.blobs)


def _with_stage(manifest: Manifest, changes: list[Change], stage: Stage) -> Manifest:
    updated = {change.path: change._replace(stage=stage) for change in changes}
    return replace(manifest, changes=[updated.get(change.path, change) for change in manifest.changes])
