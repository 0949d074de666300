"""Writing a run's record: one JSON object a line, each holding the hash of the line before."""

import fcntl
import hashlib
import json
import os
import threading
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from pathlib import Path

from sandbox.util.errors import SandboxError

VERSION = 1
FIRST_PREV = "0" * 64
LONGEST_LINE = 16 << 20
# Our own words, which hold no secret but could happen to contain a very short one.
_OURS = frozenset({"key", "verdict", "protocol", "id"})
_encode = json.JSONEncoder(separators=(",", ":"), default=str).encode


class AuditLogError(SandboxError):
    """An event could not be written, so what it describes must not happen."""


def line_hash(line: bytes) -> str:
    """The hash of a line, given without its line feed."""
    return hashlib.sha256(line).hexdigest()


class AuditLog:
    """One writer of a record. The launcher and the sidecar each have one, and take turns by a file lock."""

    def __init__(self, path: Path, *, create: bool = False, secrets: Iterable[str] = ()) -> None:
        self.path, self.run = path, path.stem
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)
        self._lock = threading.Lock()
        self._size, self._seq, self._prev = 0, 0, FIRST_PREV
        self._ended = False
        flags = os.O_RDWR | os.O_APPEND | (os.O_CREAT | os.O_EXCL if create else 0)
        try:
            self._descriptor = os.open(path, flags, 0o600)
        except OSError as error:
            raise self._failure(error) from None

    def add_secret(self, secret: str) -> None:
        """Keep one more value out of every later event."""
        if secret:
            self._secrets = sorted({*self._secrets, secret}, key=len, reverse=True)

    def write(self, type: str, /, **fields: object) -> None:
        """Append an event. It has reached the kernel when this returns, so no kill can lose it."""
        self._write(type, fields, None)

    def end(self, sign: Callable[[bytes], bytes], /, **fields: object) -> None:
        """Append the last event, signed. No writer can add to the record after it."""
        self._write("end", fields, sign)

    def close(self) -> None:
        with self._lock:
            if self._descriptor >= 0:
                os.close(self._descriptor)
            self._descriptor = -1

    def _write(self, type: str, fields: dict[str, object], sign: Callable[[bytes], bytes] | None) -> None:
        with self._lock:
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX)
                try:
                    self._append(type, fields, sign)
                finally:
                    fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            except (OSError, ValueError) as error:
                raise self._failure(error) from None

    def _append(self, type: str, fields: dict[str, object], sign: Callable[[bytes], bytes] | None) -> None:
        status = os.fstat(self._descriptor)
        if not status.st_nlink:
            raise ValueError("it has been removed")
        if status.st_size != self._size:
            self._catch_up(status.st_size)
        if self._ended:
            raise ValueError("the run has ended")
        time = datetime.now(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
        head = {
            "v": VERSION,
            "seq": self._seq,
            "time": time,
            "run": self.run,
            "type": type,
            "prev": self._prev,
        }
        if self._secrets:
            fields = {key: value if key in _OURS else self._concealed(value) for key, value in fields.items()}
        line = _encode(head | fields | head).encode()
        if sign:
            line = sign(line)
        if len(line) > LONGEST_LINE:
            raise ValueError(f"an event is over the limit of {LONGEST_LINE >> 20} MiB")
        if os.write(self._descriptor, line + b"\n") != len(line) + 1:
            os.ftruncate(self._descriptor, self._size)
            raise OSError(0, "the disk is full")
        self._size, self._seq, self._prev = self._size + len(line) + 1, self._seq + 1, line_hash(line)
        self._ended = type == "end"

    def _catch_up(self, size: int) -> None:
        """Continue from the last line that the other writer added."""
        span = 4096
        while True:
            start = max(0, size - span)
            *lines, torn = os.pread(self._descriptor, size - start, start).split(b"\n")
            if len(lines) > 1 or start == 0:
                break
            span *= 8
        if not lines:
            raise ValueError("it has been emptied")
        if torn:  # The other writer was killed in mid-line, so nothing followed from that event.
            os.ftruncate(self._descriptor, size - len(torn))
        try:
            last = json.loads(lines[-1])
            self._seq, self._ended = last["seq"] + 1, last["type"] == "end"
        except (ValueError, KeyError, TypeError):
            raise ValueError("something else has written to it") from None
        self._size, self._prev = size - len(torn), line_hash(lines[-1])

    def _concealed(self, value: object) -> object:
        if isinstance(value, str):
            for secret in self._secrets:
                value = value.replace(secret, "[secret]")
        elif isinstance(value, dict):
            return {key: self._concealed(item) for key, item in value.items()}
        elif isinstance(value, list | tuple):
            return [self._concealed(item) for item in value]
        elif not isinstance(value, int | float | None):
            return self._concealed(str(value))  # A path or an error is written as its text.
        return value

    def _failure(self, error: Exception) -> AuditLogError:
        cause = getattr(error, "strerror", None) or error
        return AuditLogError(f"cannot write the record {self.path}: {cause}")
