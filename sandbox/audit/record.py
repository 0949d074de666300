"""Writing a run's record: one JSON object a line, each holding the hash of the line before."""

import fcntl
import hashlib
import json
import os
import threading
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

from sandbox.errors import SandboxError

VERSION = 1
FIRST_PREV = "0" * 64
_encode = json.JSONEncoder(separators=(",", ":"), default=str).encode


class RecordError(SandboxError):
    """An event could not be written, so what it describes must not happen."""


def line_hash(line: bytes) -> str:
    """The hash of a line, given without its line feed."""
    return hashlib.sha256(line).hexdigest()


class Record:
    """One writer of a record. The launcher and the sidecar each have their own, and take turns by a file lock."""

    def __init__(self, path: Path, *, create: bool = False, secrets: Iterable[str] = ()) -> None:
        self.path, self.run = path, path.stem
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)
        self._lock = threading.Lock()
        self._size, self._seq, self._prev = 0, 0, FIRST_PREV
        flags = os.O_RDWR | os.O_APPEND | (os.O_CREAT | os.O_EXCL if create else 0)
        try:
            self._descriptor = os.open(path, flags, 0o600)
        except OSError as error:
            raise self._failure(error) from None

    def conceal(self, secret: str) -> None:
        """Keep one more value out of every later event."""
        if secret:
            self._secrets = sorted({*self._secrets, secret}, key=len, reverse=True)

    def write(self, type: str, /, **fields: object) -> None:
        """Append an event. It has reached the kernel when this returns, so no kill can lose it."""
        with self._lock:
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX)
                try:
                    self._append(type, fields)
                finally:
                    fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            except (OSError, ValueError) as error:
                raise self._failure(error) from None

    def close(self) -> None:
        with self._lock:
            os.close(self._descriptor)
            self._descriptor = -1

    def _append(self, type: str, fields: dict[str, object]) -> None:
        size = os.lseek(self._descriptor, 0, os.SEEK_END)
        if size != self._size:
            self._catch_up(size)
        time = datetime.now(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
        event = {"v": VERSION, "seq": self._seq, "time": time, "run": self.run, "type": type, "prev": self._prev}
        event.update({key: self._concealed(value) for key, value in fields.items()} if self._secrets else fields)
        line = _encode(event).encode()
        if os.write(self._descriptor, line + b"\n") != len(line) + 1:
            os.ftruncate(self._descriptor, self._size)
            raise OSError(0, "the disk is full")
        self._size, self._seq, self._prev = self._size + len(line) + 1, self._seq + 1, line_hash(line)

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
        self._size, self._seq, self._prev = size - len(torn), json.loads(lines[-1])["seq"] + 1, line_hash(lines[-1])

    def _concealed(self, value: object) -> object:
        if isinstance(value, str):
            for secret in self._secrets:
                value = value.replace(secret, "[secret]")
        elif isinstance(value, dict):
            return {key: self._concealed(item) for key, item in value.items()}
        elif isinstance(value, list | tuple):
            return [self._concealed(item) for item in value]
        return value

    def _failure(self, error: Exception) -> RecordError:
        cause = getattr(error, "strerror", None) or error
        return RecordError(f"cannot write the record {self.path}: {cause}")
