"""`sandbox apply`: apply a run's held changes to the workspace, or undo that."""

from typing import Annotated

from typer import Option

from sandbox.cli import held
from sandbox.cli.options import Workspace
from sandbox.cli.questions import can_ask
from sandbox.util import progress
from sandbox.util.errors import SandboxError
from sandbox.util.text import pluralize, say


def command(
    run: held.OptionalRun = None,
    paths: held.Paths = None,
    flagged: Annotated[bool, Option("--flagged", help="Apply the flagged changes too.")] = False,
    merge: Annotated[bool, Option("--merge", help="In a conflict, merge edits that do not overlap.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="In a conflict, take the run's version.")] = False,
    interactive: Annotated[bool, Option("-i", "--interactive", help="Ask about each file.")] = False,
    undo: Annotated[bool, Option("--undo", help="Restore what was there before.")] = False,
    workspace: Workspace = ".",
) -> None:
    """Bring a run's files and commits into the workspace. On a conflict, nothing is applied."""
    if undo and (flagged or overwrite or merge or interactive):
        raise SandboxError("--undo takes none of --flagged, --merge, --overwrite and --interactive")
    if interactive and (flagged or not can_ask()):
        raise SandboxError(
            "--interactive needs a terminal, and asks about flagged files in place of --flagged"
        )
    changes, selected = held.select(run, paths, workspace, applied=undo)
    if undo:
        with progress.showing():
            restored = changes.undo(*selected)
        say(f"took back {pluralize(len(restored), 'change')}, now held again in run {changes.run}")
    elif interactive:
        held.apply_chosen(changes, selected, overwrite=overwrite, merge=merge)
    else:
        held.apply(changes, selected, flagged=flagged, overwrite=overwrite, merge=merge)
