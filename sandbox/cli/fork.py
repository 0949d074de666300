"""`sandbox fork`: start a copy of a named sandbox."""

from contextlib import closing
from typing import Annotated

from typer import Argument

from sandbox.cli.names import Name
from sandbox.cli.up import announce
from sandbox.runtime import forking
from sandbox.util import progress


def command(name: Name, new: Annotated[str, Argument(metavar="NEW", show_default=False)]) -> None:
    """Start a sandbox with a copy of the policy, home and held changes of one that is under review."""
    with progress.showing(), closing(forking.fork(name, new, tied=False)) as connection:
        announce(connection, quiet=False)
