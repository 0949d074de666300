"""Build the report, one self-contained HTML page.

Events are untrusted. To prevent XSS they are embedded as JSON, the page's script shows them only as text,
and the Content Security Policy allows only that script and the style sheet, by their hashes.
"""

import base64
import hashlib
import json
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.resources import files
from string import Template

from sandbox.audit import chain, render, times
from sandbox.audit.query import Query, RowFilter
from sandbox.audit.reader import Event, Reader, as_int, as_strings, parse, text
from sandbox.audit.sources import Source
from sandbox.util.errors import SandboxError
from sandbox.util.text import printable

MAX_ROWS = 500_000  # A browser copes with this many.
_MAX_TEXT_CHARS = 2000
_encode = json.JSONEncoder(separators=(",", ":")).encode


def page(sources: Sequence[Source], history: Sequence[Source], period: Query) -> Iterator[str]:
    """Yield the page for `sources` in chunks. `history` is searched for hosts that were seen before."""
    template, style, script = (
        (files("sandbox.audit") / "page" / name).read_text("utf-8")
        for name in ("page.html", "page.css", "page.js")
    )
    head, tail = (
        Template(part).substitute(
            style=style, script=script, style_hash=_csp_hash(style), script_hash=_csp_hash(script)
        )
        for part in template.split("$data")
    )
    yield head + '{"rows":['
    runs: list[Event] = []
    hosts: set[str] = set()
    count = 0
    for source in sources:
        count_before = count
        for event in RowFilter(period).select(Reader(source.path).events()):
            if count == MAX_ROWS:
                raise SandboxError(f"a report holds at most {MAX_ROWS:,} events: name a run, or use --since")
            row = _row(event, len(runs))
            hosts.add(row.get("host", ""))
            yield ("," if count else "") + _embed_json(row)
            count += 1
        if count > count_before:
            finding = chain.check(source.path)
            runs.append(asdict(finding) | _describe_run(source) | {"detail": _display_text(finding.detail)})
    started = max(period.since, sources[0].started) if sources else ""
    yield f'],"runs":{_embed_json(runs)},"before":{_embed_json(_seen_before(history, started, hosts))}}}{tail}'


def _csp_hash(source: str) -> str:
    return base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _embed_json(value: object) -> str:
    # Prevent HTML injection: without "<", the data cannot close the script element that holds it.
    return _encode(value).replace("<", "\\u003c")


def _display_text(value: object) -> str:
    """Truncate a field, and escape its control and bidirectional characters."""
    full_text = text(value)
    return printable(full_text[:_MAX_TEXT_CHARS]) + ("…" if len(full_text) > _MAX_TEXT_CHARS else "")


def _describe_run(source: Source) -> Event:
    start, _ = next(Reader(source.path).events(), (Event(), b""))
    return {
        "id": _display_text(source.run),
        "time": times.milliseconds(source.started),
        "who": _display_text(f"{text(start.get('user'))}@{text(start.get('machine'))}"),
        "command": _display_text(shlex.join(as_strings(start.get("command")))),
    }


def _row(event: Event, run: int) -> Event:
    row: Event = {
        name: _display_text(event[name])
        for name in ("type", "verdict", "call", "turn", "agent")
        if name in event
    }
    row["text"] = _display_text(render.describe(event))
    if event["type"] in ("network", "outcome"):
        allowed = event.get("verdict") == "allow"
        row |= {"host": _display_text(event.get("host")), "target": _display_text(render.target(event))}
        row |= {name: as_int(event.get(name)) for name in ("sent", "received")}
        if event["type"] == "network" and not (allowed and event.get("protocol") == "dns"):
            row["count"] = as_int(event.get("count"), 1)
        if not allowed:
            row |= {name: _display_text(event.get(name)) for name in ("reason", "fix")}
    elif event["type"] == "tool":
        row["target"] = _display_text(f"{text(event.get('tool'))} {text(event.get('summary'))}")
    row |= {
        name: list(map(_display_text, as_strings(event.get(name))))
        for name in ("secrets", "changed")
        if name in event
    }
    row["failed"] = event.get("ok") is False
    kept = {name: value for name, value in row.items() if value}
    return {"time": times.milliseconds(event["time"]), "run": run, **kept}


def _seen_before(history: Sequence[Source], started: str, hosts: set[str]) -> Event:
    """Find which of `hosts` were reached or refused before the timestamp `began`."""
    earlier = [source for source in history if source.started < started]
    reached: set[str] = set()
    refused: set[str] = set()
    for source in earlier:
        for line in Reader(source.path).lines():
            event = parse(line) if b'"network"' in line else None
            if event and event["time"] < started and (host := _display_text(event.get("host"))) in hosts:
                (reached if event.get("verdict") == "allow" else refused).add(host)
    return {"runs": len(earlier), "reached": sorted(reached), "refused": sorted(refused)}
