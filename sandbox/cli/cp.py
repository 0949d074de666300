"""`sandbox cp`: copy files into or out of a named sandbox."""

from contextlib import closing
from typing import Annotated

from typer import Argument, Option

from sandbox.runtime import lifecycle
from sandbox.runtime.file_transfer import FileTransfer
from sandbox.util import names
from sandbox.util.errors import PolicyError


def _complete(incomplete: str) -> list[str]:
    return [f"{name}:" for name in names.complete_name(incomplete)] if incomplete else []


def command(
    source: Annotated[str, Argument(metavar="[NAME:]SOURCE", show_default=False, autocompletion=_complete)],
    target: Annotated[str, Argument(metavar="[NAME:]TARGET", show_default=False, autocompletion=_complete)],
    recursive: Annotated[bool, Option("-r", "-R", help="Has no effect: folders are always copied.")] = False,
) -> None:
    """Copy a file or a folder between the host and a running sandbox, as `cp -R` would.

    In the sandbox, a relative path starts where its commands do, and ~ is its home.
    """
    (from_name, from_path), (to_name, to_path) = _split(source), _split(target)
    if bool(from_name) == bool(to_name):
        raise PolicyError(
            "write one of the two as NAME:PATH; for a path of the host that has a colon, write ./PATH"
        )
    with closing(lifecycle.join(from_name or to_name)) as connection:
        transfer = FileTransfer(connection)
        (transfer.download if from_name else transfer.upload)(from_path, to_path)


def _split(word: str) -> tuple[str, str]:
    name, colon, path = word.partition(":")
    return (name, path or ".") if colon and names.is_valid(name) else ("", word)
