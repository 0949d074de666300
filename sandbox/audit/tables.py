"""Print rows as text, CSV or JSON, escaped against terminal escape injection and CSV injection."""

import csv
import json
import shlex
import sys
from collections.abc import Callable, Collection, Iterable, Sequence

from sandbox.audit import render, times
from sandbox.audit.reader import Event, as_strings, text
from sandbox.util.text import printable

COLUMNS = (
    *("time", "run", "seq", "type", "verdict", "protocol", "method", "host", "port", "path", "tunnelled"),
    *("rule", "reason", "count", "address", "status", "sent", "received", "duration", "error", "secrets"),
    *("call", "tool", "detail"),
)


def csv_field(value: object) -> str:
    """Escape a field against CSV injection, so that no spreadsheet evaluates it as a formula."""
    if value is None or type(value) is int:
        return "" if value is None else str(value)
    field = printable(text(value))
    # Where the list separator is a semicolon, a spreadsheet starts a new cell at each one, quoted or not.
    if ";" in field:
        return ";".join(map(_escape_formula, field.split(";")))
    return _escape_formula(field)


def _escape_formula(field: str) -> str:
    formula = field.lstrip(' "').startswith(("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20"))
    return "'" + field if formula else field


def csv_writer(columns: Sequence[str]) -> Callable[[Event], None]:
    """Print the header, and return the function that prints a row."""
    writer = csv.writer(sys.stdout)
    writer.writerow(columns)
    return lambda row: writer.writerow([csv_field(row[name]) if name in row else "" for name in columns])


def flatten(event: Event) -> Event:
    """Flatten an event into the CSV columns."""
    if event["type"] in ("network", "outcome"):
        return event | {"secrets": shlex.join(as_strings(event.get("secrets")))}
    return event | {"detail": render.describe(event)}


def line(event: Event) -> str:
    """Format an event as one line for a terminal."""
    return printable(
        f"{times.local(event['time'])}  {event['run']}  {render.label(event):<11}  {render.describe(event)}"
    )


def print_json(rows: Iterable[Event]) -> None:
    sys.stdout.writelines(json.dumps(row, separators=(",", ":")) + "\n" for row in rows)


def print_aligned(
    header: Sequence[str], rows: Callable[[], Iterable[Sequence[str]]], right: Collection[str] = ()
) -> None:
    """Print plain columns, for `grep` and `cut`. `rows` is called twice, so that no row is kept in memory."""
    widths = [len(name) for name in header]
    for row in rows():
        widths = list(map(max, widths, map(len, row)))
    layout = "  ".join(
        f"{{:{'>' if name in right else '<'}{min(width, 60)}}}"
        for name, width in zip(header, widths, strict=True)
    )
    print(layout.format(*header).upper().rstrip())
    sys.stdout.writelines(printable(layout.format(*row).rstrip()) + "\n" for row in rows())
