"""The arguments shared by the commands that read audit logs."""

import inspect
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from sandbox.audit import runs, sources, times
from sandbox.audit.query import Query
from sandbox.cli.options import Many
from sandbox.cli.parameters import with_signature
from sandbox.util import progress
from sandbox.util.errors import SandboxError

if TYPE_CHECKING:
    from sandbox.audit.alerts import Alert
    from sandbox.audit.index.search import LogSearch

Run = Annotated[
    str | None,
    Argument(
        metavar="[RUN]",
        autocompletion=runs.complete_run,
        help="A sandbox's name, a run id or prefix, `last`, or a file or folder of records. Default: all.",
    ),
]
Keys = Annotated[Many, Option("--key", metavar="FILE", help="Trust these public keys in place of your own.")]


def _parse_filters(
    since: Annotated[str | None, Option(metavar="TIME", help="From then on: 2h, monday, 2026-03-14.")] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="Up to and including then.")] = None,
    user: Annotated[Many, Option(metavar="NAME", help="Only this user's runs; globs work.")] = None,
    machine: Annotated[Many, Option(metavar="NAME", help="Only this machine's runs.")] = None,
    label: Annotated[Many, Option(metavar="KEY[=VALUE]", help="Only runs with this label.")] = None,
    program: Annotated[Many, Option(metavar="NAME", help="Only this program, by its name or path.")] = None,
    secret: Annotated[Many, Option(metavar="VARIABLE", help="Only requests with this secret.")] = None,
) -> Query:
    def globs(option: str, values: Many) -> tuple[str, ...]:
        return tuple(word.lower() for word in split_values(option, values, ","))

    labels = [text.lower().partition("=") for text in label or ()]
    if not all(key.strip() for key, _, _ in labels):
        raise SandboxError("--label takes KEY=VALUE, or KEY for any value")
    return replace(
        period(since, until),
        users=globs("--user", user),
        machines=globs("--machine", machine),
        programs=globs("--program", program),
        secrets=globs("--secret", secret),
        labels=tuple((key.strip(), value.strip() if equals else "*") for key, equals, value in labels),
    )


def with_filters[T](command: Callable[..., T]) -> Callable[..., T]:
    """Replace a command's `Query` parameter with the shared filters, and pass it their parsed form."""
    shared, declared = inspect.signature(_parse_filters).parameters, inspect.signature(command).parameters
    own = [declared[name] for name in declared if name != "query"]

    def wrapper(**arguments: Any) -> T:
        return command(query=_parse_filters(**{name: arguments.pop(name) for name in shared}), **arguments)

    return with_signature(wrapper, command, [*own, *shared.values()])


@contextmanager
def searching(top: Path, query: Query, *, with_history: bool = False) -> Iterator["LogSearch"]:
    """`with_history` puts all of this user's runs in the index, if `top` is one of them."""
    from sandbox.audit.index import search, store  # DuckDB takes a while to load.

    only = top if with_history and sources.is_record(top) and sources.is_own(top) else None
    with progress.showing(), store.opened(runs.folder() if only else top) as db:
        yield search.LogSearch(db, query, only)


@contextmanager
def alerting(top: Path, query: Query, key: Many) -> Iterator[tuple["LogSearch", list["Alert"]]]:
    """Without `--key`, only this user's own records are expected to have this user's key."""
    from sandbox.audit import alerts, completeness
    from sandbox.audit.keys import TrustedKeys

    is_own = top == runs.folder() or sources.is_own(top)
    trusted = TrustedKeys.load(key) if key or is_own else None
    ledgers = completeness.read_ledgers(runs.folder() if is_own else top)
    with searching(top, query, with_history=True) as search:
        yield search, alerts.find(search, ledgers, trusted, is_whole=is_own or not sources.is_record(top))


def period(since: str | None, until: str | None) -> Query:
    first = "" if since is None else times.parse(since, "--since")
    last = "" if until is None else times.parse(until, "--until", end=True)
    if last and first > last:
        raise SandboxError(f"--since ({times.local(first)}) is later than --until ({times.local(last)})")
    return Query(since=first, until=last)


def split_values(option: str, values: Many, separator: str = r"[,\s]") -> list[str]:
    words = [word.strip() for value in values or () for word in re.split(separator, value) if word.strip()]
    if values and not words:
        raise SandboxError(f"{option} is empty")
    return words


def one_of(option: str, text: str, choices: Collection[str]) -> str:
    if (word := text.strip().lower()) not in choices:
        raise SandboxError(f"{option} takes one of {', '.join(choices)}; not {text!r}")
    return word


def group(text: str, choices: Collection[str]) -> str:
    """The value of `--by`."""
    name, _, key = text.lower().partition(":")
    return f"label:{key.strip()}" if name.strip() == "label" else one_of("--by", text, choices)
