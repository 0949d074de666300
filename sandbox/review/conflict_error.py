"""The error that names each conflict, and the ways out of it."""

import shlex

from sandbox.review import merge, selection
from sandbox.review.classify import ClassifiedChanges
from sandbox.review.conflicts import ConflictState
from sandbox.review.entries import Change, is_a
from sandbox.util.errors import SandboxError
from sandbox.util.text import pluralize, printable


class ConflictError(SandboxError):
    """The workspace changed in a way that conflicts with the run's changes. Nothing was written."""

    can_merge = False


def for_apply(
    run: str,
    conflicts: dict[str, ConflictState],
    selected: list[Change],
    classified: ClassifiedChanges,
    *,
    offer_merge: bool,
) -> ConflictError:
    hints = [f"to leave these out, name the paths that you want: sandbox apply {run} PATH"]
    branches = [
        c.path
        for c in selected
        if is_a("ref", c.after) and "/refs/heads/" in c.path and selection.stands_alone(c, classified)
    ]
    if branches and any(state.is_checkout for state in conflicts.values()):
        name = printable(shlex.quote(classified.display_path(branches[0])))
        hints.append(f"to take a branch alone, and merge it yourself: sandbox apply {run} {name}")
    changes = (change for change in selected if offer_merge and change.path in conflicts)
    if can_merge := any(not merge.obstacle(change, conflicts[change.path], classified) for change in changes):
        hints.append("to keep both sides' edits where they do not overlap: --merge")
    if not any(state.blocks_overwrite for state in conflicts.values()):
        hints.append("to take the run's side: --overwrite")
    error = _error("applied", conflicts, classified, "\n".join(hints))
    error.can_merge = can_merge
    return error


def for_undo(run: str, conflicts: dict[str, ConflictState], classified: ClassifiedChanges) -> ConflictError:
    hint = f"name the paths to restore, as in `sandbox apply --undo {run} PATH`"
    return _error("undone", conflicts, classified, hint)


def _error(
    verb: str, conflicts: dict[str, ConflictState], classified: ClassifiedChanges, hint: str
) -> ConflictError:
    lines = [
        f"  {printable(classified.display_path(path))}: {printable(state.conflict)}"
        for path, state in conflicts.items()
    ]
    return ConflictError(
        "\n".join([f"nothing was {verb}: {pluralize(len(conflicts), 'conflict')}", *lines, hint])
    )
