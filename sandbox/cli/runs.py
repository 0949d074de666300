"""`sandbox runs`: list runs and their held changes."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sandbox.audit import reader, render, run_state, sources, tables, times
from sandbox.audit.reader import Event, as_strings, text
from sandbox.cli.records import Since, Until, one_of, period
from sandbox.policy.units import show_size
from sandbox.util.text import pluralize, say

_SHOWN = 50
_COLUMNS = (
    "run",
    "started",
    "status",
    "exit_code",
    "duration",
    "held",
    "user",
    "machine",
    "workspace",
    "command",
)


def command(
    folder: Annotated[str | None, Argument(metavar="[FOLDER]", help="Records copied from elsewhere.")] = None,
    format: Annotated[str, Option("--format", metavar="NAME", help="table, json or csv.")] = "table",
    since: Since = None,
    until: Until = None,
    show_all: Annotated[
        bool, Option("--all", help=f"Show more than the latest {_SHOWN} in the table.")
    ] = False,
) -> None:
    """List runs, the latest last, with the size of the changes that each still holds."""
    format = one_of("--format", format, ("table", "json", "csv"))
    span = period(since, until)
    found = [
        source
        for source in sources.in_order(sources.paths(folder, Path()))
        if span.matches({"time": source.started})
    ]
    if format == "json":
        tables.print_json(map(_row, found))
    elif format == "csv":
        write_row = tables.csv_writer(_COLUMNS)
        for row in map(_row, found):
            write_row(row | {"command": shlex.join(row["command"])})
    elif not found:
        say("no runs in that time" if since or until else "nothing has run yet; try `sandbox exec -- ls`")
    else:
        recent = 0 if show_all or since or until else len(found) - _SHOWN
        # Runs that are live or hold changes need attention, so they are listed however old they are.
        rows = [
            _table_cells(_row(source))
            for number, source in enumerate(found)
            if number >= recent or _held_bytes(source) is not None or run_state.is_live(source.path.stem)
        ]
        header = ("run", "started", "status", "took", "held", "workspace", "command")
        tables.print_aligned(header, lambda: rows, right=("took", "held"))
        if len(rows) < len(found):
            say(f"{pluralize(len(found) - len(rows), 'older run')} left out; --all shows them")


def _held_bytes(source: sources.Source) -> int | None:
    from sandbox.review.size import held_size

    return held_size(source.path.stem) if sources.is_own(source.path) else None


def _row(source: sources.Source) -> Event:
    own = sources.is_own(source.path)
    live = own and run_state.is_live(source.path.stem)  # Checked first, as the run may end meanwhile.
    start = reader.parse(reader.first_line(source.path)) or {}
    end = reader.last_event(source.path) or {}
    if end.get("type") == "end":
        status = render.ending(end)
    else:
        end = {}
        status = (
            "running" if live else "interrupted" if run_state.was_opened(source.path.stem) else "unsealed"
        )
    return {
        "run": source.run,
        "started": source.started,
        "status": status,
        "exit_code": end.get("exit_code"),
        "duration": end.get("duration"),
        "held": None if live else _held_bytes(source),
        **{name: text(start.get(name)) for name in ("user", "machine", "workspace")},
        "command": as_strings(start.get("command")),
    }


def _table_cells(row: Event) -> list[str]:
    command = shlex.join(row["command"])
    return [
        row["run"],
        times.local(row["started"]),
        row["status"],
        "-" if row["duration"] is None else render.duration(row["duration"]),
        "-" if row["held"] is None else show_size(row["held"]),
        row["workspace"],
        command if len(command) <= 80 else command[:77] + "...",
    ]
