"""Checking a record's chain of hashes and its seal, and saying where they break."""

import re
from codecs import BOM_UTF8
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from sandbox.audit import keys, reader, run_state, signer, sources
from sandbox.audit.reader import Event, NewerError, Reader, text, whole
from sandbox.audit.writer import FIRST_PREV, line_hash
from sandbox.util.text import pluralize

Status = Literal["sound", "running", "interrupted", "untrusted", "tampered"]
_SIGNED = re.compile(b"(.*)" + signer.FIELD + rb'([0-9a-f]{128})"}', re.DOTALL)


@dataclass(frozen=True)
class Finding:
    status: Status
    detail: str
    line: int | None = None  # Counted from 1, as editors do.


def check(path: Path, trusted: Collection[str] | None = None) -> Finding:
    """Judge one record. Without `trusted`, only this user's own key counts."""
    own = sources.is_own(path)
    # Asked before reading, since a run may end meanwhile.
    live, was_sealed = own and run_state.is_live(path.stem), own and run_state.was_sealed(path.stem)
    if was_sealed and not path.exists():
        return Finding("tampered", "the whole record has been removed, and not by `sandbox prune`")
    reader = Reader(path)
    lines = reader.lines()
    count, prev, last, last_line = 0, FIRST_PREV, Event(), b""
    for line in lines:
        if last.get("type") == "end" and _is_signed(last, last_line):
            return _tampered(count + 1, "was added after the seal")
        event = _event(line, path)
        resaved = line.endswith(b"\r") or line.startswith(BOM_UTF8)
        if not event or event.get("seq") != count or event.get("prev") != prev or resaved:
            return _explain(event, line, count + 1, prev, lines, path)
        count, prev, last, last_line = count + 1, line_hash(line), event, line
    if last and _edited(last, last_line):
        return _tampered(count, "does not match its seal: it has been edited, or the chain made anew")
    if last and re.fullmatch("[0-9a-f]{12}", path.stem) and last["run"] != path.stem:
        return Finding("tampered", f"the record of run {last['run']} has been put in its place", 1)
    if last.get("type") != "end":
        return _unsealed(path, count, bool(reader.rest), live=live, was_sealed=was_sealed)
    if reader.rest:
        return _tampered(count + 1, "was added after the seal")
    if last["key"] not in (keys.own() if trusted is None else trusted):
        hint = (
            "if it is another machine's, pass that with --key" if trusted is None else "--key names another"
        )
        return Finding("untrusted", f"it is sealed by the unknown key {last['key']}; {hint}")
    return Finding("sound", f"{pluralize(count, 'event')}, sealed by key {last['key'][:16]}")


def _event(line: bytes, path: Path) -> Event | None:
    try:
        return reader.parse(line)
    except NewerError:
        # One line that claims a newer format has been edited. If both ends do, the record is newer.
        with suppress(NewerError):
            reader.last_event(path)
            return None
        reader.parse(reader.first_line(path))
        return None


def _tampered(number: int, what: str) -> Finding:
    return Finding("tampered", f"line {number} {what}", number)


def _explain(
    event: Event | None, line: bytes, number: int, prev: str, later: Iterator[bytes], path: Path
) -> Finding:
    """Why line `number` does not follow from the line before, whose hash is `prev`."""
    if line.endswith(b"\r") or line.startswith(BOM_UTF8):
        return _tampered(number, "has a carriage return or a byte order mark: copy records byte for byte")
    if not event:
        return _tampered(number, "is not an event: it has been cut short, edited or put in")
    seq, wanted = whole(event.get("seq")), number - 1
    if event.get("prev") == prev:
        return _tampered(number, "has been edited")
    if seq < wanted:
        return _tampered(number, f"repeats the number of line {seq + 1}: one of the two has been put in")
    if seq > wanted:
        for place, other in enumerate(later, number + 1):
            if (_event(other, path) or {}).get("prev") == prev:
                return _tampered(number, f"is out of order: the line that belongs there is at line {place}")
        return Finding("tampered", f"{pluralize(seq - wanted, 'line')} removed at line {number}", number)
    # Either this line's `prev` was edited or the line before was. What vouches for this line settles it.
    following = _event(next(later, b""), path)
    intact = following.get("prev") == line_hash(line) if following else not _edited(event, line)
    return _tampered(number - 1 if intact and number > 1 else number, "has been edited")


def _edited(event: Event, line: bytes) -> bool:
    return (event["type"] == "end" or "signature" in event) and not _is_signed(event, line)


def _is_signed(end: Event, line: bytes) -> bool:
    if not (parts := _SIGNED.fullmatch(line)):
        return False
    try:
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(text(end.get("key"))))
        key.verify(bytes.fromhex(parts[2].decode()), signer.CONTEXT + parts[1] + b"}")
    except (InvalidSignature, ValueError):
        return False
    return True


def _unsealed(path: Path, count: int, torn: bool, *, live: bool, was_sealed: bool) -> Finding:
    where = f"in the middle of line {count + 1}" if torn else f"after line {count}"
    if was_sealed:
        return Finding("tampered", f"it was sealed, and has been cut {where}", count + 1)
    if live:
        return Finding("running", f"not sealed yet; the chain of {pluralize(count, 'event')} holds so far")
    if sources.is_own(path) and run_state.was_opened(path.stem):
        return Finding(
            "interrupted",
            f"the run never ended, so nothing seals it; the chain holds and stops {where}",
            count,
        )
    return Finding("interrupted", f"no seal: the run was interrupted, or this copy was cut, {where}", count)
