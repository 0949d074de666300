"""Text from a user, a model or a sandbox, made safe to show."""

import sys
from contextlib import suppress


def printable(text: str, keep: str = "") -> str:
    """Escape whatever a terminal would obey or reorder, apart from the characters in `keep`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def say(message: str) -> None:
    """Tell the user something on stderr. Later lines are indented under the first."""
    lines = printable(message, keep="\n").split("\n")
    with suppress(OSError):
        print("sandbox: " + "\n         ".join(lines), file=sys.stderr, flush=True)


def pluralize(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
