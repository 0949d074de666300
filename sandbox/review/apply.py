"""Applying and undoing. What will be replaced is kept first, so either can be cut short and run again."""

from dataclasses import replace

from sandbox.review.classify import Assessment
from sandbox.review.conflicts import Comparison, ConflictState, is_merged
from sandbox.review.entries import Change, Entry, Stage
from sandbox.review.git import index, refs
from sandbox.review.store import ChangeStore, Manifest, explained
from sandbox.review.writer import Writer
from sandbox.util.errors import SandboxError
from sandbox.util.text import pluralize, printable

_MOST_NAMED = 20


class ConflictError(SandboxError):
    """The workspace changed in a way that clashes with the run's changes. Nothing was written."""


def apply(
    shelf: ChangeStore, manifest: Manifest, found: Assessment, chosen: list[Change], overwrite: bool
) -> None:
    comparison = Comparison(found, chosen)
    standings = {change.path: comparison.standing(change) for change in chosen}
    clashes = {
        path: each for path, each in standings.items() if each.firm or (each.conflict and not overwrite)
    }
    if clashes:
        hint = f"name the paths that you want, as in `sandbox apply {shelf.run} PATH`"
        if not any(each.firm for each in clashes.values()):
            hint += ", or add --overwrite"
        raise _refusal("applied", clashes, found, hint)
    with explained("keep the files that would be replaced", "nothing was applied"):
        chosen = [_with_backup(change, standings[change.path], found) for change in chosen]
        found.blobs.flush([e for change in chosen for e in (change.before, change.after) if e and e.blob])
    hint = f"nothing is lost: `sandbox apply {shelf.run}` finishes the job, and --undo takes it back"
    with explained("apply the changes", hint):
        _write(shelf, manifest, found, chosen, standings, chosen, "applying")
        shelf.keep(_staged(manifest, chosen, "applied"))


def undo(shelf: ChangeStore, manifest: Manifest, found: Assessment, chosen: list[Change]) -> None:
    """`found` and `chosen` hold the changes reversed."""
    # Objects stay, since later commits may need them.
    steps = [
        change
        for change in chosen
        if found.roles[change.path] != "object"
        or change.after
        or found.git.folder_of(change) in found.git.removed
    ]
    comparison = Comparison(found, steps, undoing=True)
    standings = {change.path: comparison.standing(change) for change in steps}
    if clashes := {path: each for path, each in standings.items() if each.conflict}:
        hint = f"name the paths to restore, as in `sandbox apply --undo {shelf.run} PATH`"
        raise _refusal("undone", clashes, found, hint)
    forwards = [change.reversed() for change in chosen]
    with explained(
        "undo the changes", f"nothing is lost: `sandbox apply --undo {shelf.run}` finishes the job"
    ):
        _write(shelf, manifest, found, steps, standings, forwards, "undoing")
        manifest = _staged(manifest, forwards, "held")
        shelf.keep(replace(manifest, changes=[c for c in manifest.changes if c.before != c.after]))


def _refusal(verb: str, clashes: dict[str, ConflictState], found: Assessment, hint: str) -> ConflictError:
    lines = [
        f"  {printable(found.shown(path))}: {printable(each.conflict)}" for path, each in clashes.items()
    ]
    if len(lines) > _MOST_NAMED:
        lines[_MOST_NAMED:] = [f"  and {len(lines) - _MOST_NAMED:,} more"]
    return ConflictError(
        "\n".join([f"nothing was {verb}: {pluralize(len(clashes), 'conflict')}", *lines, hint])
    )


def _with_backup(change: Change, standing: ConflictState, found: Assessment) -> Change:
    """The change as it will really be made, with all that it takes to reverse it."""
    current, before = standing.current, change.before
    if is_merged(change, found) or (change.stage != "held" and not standing.conflict):
        return change
    if standing.done:
        before = change.after
    elif not (current and current.kind == "file"):
        before = current
    elif not (before and before.blob and before[:4] == current[:4]):
        status = found.host.status(change.path)
        keep = found.blobs.link if status and status.st_nlink == 1 else found.blobs.copy
        before = keep(found.host, change.path, current)
    return change._replace(before=before, contested=False)


def _write(
    shelf: ChangeStore,
    manifest: Manifest,
    found: Assessment,
    changes: list[Change],
    standings: dict[str, ConflictState],
    run_log: list[Change],
    stage: Stage,
) -> None:
    steps = [_step(c, standings[c.path].current, found) for c in changes if not standings[c.path].done]
    steps = refs.as_files(steps, found.host, found.blobs)
    shelf.save(_staged(manifest, run_log, stage))
    # A ref leaves the packed list before its file goes, and none points at objects that have not arrived.
    first = {step.path for step in steps if step.path not in found.roles}
    last = {
        s.path
        for s in steps
        if s.after and s.after.kind == "file" and found.roles.get(s.path) in ("ref", "index")
    }
    Writer(found.host, found.blobs, shelf.run).write(
        [step for step in steps if step.path in first],
        [step for step in steps if step.path not in first and step.path not in last],
        [step for step in steps if step.path in last],
    )


def _step(change: Change, current: Entry | None, found: Assessment) -> Change:
    if not is_merged(change, found):
        return change if change.kinds == {"ref"} else change._replace(before=current)
    if found.roles[change.path] == "index":
        content = found.staging(change).merged()
    else:
        content = index.merged_log(change, found.host.read(change.path, index.LARGEST), found.blobs)
    return index.as_file(change, current, content, found.blobs)


def _staged(manifest: Manifest, changes: list[Change], stage: Stage) -> Manifest:
    moved = {change.path: change._replace(stage=stage) for change in changes}
    return replace(manifest, changes=[moved.get(change.path, change) for change in manifest.changes])
