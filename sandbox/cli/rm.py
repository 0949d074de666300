"""`sandbox rm`: remove a named sandbox."""

from typing import Annotated

from typer import Option

from sandbox.cli.names import Name
from sandbox.runtime import lifecycle


def command(
    name: Name,
    force: Annotated[
        bool, Option("-f", "--force", help="Drop its held changes and all in its home.")
    ] = False,
) -> None:
    """Stop a sandbox and free its name. Its records stay, and work that it left in its home is kept."""
    lifecycle.remove(name, force=force)
