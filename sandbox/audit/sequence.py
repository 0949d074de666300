"""Number the runs of each signing key, so that a missing one can be noticed.

A signed file, the ledger, holds the latest number and those that were pruned. It is kept beside the key, and has
a second name among the logs, so that it travels with a copy of them. While a run is being numbered, its id is on a
second line, so that the number is not given out again if the process is killed between the log and the ledger.
"""

import fcntl
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path
from typing import Any, Self

from sandbox.audit import runs
from sandbox.audit.signer import Signer
from sandbox.util import paths, regex
from sandbox.util.errors import AuditLogError

VERSION = 1
LEDGER_PREFIX = ".sequence-"
MAX_LEDGER_BYTES = 16 << 20
_MAX_RANGES_IN_AN_EVENT = 20
_KEY = regex.lazy("[0-9a-f]{64}")
Range = tuple[int, int]  # Both ends are included.


@dataclass
class Position:
    """A run's place in its key's sequence. In a ledger, the place of the latest run."""

    key: str
    number: int
    pruned: list[Range] = field(default_factory=list)

    @classmethod
    def parse(cls, fields: Any) -> Self | None:
        """From untrusted JSON."""
        with suppress(TypeError, KeyError, ValueError, AttributeError):
            pruned = [(first, last) for first, last in fields.get("pruned", ())]
            numbers = (fields["number"], *(end for ends in pruned for end in ends))
            if _KEY.fullmatch(fields["key"]) and all(type(n) is int and 0 <= n < 1 << 62 for n in numbers):
                return cls(fields["key"], fields["number"], pruned)
        return None


def merged(ranges: Iterable[Range]) -> list[Range]:
    result: list[Range] = []
    for first, last in sorted(ranges):
        if result and first <= result[-1][1] + 1:
            result[-1] = result[-1][0], max(last, result[-1][1])
        else:
            result.append((first, last))
    return result


def ledger_path(key: str) -> Path:
    return paths.state() / f"{LEDGER_PREFIX}{key[:16]}"


@contextmanager
def next_position(signer: Signer, run: str) -> Iterator[dict[str, object]]:
    """Yield an event's `sequence` field. The number is used up only if the block writes it to the run's log."""
    with _ledger(signer, run) as latest:
        latest.number += 1
        pruned = {"pruned": latest.pruned[:_MAX_RANGES_IN_AN_EVENT]} if latest.pruned else {}
        yield {"key": latest.key, "number": latest.number, **pruned}


def mark_pruned(run_ids: Iterable[str]) -> None:
    """Call this before their logs are removed."""
    if positions := list(filter(None, map(_position_of, run_ids))):
        with _ledger(Signer()) as latest:
            numbers = (each.number for each in positions if each.key == latest.key)
            latest.pruned = merged([*latest.pruned, *((number, number) for number in numbers)])


def _position_of(run: str) -> Position | None:
    """A run on a cluster gets its number when it is signed again here, so that is in its last event."""
    from sandbox.audit import reader  # Starting a run does not need it.
    from sandbox.util.errors import SandboxError

    with suppress(SandboxError):
        end = reader.last_event(runs.log_path(run)) or {}
        return Position.parse(end.get("sequence") or runs.start_event(run).get("sequence"))
    return None


@contextmanager
def _ledger(signer: Signer, run: str = "") -> Iterator[Position]:
    """Lock the ledger, and save what the block makes of it. It is written in place, since it has two names."""
    path = ledger_path(signer.public)
    try:
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                saved, _, unfinished = file.readall().partition(b"\n")
                if not (latest := _load(path, saved)):
                    latest = _recover(signer.public)
                    saved = _signed(latest, signer)
                elif _has_next_number(unfinished.decode(errors="replace"), latest):
                    latest.number += 1
                    saved = _signed(latest, signer)
                _write(file, saved, run)
                yield latest
                _write(file, _signed(latest, signer))
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # A fork by another thread may have the descriptor too.
    except OSError as error:
        raise AuditLogError(f"cannot number the run in {path}: {error.strerror}") from None
    with suppress(OSError):
        second_name = runs.folder() / path.name
        if second_name.exists() and not second_name.samefile(path):  # The state folder was copied.
            second_name.unlink()
        os.link(path, second_name)


def _signed(latest: Position, signer: Signer) -> bytes:
    return signer.sign(json.dumps({"v": VERSION, **vars(latest)}, separators=(",", ":")).encode())


def _write(file: FileIO, line: bytes, run: str = "") -> None:
    file.truncate(os.pwrite(file.fileno(), line + b"\n" + run.encode(), 0))


def _has_next_number(run: str, latest: Position) -> bool:
    position = _position_of(run) if run.isalnum() else None
    return position is not None and (position.key, position.number) == (latest.key, latest.number + 1)


def _load(path: Path, line: bytes) -> Position | None:
    with suppress(ValueError, TypeError, KeyError):
        if (fields := json.loads(line))["v"] > VERSION:
            raise AuditLogError(f"{path} was written by a newer release: upgrade it")
        return Position.parse(fields)
    return None


def _recover(key: str) -> Position:
    """For a new key, or a ledger that a power failure has damaged: go on from the latest log."""
    positions = (_position_of(path.stem) for path in runs.folder().glob("*.jsonl"))
    own = (each for each in positions if each and each.key == key)
    return max(own, key=lambda each: each.number, default=Position(key, 0))
