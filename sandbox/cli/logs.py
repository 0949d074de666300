"""`sandbox logs`: search the audit logs."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from sandbox.audit import sources, tables, times
from sandbox.audit.query import TYPES, LineFilter, Query, RowFilter
from sandbox.audit.reader import Event
from sandbox.audit.summary import Summary
from sandbox.audit.tail import Events, LogScanner
from sandbox.cli.options import Many, Workspace
from sandbox.cli.records import Run, Since, Until, one_of, period
from sandbox.policy.rules import parse_rule
from sandbox.policy.units import show_size
from sandbox.util.errors import SandboxError

_VERDICTS = {"allowed": "allow", "denied": "deny", "blocked": "deny"}


def command(
    run: Run = None,
    format: Annotated[str, Option("--format", metavar="NAME", help="table, json, csv or ocsf.")] = "table",
    host: Annotated[
        Many, Option("--host", metavar="HOST", help="A name, *.example.com or HOST:PORT.")
    ] = None,
    verdict: Annotated[Many, Option(metavar="WORD", help="allow or deny.")] = None,
    method: Annotated[Many, Option(metavar="NAME", help="An HTTP method.")] = None,
    type: Annotated[Many, Option(metavar="NAME", help=f"{', '.join(TYPES)}.")] = None,
    since: Since = None,
    until: Until = None,
    follow: Annotated[bool, Option("-f", "--follow", help="Show new events as they are written.")] = False,
    summary: Annotated[bool, Option("--summary", help="Add up requests and bytes by host.")] = False,
    by: Annotated[str | None, Option(metavar="NAME", help="Add up by host, call (tool call) or run.")] = None,
    workspace: Workspace = ".",
) -> int:
    """Search the records (audit logs). Filters can be repeated, or take lists with commas.

    Exits with 1 if it had to pass over damaged lines.
    """
    format = one_of("--format", format, ("table", "json", "csv", "ocsf"))
    query = replace(
        period(since, until),
        hosts=tuple(map(_parse_host, _split_values("--host", host))),
        verdicts=frozenset(
            one_of("--verdict", _VERDICTS.get(word.lower(), word), ("allow", "deny"))
            for word in _split_values("--verdict", verdict)
        ),
        methods=frozenset(word.upper() for word in _split_values("--method", method)),
        types=frozenset(
            one_of("--type", word.replace("-", "_"), TYPES) for word in _split_values("--type", type)
        ),
    )

    def find() -> list[Path]:
        return sources.paths(run, Path(workspace))

    if summary or by:
        if follow or format == "ocsf" or query.types - {"network", "outcome"}:
            raise SandboxError("--summary adds up past requests: drop --follow, --type and --format ocsf")
        totals = Summary(query, one_of("--by", by or "host", ("host", "call", "run")))
        search = LogScanner(find, lambda: totals.add)
        search.once()
        _print_summary(totals, format)
        return int(search.damaged)
    files = find()  # A wrong name is an error before any header is printed.
    forever = follow and (run is None or (files[0].is_relative_to(run) and files[0] != Path(run)))
    search = LogScanner(find if forever else lambda: files, _printer(query, format))
    if follow:
        search.follow(forever=forever)
    else:
        search.once()
    return int(search.damaged)


def _split_values(option: str, values: Many) -> list[str]:
    words = [word for value in values or () for word in re.split(r"[,\s]+", value) if word]
    if values and not words:
        raise SandboxError(f"{option} is empty")
    return words


def _parse_host(text: str) -> tuple[str, int | None]:
    try:
        rule = parse_rule(text)
    except ValueError:
        return text.lower(), None  # A glob, or a name that was refused for being malformed.
    return rule.host.strip("[]"), rule.port


def _printer(query: Query, format: str) -> Callable[[], Callable[[Events], None]]:
    write = sys.stdout.write

    def json_lines() -> Callable[[Events], None]:
        lines = LineFilter(query)

        def show(events: Events) -> None:
            for event, line in lines.select(events):
                # A copied log may hold raw characters that a terminal would obey. Re-encoding escapes them.
                plain = line.isascii() and b"\r" not in line and b"\x7f" not in line
                write((line.decode("latin-1") if plain else json.dumps(event, separators=(",", ":"))) + "\n")

        return show

    def ocsf_lines() -> Callable[[Events], None]:
        from sandbox.audit.ocsf import Exporter

        rows, exporter = RowFilter(query), Exporter()
        return lambda events: tables.print_json(exporter.export(rows.select(exporter.track_start(events))))

    def table() -> Callable[[Events], None]:
        rows = RowFilter(query)
        return lambda events: sys.stdout.writelines(tables.line(row) + "\n" for row in rows.select(events))

    if format != "csv":
        return {"json": json_lines, "ocsf": ocsf_lines, "table": table}[format]
    write_row = tables.csv_writer(tables.COLUMNS)

    def csv_rows() -> Callable[[Events], None]:
        rows = RowFilter(query)

        def show(events: Events) -> None:
            for row in rows.select(events):
                write_row(tables.flatten(row))

        return show

    return csv_rows


def _print_summary(totals: Summary, format: str) -> None:
    if format == "json":
        tables.print_json(totals.rows())
    elif format == "csv":
        write_row = tables.csv_writer(totals.columns)
        for row in totals.rows():
            write_row(row)
    else:
        header = [name.replace("_", " ") for name in totals.columns]
        numbers = ("requests", "blocked", "sent", "received")
        tables.print_aligned(
            header, lambda: (list(_summary_cells(row)) for row in totals.rows()), right=numbers
        )


def _summary_cells(row: Event) -> Iterator[str]:
    for name, value in row.items():
        if name in ("sent", "received"):
            yield show_size(value)
        elif name.endswith("_seen"):
            yield times.local(value)
        else:
            yield f"{value:,}" if isinstance(value, int) else value or "-"
