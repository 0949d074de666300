"""`sandbox apply`: apply a run's held changes to the workspace, or undo that."""

from typing import Annotated

from typer import Option

from sandbox.cli import held
from sandbox.cli.options import Workspace
from sandbox.util.errors import SandboxError
from sandbox.util.text import pluralize, say


def command(
    run: held.Run,
    paths: held.Paths = None,
    flagged: Annotated[bool, Option("--flagged", help="Apply the flagged changes too.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="In a conflict, take the run's version.")] = False,
    undo: Annotated[bool, Option("--undo", help="Restore what was there before.")] = False,
    workspace: Workspace = ".",
) -> None:
    """Bring a run's files and commits into the workspace. On a conflict, nothing is applied."""
    if undo and (flagged or overwrite):
        raise SandboxError("--undo takes neither --flagged nor --overwrite")
    changes = held.changes_of(run, workspace)
    selected = held.resolve_paths(changes, paths)
    if undo:
        say(f"took back {pluralize(len(changes.undo(*selected)), 'change')}, now held again")
    else:
        held.apply(changes, selected, flagged=flagged, overwrite=overwrite)
