"""`sandbox discard`: delete a run's held changes."""

from sandbox.cli import held
from sandbox.cli.options import Workspace
from sandbox.util.text import say


def command(run: held.Run, workspace: Workspace = ".") -> None:
    """Throw away a run's held changes. What was applied stays, and can no longer be undone."""
    changes = held.changes_of(run, workspace)
    changes.discard()
    say(f"discarded the changes of run {changes.run}")
