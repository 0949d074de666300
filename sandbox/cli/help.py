"""`sandbox help`: the same as --help."""

from typing import Annotated

from typer import Argument

from sandbox.cli import commands, main


def _complete(incomplete: str) -> list[str]:
    return [name for name in commands.COMMANDS if name.startswith(incomplete)]


def command(
    name: Annotated[
        str | None, Argument(metavar="[COMMAND]", autocompletion=_complete, show_default=False)
    ] = None,
) -> int:
    """List the commands, or show one's options."""
    return main.run([name, "--help"] if name else ["--help"])
