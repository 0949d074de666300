"""Reading records, which may be huge, still growing, damaged, or from a machine that we do not trust."""

import json
import os
import stat
from codecs import BOM_UTF8
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from pydantic_core import from_json

from sandbox.audit.writer import LONGEST_LINE, VERSION
from sandbox.util.errors import SandboxError

Event = dict[str, Any]
_BLOCK = 1 << 18


def text(value: object) -> str:
    """A field as text, whatever a record put there."""
    if isinstance(value, str):
        return value
    return "" if value is None else json.dumps(value)


def whole(value: object, otherwise: int = 0) -> int:
    return value if type(value) is int and 0 <= value < 1 << 63 else otherwise


def seconds(value: object) -> float:
    return value if isinstance(value, int | float) and 0 <= value < 1e12 else 0


def texts(value: object) -> list[str]:
    return [text(item) for item in value] if isinstance(value, list) else []


def parse(line: bytes) -> Event | None:
    """The event in a line, or None if there is none. Only `v`, `time`, `run` and `type` are checked."""
    try:
        try:
            event = from_json(line, cache_strings="keys")
        except ValueError:
            # The fast parser refuses the lone surrogates that stand for bytes in a file's name.
            event = json.loads(line.decode("utf-8-sig"))
        version = event["v"]
        if version == VERSION:
            return event if type(event["time"]) is type(event["run"]) is type(event["type"]) is str else None
        if version > VERSION:
            raise NewerError(version)
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    return None


class NewerError(SandboxError):
    def __init__(self, version: object) -> None:
        super().__init__(
            f"a record has format {version}, and this version of sandbox reads format {VERSION}: upgrade it"
        )


def open_record(path: Path) -> BinaryIO:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError as error:
        raise SandboxError(f"cannot read {path}: {error.strerror}") from None
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise SandboxError(f"{path} is not a regular file")
    return open(descriptor, "rb")


class Reader:
    """A place in one record. Each call goes on from the last whole line."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0
        self.rest = b""  # What follows the last line feed.
        self.damaged = 0

    def lines(self) -> Iterator[bytes]:
        self.rest = b""
        with open_record(self.path) as file:
            file.seek(self.offset)
            while block := file.read(max(_BLOCK, len(self.rest))):
                *lines, self.rest = (self.rest + block).split(b"\n")
                if len(self.rest) > LONGEST_LINE:
                    raise SandboxError(f"{self.path} has a line over the limit of {LONGEST_LINE >> 20} MiB")
                self.offset = file.tell() - len(self.rest)
                yield from lines

    def events(self, *, growing: bool = False) -> Iterator[tuple[Event, bytes]]:
        for line in self.lines():
            if event := parse(line):
                yield event, line
            elif line.strip():
                self.damaged += 1
        # An editor may have dropped the last line feed. Half a line is what a kill leaves, and says nothing.
        if not growing and (event := parse(self.rest)):
            yield event, self.rest


def first_line(path: Path) -> bytes:
    with open_record(path) as file:
        while (line := file.readline(LONGEST_LINE)) and not line.removeprefix(BOM_UTF8).strip():
            pass
        return line


def last_event(path: Path) -> Event | None:
    with open_record(path) as file:
        size = file.seek(0, os.SEEK_END)
        for span in (4096, _BLOCK, LONGEST_LINE):
            file.seek(max(0, size - span))
            for line in reversed(file.read(span).rstrip().rsplit(b"\n", 2)[-2:]):
                if event := parse(line):
                    return event
    return None
