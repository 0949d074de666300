"""Turns untrusted text into something to show. It is escaped and never read as markup, against escape injection."""

import re

from rich.text import Text

from sandbox.util.text import printable

_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}
_TO_FIRST_COLUMN = re.compile(r"\x1b\[[01]?G")
# ECMA-48's control sequences, control strings and short escapes. The last may not have arrived whole yet.
_ESCAPE_SEQUENCE = re.compile(
    r"\x1b(?:\[[0-?]*[ -/]*(?:[@-~]|\Z)|[]P^_][^\a\x1b\n]*(?:\a|\x1b\\)?|[ -/]*(?:[0-~]|\Z))|\a"
)


def plain_text(untrusted: str, style: str = "") -> Text:
    return Text(printable(untrusted, keep="\n\t").expandtabs(4), style)


def coloured_diff(diff: str) -> Text:
    lines = diff.replace("\r\n", "␍\n").rstrip("\n").split("\n")
    return Text("\n").join(plain_text(line, _DIFF_STYLES.get(line[:1], "")) for line in lines)


def one_line(text: str) -> str:
    return " ".join(text[:500].split())


def readable(output: str) -> str:
    """A command's output without its escape sequences, and with only the last state of a line that it redrew."""
    lines = _ESCAPE_SEQUENCE.sub("", _TO_FIRST_COLUMN.sub("\r", output)).split("\n")
    return "\n".join(_after_backspaces(line.rstrip("\r").rpartition("\r")[2]) for line in lines)


def _after_backspaces(line: str) -> str:
    shown, *rest = line.split("\b")
    for part in rest:
        shown = shown[:-1] + part
    return shown
