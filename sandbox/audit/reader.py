"""Read audit logs, which may be huge, still growing, damaged, or copied from an untrusted machine."""

import json
import os
import stat
from codecs import BOM_UTF8
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from sandbox.audit.writer import MAX_LINE_BYTES, VERSION
from sandbox.util.errors import SandboxError
from sandbox.util.extension import pydantic_extension

Event = dict[str, Any]
_BLOCK_BYTES = 1 << 18


def text(value: object) -> str:
    """Coerce an untrusted field to a string."""
    if isinstance(value, str):
        return value
    return "" if value is None else json.dumps(value)


def as_int(value: object, default: int = 0) -> int:
    """Coerce an untrusted field to a non-negative integer that fits in 64 bits."""
    return value if type(value) is int and 0 <= value < 1 << 63 else default


def seconds(value: object) -> float:
    """Coerce an untrusted field to a finite, non-negative duration."""
    return value if isinstance(value, int | float) and 0 <= value < 1e12 else 0


def as_strings(value: object) -> list[str]:
    """Coerce an untrusted field to a list of strings."""
    return [text(item) for item in value] if isinstance(value, list) else []


def parse(line: bytes) -> Event | None:
    """Return the line's event, or None if it is damaged. Only `v`, `time`, `run` and `type` are checked."""
    try:
        try:
            event = pydantic_extension.from_json(line, cache_strings="keys")
        except ValueError:
            # The fast parser refuses the lone surrogates that stand for non-UTF-8 bytes in a file name.
            event = json.loads(line.decode("utf-8-sig"))
        version = event["v"]
        if version == VERSION:
            return event if type(event["time"]) is type(event["run"]) is type(event["type"]) is str else None
        if version > VERSION:
            raise NewerFormatError(version)
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    return None


class NewerFormatError(SandboxError):
    def __init__(self, version: object) -> None:
        super().__init__(
            f"a record has format {version}, and this version of sandbox reads format {VERSION}: upgrade it"
        )


def open_log(path: Path) -> BinaryIO:
    """Open a regular file. A FIFO or a device in its place is refused, without blocking on it."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError as error:
        raise SandboxError(f"cannot read {path}: {error.strerror}") from None
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise SandboxError(f"{path} is not a regular file")
    return open(descriptor, "rb")


class Reader:
    """Reads one audit log incrementally: each call continues after the last whole line that was read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0
        self.partial_line = b""  # What follows the last line feed.
        self.damaged_lines = 0

    def lines(self) -> Iterator[bytes]:
        self.partial_line = b""
        with open_log(self.path) as file:
            file.seek(self.offset)
            while block := file.read(max(_BLOCK_BYTES, len(self.partial_line))):
                *lines, self.partial_line = (self.partial_line + block).split(b"\n")
                if len(self.partial_line) > MAX_LINE_BYTES:
                    raise SandboxError(f"{self.path} has a line over the limit of {MAX_LINE_BYTES >> 20} MiB")
                self.offset = file.tell() - len(self.partial_line)
                yield from lines

    def events(self, *, growing: bool = False) -> Iterator[tuple[Event, bytes]]:
        """Yield each event with its line. With `growing`, an unterminated last line is left for later."""
        for line in self.lines():
            if event := parse(line):
                yield event, line
            elif line.strip():
                self.damaged_lines += 1
        # An editor may have dropped the last line feed. A torn line, as a kill leaves, is not counted as damage.
        if not growing and (event := parse(self.partial_line)):
            yield event, self.partial_line


def first_line(path: Path) -> bytes:
    with open_log(path) as file:
        while (line := file.readline(MAX_LINE_BYTES)) and not line.removeprefix(BOM_UTF8).strip():
            pass
        return line


def last_event(path: Path) -> Event | None:
    with open_log(path) as file:
        size = file.seek(0, os.SEEK_END)
        for tail_bytes in (4096, _BLOCK_BYTES, MAX_LINE_BYTES):
            file.seek(max(0, size - tail_bytes))
            for line in reversed(file.read(tail_bytes).rstrip().rsplit(b"\n", 2)[-2:]):
                if event := parse(line):
                    return event
    return None
