"""The arguments shared by the commands that read audit logs."""

from collections.abc import Collection
from typing import Annotated

from typer import Argument, Option

from sandbox.audit import times
from sandbox.audit.query import Query
from sandbox.audit.runs import complete_run
from sandbox.util.errors import SandboxError

Run = Annotated[
    str | None,
    Argument(
        metavar="[RUN]",
        autocompletion=complete_run,
        help="A sandbox's name, a run id or prefix, `last`, or a file or folder of records. Default: all.",
    ),
]
Since = Annotated[str | None, Option(metavar="TIME", help="From then on: 2h, monday, 2026-03-14.")]
Until = Annotated[str | None, Option(metavar="TIME", help="Up to and including then.")]


def period(since: str | None, until: str | None) -> Query:
    first = "" if since is None else times.parse(since, "--since")
    last = "" if until is None else times.parse(until, "--until", end=True)
    if last and first > last:
        raise SandboxError(f"--since ({times.local(first)}) is later than --until ({times.local(last)})")
    return Query(since=first, until=last)


def one_of(option: str, text: str, choices: Collection[str]) -> str:
    if (word := text.strip().lower()) not in choices:
        raise SandboxError(f"{option} takes one of {', '.join(choices)}; not {text!r}")
    return word
