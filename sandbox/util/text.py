"""Formats messages for the terminal, and makes untrusted text safe to show there."""

import re
import sys
from collections.abc import Sequence
from contextlib import suppress


def printable(text: str, keep: str = "") -> str:
    """Escape control and bidirectional characters, except those in `keep`, against terminal escape injection."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def without_styles(output: str) -> str:
    """A command's output without its colours and cursor movements."""
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", output)


def formatted(message: str) -> str:
    """A message as it is printed: escaped by `printable`, with later lines indented under the first."""
    return "sandbox: " + "\n         ".join(printable(message, keep="\n").split("\n"))


def say(message: str) -> None:
    with suppress(OSError):
        print(formatted(message), file=sys.stderr, flush=True)


def pluralize(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listing(paths: Sequence[str], workspace: str, limit: int = 10) -> str:
    """Paths for a message: relative if they are in the workspace, and only the first few."""
    names = [path.removeprefix(f"{workspace}/") for path in paths[:limit]]
    return ", ".join(names) + (f" and {len(paths) - limit:,} more" if len(paths) > limit else "")
