"""Answer a `Query` from the index: which runs and lines match, and their totals."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import duckdb

from sandbox.audit import reader, run_state, sources
from sandbox.audit.index import store
from sandbox.audit.index.rows import decode_path
from sandbox.audit.index.store import LISTED, Database
from sandbox.audit.query import Query, any_matches
from sandbox.audit.reader import Event
from sandbox.audit.sources import Source
from sandbox.util.errors import SandboxError
from sandbox.util.text import pluralize, printable, say

_NUMBERS = ("requests", "blocked", "sent", "received")
_TOTALS = """
    sum(requests) AS requests, coalesce(sum(requests) FILTER (verdict != 'allow'), 0) AS blocked,
    sum(sent) AS sent, sum(received) AS received, min(time) AS first_seen, max(time) AS last_seen
"""
_SUMS = ", ".join(f"coalesce(sum({name}), 0) AS {name}" for name in _NUMBERS)
_SECRET_COLUMNS = ("secrets", "misused", "misused_in_body")
_SECRETS = f"list_distinct(regexp_extract_all(concat_ws(' ', {', '.join(_SECRET_COLUMNS)}), '[^ ]+'))"


class Match(NamedTuple):
    """A log that has matching events."""

    source: Source
    lines: str | None  # The numbers of the lines that may match, with commas, or None for all.

    def events(self) -> Iterator[tuple[Event, bytes]]:
        """They are read from the file, and the caller filters them again. The first is always among them."""
        if self.lines is None:
            yield from self.source.reader().events()
            return
        wanted = {0, *map(int, self.lines.split(","))}
        for number, line in zip(range(max(wanted) + 1), self.source.reader().lines(), strict=False):
            if number in wanted and (event := reader.parse(line)):
                yield event, line


class Damage(NamedTuple):
    problem: str
    is_loss: bool  # Whether events may have been passed over.


class LogSearch:
    """`chosen` is a table of the runs that the query's filters on runs leave. `only` narrows that to one log."""

    def __init__(self, db: Database, query: Query, only: Path | None = None) -> None:
        self.db, self.query, self._sets = db, query, 0
        self.of_runs = " AND ".join(("true", *self._run_conditions(only)))
        db.execute(f"CREATE OR REPLACE TEMP VIEW chosen AS FROM runs WHERE {self.of_runs}")
        self.of_requests = " AND ".join(("true", *self._request_conditions()))

    def rows(self, sql: str, *parameters: object) -> list[tuple[Any, ...]]:
        """Not every operator can spill to disk. Taking more memory is better than giving no answer."""
        for doublings in range(1, 5):
            with suppress(duckdb.OutOfMemoryException):
                return self.db.execute(sql, parameters).fetchall()
            self.db.execute(f"SET memory_limit = '{store.MEMORY_MIB << doublings}MiB'")
        return self.db.execute(sql, parameters).fetchall()

    def in_period(self, first: str = "time", last: str = "") -> str:
        """A condition on a time, or on a span from `first` to `last`. The bounds are timestamps of our own making."""
        since, until = self.query.since, self.query.until
        return " AND ".join(
            (
                "true",
                *[f"{last or first} >= '{since}'"] * bool(since),
                *[f"{first} <= '{until}'"] * bool(until),
            )
        )

    def _among(self, table: str, value: str, test: Callable[[str], object]) -> str:
        """A condition that holds where `test` does. So a filter means the same here as it does on an event."""
        found = [each for (each,) in self.rows(f"SELECT DISTINCT {value} FROM {table}") if test(each)]
        self._sets += 1
        self.db.execute(f"CREATE OR REPLACE TEMP TABLE set{self._sets} AS {LISTED}", [json.dumps(found)])
        return f"{value} IN (FROM set{self._sets})"

    def _run_conditions(self, only: Path | None) -> Iterator[str]:
        query = self.query
        if query.users:
            yield self._among("logs", "user", lambda user: any_matches(query.users, user))
        if query.machines:
            yield self._among("logs", "machine", lambda name: any_matches(query.machines, name))
        if query.labels:
            yield self._among("logs", "labels", lambda text: query.matches_labels(json.loads(text)))
        if only:
            yield self._among("logs", "path", lambda path: path.endswith(f"/{only.name}"))

    def _request_conditions(self) -> Iterator[str]:
        query = self.query
        if query.verdicts:
            yield self._among("events", "verdict", query.verdicts.__contains__)
        if query.observed:
            yield "mark = 'observed'"
        if query.methods:
            yield self._among("events", "method", lambda method: method.upper() in query.methods)
        if query.programs:
            by_path = self._among("events", "program", lambda exe: query.matches_program(exe, ""))
            yield f"({by_path} OR {self._among('events', 'name', lambda name: query.matches_program('', name))})"
        if query.secrets:
            either = (
                self._among("events", column, lambda names: any_matches(query.secrets, *names.split()))
                for column in _SECRET_COLUMNS
            )
            yield f"({' OR '.join(either)})"
        if query.hosts:
            choices = []
            for port in {port for _, port in query.hosts}:
                on_port = replace(query, hosts=tuple(each for each in query.hosts if each[1] == port))
                choices.append(
                    self._among("events", "host", on_port.ports_for) + f" AND port = {port}" * bool(port)
                )
            yield f"({' OR '.join(choices)})"

    def sources(self, rows: list[tuple[Any, ...]]) -> list[Source]:
        """For rows that begin with a log's path, stamp and run."""
        pieces = store.pieces_of(self.db, (run for _, stamp, run, *_ in rows if not stamp))
        return [
            Source(decode_path(path)) if stamp else Source(pieces[run][0][0], run, pieces[run])
            for path, stamp, run, *_ in rows
        ]

    def matches(self) -> list[Match]:
        """In the order in which the runs started."""
        query, lines, join = self.query, "NULL", ""
        # An outcome has no row, and it is judged by its own time unless its request is filtered.
        if query.filters_requests or (query.types and "outcome" not in query.types):
            types = query.row_types
            of_type = self._among("events", "type", types.__contains__) if types else "true"
            lines = "if(is_intact, lines, NULL)"
            join = f"""JOIN (
                SELECT log, string_agg(concat_ws(',', seq, outcome_seq), ',') AS lines FROM events
                WHERE {self.of_requests} AND {of_type} AND {self.in_period()} GROUP BY log
            ) ON log = id"""
        rows = self.rows(f"""
            SELECT path, stamp, run, {lines} FROM chosen {join}
            WHERE NOT is_intact OR {self.in_period("started", "last_time")} ORDER BY started, run
        """)
        return [Match(source, row[3]) for source, row in zip(self.sources(rows), rows, strict=True)]

    def _listed_runs(self) -> str:
        """The runs that started in the period and, with a filter on requests, made such a request."""
        having = (
            f"id IN (SELECT log FROM events WHERE {self.of_requests})"
            if self.query.filters_requests
            else "true"
        )
        return f"(FROM chosen WHERE {self.in_period('started')} AND {having})"

    def count_runs(self) -> int:
        return int(self.rows(f"SELECT count(*) FROM {self._listed_runs()}")[0][0])

    def runs(self, latest: int | None = None, also: list[str] | None = None) -> list[tuple[Any, ...]]:
        """All, or the `latest` few and those whose ids are in `also`."""
        return self.rows(
            f"""SELECT run, started, ending, user, machine, workspace, command, labels, if(stamp = '', '', path)
            FROM {self._listed_runs()}
            QUALIFY row_number() OVER (ORDER BY started DESC, run DESC) <= ? OR run IN {LISTED}
            ORDER BY started, run""",
            1 << 62 if latest is None else latest,
            json.dumps(also or []),
        )

    def totals(self, by: str, *, of_runs: bool = False) -> tuple[list[str], list[tuple[Any, ...]]]:
        """The names of the columns, and a row for each group, with the most bytes sent first.

        `by` is one of `query.GROUPS`, or `label:KEY`. `of_runs` counts the runs too, even those with no request.
        """
        by, _, label = by.partition(":")
        runs = self._listed_runs() if of_runs else "chosen"
        requests = f"""(
            FROM events WHERE type = 'network' AND requests IS NOT NULL AND {self.of_requests}
            AND {"true" if of_runs else self.in_period()} AND log IN (SELECT id FROM {runs})
        )"""
        counts = "count(DISTINCT log) AS runs, " * of_runs
        if by in ("host", "program"):
            sql = f"SELECT {by}, {counts} {_TOTALS} FROM {requests} GROUP BY 1"
        elif by == "secret":
            has_any = " OR ".join(f"{column} != ''" for column in _SECRET_COLUMNS)
            named = f"(SELECT unnest({_SECRETS}) AS secret, * FROM {requests} WHERE {has_any})"
            sql = f"SELECT secret, {counts} {_TOTALS} FROM {named} GROUP BY 1"
        elif by in ("run", "call"):
            call = "call" if by == "call" else "''"
            sql = f"""
                SELECT run, {"call, " * (by == "call")} {", ".join(_NUMBERS)}, first_seen, last_seen,
                    if(call = '', title, coalesce(what, '')) AS what
                FROM (SELECT log, {call} AS call, {_TOTALS} FROM {requests} GROUP BY ALL) JOIN {runs} ON id = log
                LEFT JOIN (SELECT log, call, arg_min(what, seq) AS what FROM events WHERE type = 'tool' GROUP BY ALL)
                    USING (log, call)"""
        else:
            times = "min(started) AS first_run, max(started) AS last_run"
            sql = f"""
                SELECT {by}, {"count(*) AS runs, " * of_runs} {_SUMS},
                    {times if of_runs else "min(first_seen) AS first_seen, max(last_seen) AS last_seen"}
                FROM (SELECT *, {self._label_column(label) if by == "label" else "0"} FROM {runs})
                {"LEFT " * of_runs} JOIN (SELECT log, {_TOTALS} FROM {requests} GROUP BY log) ON id = log GROUP BY 1"""
        rows = self.rows(f"FROM ({sql}) ORDER BY {'runs DESC, ' * of_runs} sent DESC, requests DESC, 1")
        return [column[0] for column in self.db.description], rows

    def _label_column(self, key: str) -> str:
        """A run counts once for each of its labels, or with a `key` for that label. One with none counts under ""."""
        self.db.execute("SET VARIABLE label_key = ?", [printable(key)])
        labels = """list_transform(
            list_filter(
                map_entries(from_json(labels, '"MAP(VARCHAR, VARCHAR)"')),
                lambda entry: getvariable('label_key') IN ('', lower(entry.key))
            ),
            lambda entry: entry.key || '=' || entry.value
        )"""
        return f"unnest(coalesce(nullif({labels}, []), [''])) AS label"

    def needs(self, logs: Iterable[int]) -> Iterator[tuple[Any, ...]]:
        """For `learn`: the logs, count and user of each kind of event, then the fields of a `suggest.Need`.

        Left out are our own requests, what the system policy refused, and requests with a misused placeholder.
        """
        self.db.execute(
            f"""SELECT list(DISTINCT log), sum(requests), if(type = 'file', user, ''), fix,
                if(verdict = 'allow', rule, ''), if(verdict = 'allow', protocol, ''), host, port,
                if(mark = 'observed', method, ''), if(mark = 'observed', event_path, ''),
                if(type = 'file', workspace, '')
            FROM (
                SELECT * RENAME (path AS event_path) FROM events
                WHERE requests IS NOT NULL AND mark IN ('', 'observed') AND misused = ''
                    AND (misused_in_body = '' OR secrets != '') AND {self.of_requests} AND {self.in_period()}
                    AND log IN (SELECT unnest(from_json(?, '["BIGINT"]')))
            ) JOIN logs ON id = log GROUP BY ALL""",
            [json.dumps(list(logs))],
        )
        while rows := self.db.fetchmany(100):
            yield from rows

    def seen_before(self, time: str) -> Event:
        """How many runs started before `time`, and the hosts that had been reached or refused by then."""
        hosts = self.rows(
            "SELECT DISTINCT host, verdict = 'allow' FROM events WHERE type = 'network' AND time < ?", time
        )
        return {
            "runs": self.rows("SELECT count(*) FROM runs WHERE started < ?", time)[0][0],
            "reached": [host for host, is_reached in hosts if is_reached],
            "refused": [host for host, is_reached in hosts if not is_reached],
        }

    def damage(self) -> list[Damage]:
        """The files of which something was passed over, whatever the query."""
        found = []
        for stored, events, is_torn, damaged, problem in self.rows("""
            SELECT path, events, is_torn, damaged, problem FROM logs
            WHERE problem != '' OR (stamp != '' AND (events = 0 OR is_torn OR damaged > 0))
            UNION ALL
            SELECT path, (SELECT count(*) FROM pieces WHERE pieces.path = streams.path), false, damaged, problem
            FROM streams WHERE damaged > 0 OR problem != ''
            ORDER BY path
        """):
            path = shown(decode_path(stored))
            if problem:
                found.append(Damage(problem if stored in problem else f"{path}: {problem}", True))
            elif damaged and events:
                found.append(Damage(f"passed over {pluralize(damaged, 'damaged line')} in {path}", True))
            elif damaged:
                expected = "it is not a record: expected UTF-8 text with one JSON event a line"
                found.append(Damage(f"passed over {path}: {expected}", True))
            elif not (sources.is_own(path) and run_state.is_live(path.stem)):
                state = "ends in the middle of a line" if is_torn else "is empty"
                found.append(Damage(f"{path} {state}: its run was killed, or it was cut", False))
        return found

    def name_damage(self) -> bool:
        """Say what was passed over, and return whether events may be missing. Raises if nothing could be read."""
        found = self.damage()
        if found and found[0].is_loss and not self.rows("FROM runs LIMIT 1"):
            raise SandboxError(found[0].problem)
        for each in found:
            say(each.problem)
        return any(each.is_loss for each in found)


def shown(path: Path) -> Path:
    """Relative, if it is below the working folder."""
    return (
        path.relative_to(cwd)
        if path.is_relative_to(cwd := os.getcwd()) and not sources.is_own(path)
        else path
    )
