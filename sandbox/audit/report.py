"""One self-contained HTML page. Events go in as data, and the page's script only ever shows them as text."""

import base64
import hashlib
import json
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.resources import files
from string import Template

from sandbox.audit import chain, render, times
from sandbox.audit.query import Query, Rows
from sandbox.audit.reader import Event, Reader, parse, text, texts, whole
from sandbox.audit.sources import Source
from sandbox.util.errors import SandboxError
from sandbox.util.text import printable

MOST_ROWS = 500_000  # A browser copes with this many.
_LONGEST_TEXT = 2000
_encode = json.JSONEncoder(separators=(",", ":")).encode


def page(chosen: Sequence[Source], history: Sequence[Source], period: Query) -> Iterator[str]:
    """The page, piece by piece. `history` says which hosts have been seen before."""
    template, style, script = (
        (files("sandbox.audit") / "page" / name).read_text("utf-8")
        for name in ("page.html", "page.css", "page.js")
    )
    head, tail = (
        Template(part).substitute(
            style=style, script=script, style_hash=_hash(style), script_hash=_hash(script)
        )
        for part in template.split("$data")
    )
    yield head + '{"rows":['
    runs: list[Event] = []
    hosts: set[str] = set()
    count = 0
    for source in chosen:
        before = count
        for event in Rows(period).choose(Reader(source.path).events()):
            if count == MOST_ROWS:
                raise SandboxError(f"a report holds at most {MOST_ROWS:,} events: name a run, or use --since")
            row = _row(event, len(runs))
            hosts.add(row.get("host", ""))
            yield ("," if count else "") + _data(row)
            count += 1
        if count > before:
            finding = chain.check(source.path)
            runs.append(asdict(finding) | _about(source) | {"detail": _shown(finding.detail)})
    began = max(period.since, chosen[0].began) if chosen else ""
    yield f'],"runs":{_data(runs)},"before":{_data(_seen_before(history, began, hosts))}}}{tail}'


def _hash(source: str) -> str:
    return base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _data(value: object) -> str:
    # With no "<" in it, nothing in the data can end the element that holds it.
    return _encode(value).replace("<", "\\u003c")


def _shown(value: object) -> str:
    whole_text = text(value)
    return printable(whole_text[:_LONGEST_TEXT]) + ("…" if len(whole_text) > _LONGEST_TEXT else "")


def _about(source: Source) -> Event:
    start, _ = next(Reader(source.path).events(), (Event(), b""))
    return {
        "id": _shown(source.run),
        "time": times.milliseconds(source.began),
        "who": _shown(f"{text(start.get('user'))}@{text(start.get('machine'))}"),
        "command": _shown(shlex.join(texts(start.get("command")))),
    }


def _row(event: Event, run: int) -> Event:
    row: Event = {
        name: _shown(event[name]) for name in ("type", "verdict", "call", "turn", "agent") if name in event
    }
    row["text"] = _shown(render.describe(event))
    if event["type"] in ("network", "outcome"):
        allowed = event.get("verdict") == "allow"
        row |= {"host": _shown(event.get("host")), "target": _shown(render.target(event))}
        row |= {name: whole(event.get(name)) for name in ("sent", "received")}
        if event["type"] == "network" and not (allowed and event.get("protocol") == "dns"):
            row["count"] = whole(event.get("count"), 1)
        if not allowed:
            row |= {name: _shown(event.get(name)) for name in ("reason", "fix")}
    elif event["type"] == "tool":
        row["target"] = _shown(f"{text(event.get('tool'))} {text(event.get('summary'))}")
    row |= {
        name: list(map(_shown, texts(event.get(name)))) for name in ("secrets", "changed") if name in event
    }
    row["failed"] = event.get("ok") is False
    kept = {name: value for name, value in row.items() if value}
    return {"time": times.milliseconds(event["time"]), "run": run, **kept}


def _seen_before(history: Sequence[Source], began: str, hosts: set[str]) -> Event:
    earlier = [source for source in history if source.began < began]
    reached: set[str] = set()
    refused: set[str] = set()
    for source in earlier:
        for line in Reader(source.path).lines():
            event = parse(line) if b'"network"' in line else None
            if event and event["time"] < began and (host := _shown(event.get("host"))) in hosts:
                (reached if event.get("verdict") == "allow" else refused).add(host)
    return {"runs": len(earlier), "reached": sorted(reached), "refused": sorted(refused)}
