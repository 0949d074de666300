"""Verify an audit log's hash chain and signature, and report the line at which they break."""

import re
from codecs import BOM_UTF8
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from sandbox.audit import keys, reader, run_state, signer, sources
from sandbox.audit.reader import Event, NewerFormatError, Reader, as_int, text
from sandbox.audit.writer import FIRST_PREV, line_hash
from sandbox.util.text import pluralize

Status = Literal["sound", "running", "interrupted", "untrusted", "tampered"]
_SIGNED_LINE = re.compile(b"(.*)" + signer.SIGNATURE_FIELD + rb'([0-9a-f]{128})"}', re.DOTALL)


@dataclass(frozen=True)
class Finding:
    """The result of verifying one audit log. The field names are those of `verify --format json`."""

    status: Status
    detail: str
    line: int | None = None  # Counted from 1, as editors do.
    signed: int = 0  # How many lines, from the first, a trusted signature covers.


def check(path: Path, trusted: Collection[str] | None = None) -> Finding:
    """Verify one audit log against the `trusted` public keys, or by default against this user's key."""
    own = sources.is_own(path)
    # Read the run's state before its log: a run that ends in between would otherwise look truncated.
    live, was_signed = own and run_state.is_live(path.stem), own and run_state.was_signed(path.stem)
    if was_signed and not path.exists():
        return Finding("tampered", "the whole record has been removed, and not by `sandbox prune`")
    log_reader = Reader(path)
    lines = log_reader.lines()
    count, prev, last, last_line = 0, FIRST_PREV, Event(), b""
    checkpoint: tuple[int, Event, bytes] | None = None  # The latest, which covers the others.
    for line in lines:
        if last.get("type") == "end" and _has_valid_signature(last, last_line):
            return _tampered(count + 1, "was added after the seal")
        event = _parse_event(line, path)
        if not event or event.get("seq") != count or event.get("prev") != prev or _has_cr_or_bom(line):
            return _explain_break(event, line, count + 1, prev, lines, path)
        count, prev, last, last_line = count + 1, line_hash(line), event, line
        if event["type"] == "checkpoint":
            checkpoint = count, event, line
    if last and _has_bad_signature(last, last_line):
        return _tampered(count, "does not match its seal: it has been edited, or the chain made anew")
    if last and re.fullmatch("[0-9a-f]{12}", path.stem) and last["run"] != path.stem:
        return Finding("tampered", f"the record of run {last['run']} has been put in its place", 1)
    if last.get("type") != "end":
        finding = _explain_unsigned(
            path, count, bool(log_reader.partial_line), live=live, was_signed=was_signed
        )
        if not checkpoint or finding.status == "tampered":
            return finding
        signed, event, line = checkpoint
        if not _has_valid_signature(event, line):
            return _tampered(
                signed, "does not match its signature: it has been edited, or the chain made anew"
            )
        detail = f"{finding.detail}; it is signed up to line {signed}, at {text(event['time'])}"
        return _untrusted(event, trusted) or replace(finding, detail=detail, signed=signed)
    if log_reader.partial_line:
        return _tampered(count + 1, "was added after the seal")
    detail = f"{pluralize(count, 'event')}, sealed by key {last['key'][:16]}"
    return _untrusted(last, trusted) or Finding("sound", detail, signed=count)


def _untrusted(event: Event, trusted: Collection[str] | None) -> Finding | None:
    if event["key"] in (keys.default_trusted() if trusted is None else trusted):
        return None
    hint = "if it is another machine's, pass that with --key" if trusted is None else "--key names another"
    return Finding("untrusted", f"it is sealed by the unknown key {event['key']}; {hint}")


def _parse_event(line: bytes, path: Path) -> Event | None:
    try:
        return reader.parse(line)
    except NewerFormatError:
        # The log is in a newer format only if its first and last lines both say so. Otherwise this line
        # has been edited, and must not turn a finding of tampering into a request to upgrade.
        with suppress(NewerFormatError):
            reader.last_event(path)
            return None
        reader.parse(reader.first_line(path))
        return None


def _has_cr_or_bom(line: bytes) -> bool:
    """An editor adds these on saving. They change the line's hash but not its event."""
    return line.endswith(b"\r") or line.startswith(BOM_UTF8)


def _tampered(number: int, problem: str) -> Finding:
    return Finding("tampered", f"line {number} {problem}", number)


def _explain_break(
    event: Event | None, line: bytes, number: int, prev: str, later_lines: Iterator[bytes], path: Path
) -> Finding:
    """Explain why line `number` does not follow from the line before it, whose hash is `prev`."""
    if _has_cr_or_bom(line):
        return _tampered(number, "has a carriage return or a byte order mark: copy records byte for byte")
    if not event:
        return _tampered(number, "is not an event: it has been cut short, edited or put in")
    seq, expected_seq = as_int(event.get("seq")), number - 1
    if event.get("prev") == prev:
        return _tampered(number, "has been edited")
    if seq < expected_seq:
        return _tampered(number, f"repeats the number of line {seq + 1}: one of the two has been put in")
    if seq > expected_seq:
        for other_number, other in enumerate(later_lines, number + 1):
            if (_parse_event(other, path) or {}).get("prev") == prev:
                return _tampered(
                    number, f"is out of order: the line that belongs there is at line {other_number}"
                )
        return Finding(
            "tampered", f"{pluralize(seq - expected_seq, 'line')} removed at line {number}", number
        )
    # Either this line's `prev` or the line before was edited. If the next line's hash, or the signature,
    # shows this line to be intact, it was the line before.
    following = _parse_event(next(later_lines, b""), path)
    intact = following.get("prev") == line_hash(line) if following else not _has_bad_signature(event, line)
    return _tampered(number - 1 if intact and number > 1 else number, "has been edited")


def _has_bad_signature(event: Event, line: bytes) -> bool:
    return (event["type"] == "end" or "signature" in event) and not _has_valid_signature(event, line)


def _has_valid_signature(end: Event, line: bytes) -> bool:
    if not (parts := _SIGNED_LINE.fullmatch(line)):
        return False
    try:
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(text(end.get("key"))))
        key.verify(bytes.fromhex(parts[2].decode()), signer.CONTEXT + parts[1] + b"}")
    except (InvalidSignature, ValueError):
        return False
    return True


def _explain_unsigned(path: Path, count: int, torn: bool, *, live: bool, was_signed: bool) -> Finding:
    """Explain a log whose chain holds but has no signed end. `torn` means that it stops in mid-line."""
    where = f"in the middle of line {count + 1}" if torn else f"after line {count}"
    if was_signed:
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
