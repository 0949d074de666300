"""Rows for a terminal and for a spreadsheet. In both, whatever a sandbox wrote stays text."""

import csv
import json
import shlex
import sys
from collections.abc import Callable, Collection, Iterable, Sequence

from sandbox.audit import render, times
from sandbox.audit.reader import Event, text, texts
from sandbox.util.text import printable

COLUMNS = (
    *("time", "run", "seq", "type", "verdict", "protocol", "method", "host", "port", "path", "tunnelled"),
    *("rule", "reason", "count", "address", "status", "sent", "received", "duration", "error", "secrets"),
    *("call", "tool", "detail"),
)


def cell(value: object) -> str:
    """A CSV field that no spreadsheet takes for a formula."""
    if value is None or type(value) is int:
        return "" if value is None else str(value)
    shown = printable(text(value))
    # Where the list separator is a semicolon, a spreadsheet starts a new cell at each one, quoted or not.
    if ";" in shown:
        return ";".join(map(_inert, shown.split(";")))
    return _inert(shown)


def _inert(shown: str) -> str:
    formula = shown.lstrip(' "').startswith(("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20"))
    return "'" + shown if formula else shown


def csv_writer(columns: Sequence[str]) -> Callable[[Event], None]:
    """Print the header, and give the function that prints a row."""
    writer = csv.writer(sys.stdout)
    writer.writerow(columns)
    return lambda row: writer.writerow([cell(row[name]) if name in row else "" for name in columns])


def flat(event: Event) -> Event:
    """An event with the columns that CSV has for it."""
    if event["type"] in ("network", "outcome"):
        return event | {"secrets": shlex.join(texts(event.get("secrets")))}
    return event | {"detail": render.describe(event)}


def line(event: Event) -> str:
    return printable(
        f"{times.local(event['time'])}  {event['run']}  {render.label(event):<11}  {render.describe(event)}"
    )


def print_json(rows: Iterable[Event]) -> None:
    sys.stdout.writelines(json.dumps(row, separators=(",", ":")) + "\n" for row in rows)


def print_aligned(
    header: Sequence[str], rows: Callable[[], Iterable[Sequence[str]]], right: Collection[str] = ()
) -> None:
    """Plain columns, one line a row, for `grep` and `cut`. `rows` is called twice, so none need be kept."""
    widths = [len(name) for name in header]
    for row in rows():
        widths = list(map(max, widths, map(len, row)))
    layout = "  ".join(
        f"{{:{'>' if name in right else '<'}{min(width, 60)}}}"
        for name, width in zip(header, widths, strict=True)
    )
    print(layout.format(*header).upper().rstrip())
    sys.stdout.writelines(printable(layout.format(*row).rstrip()) + "\n" for row in rows())
