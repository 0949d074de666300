"""Write a run's audit log: one JSON object a line, each holding the hash of the line before."""

import fcntl
import hashlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path

from sandbox.audit.redaction import Redactor
from sandbox.util.errors import AuditLogError

VERSION = 1
FIRST_PREV = "0" * 64
MAX_LINE_BYTES = 16 << 20
_encode = json.JSONEncoder(separators=(",", ":"), default=str, check_circular=False).encode


def line_hash(line: bytes) -> str:
    """Return the hash of a line, which must not include its line feed."""
    return hashlib.sha256(line).hexdigest()


@lru_cache(maxsize=1)
def _time_of(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


class AuditLog:
    """One writer of an audit log. The launcher and the proxy each have one, and share the file by a lock."""

    def __init__(self, path: Path, *, create: bool = False, secrets: Iterable[str] = ()) -> None:
        self.path, self.run = path, path.stem
        self.redactor = Redactor(secrets)
        self._lock = threading.Lock()
        self._size, self._seq, self._prev = 0, 0, FIRST_PREV
        self._ended, self._signed_size = False, 0
        flags = os.O_RDWR | os.O_APPEND | (os.O_CREAT | os.O_EXCL if create else 0)
        try:
            self._descriptor = os.open(path, flags, 0o600)
        except OSError as error:
            raise self._error(error) from None

    def write(self, type: str, /, **fields: object) -> None:
        """Append an event. The write is unbuffered, so killing the process afterwards cannot lose it."""
        self._write(type, fields, None)

    def checkpoint(self, sign: Callable[[bytes], bytes], /, **fields: object) -> None:
        """Sign all that has been written so far, unless the last line is such a signature already."""
        if os.fstat(self._descriptor).st_size != self._signed_size:
            self._write("checkpoint", fields, sign)

    def end(self, sign: Callable[[bytes], bytes], /, **fields: object) -> None:
        """Append the last event, signed. No writer can add to the log after it."""
        self._write("end", fields, sign)

    def close(self) -> None:
        with self._lock:
            if self._descriptor >= 0:
                os.close(self._descriptor)
            self._descriptor = -1

    def _write(self, type: str, fields: dict[str, object], sign: Callable[[bytes], bytes] | None) -> None:
        fields = self.redactor.event(type, fields)
        with self._lock:
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX)
                try:
                    self._append(type, fields, sign)
                finally:
                    fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            except (OSError, ValueError) as error:
                raise self._error(error) from None

    def _append(self, type: str, fields: dict[str, object], sign: Callable[[bytes], bytes] | None) -> None:
        status = os.fstat(self._descriptor)
        if not status.st_nlink:
            raise ValueError("it has been removed")
        if status.st_size != self._size:
            self._catch_up(status.st_size)
        if self._ended:
            raise ValueError("the run has ended")
        second, microsecond = divmod(time.time_ns() // 1000, 1_000_000)
        header = {
            "v": VERSION,
            "seq": self._seq,
            "time": f"{_time_of(second)}.{microsecond:06}Z",
            "run": self.run,
            "type": type,
            "prev": self._prev,
        }
        # The header's keys come first, and no field can override their values.
        line = _encode(header | fields | header).encode()
        if sign:
            line = sign(line)
        if len(line) > MAX_LINE_BYTES:
            raise ValueError(f"an event is over the limit of {MAX_LINE_BYTES >> 20} MiB")
        if os.write(self._descriptor, line + b"\n") != len(line) + 1:
            os.ftruncate(self._descriptor, self._size)
            raise OSError(0, "the disk is full")
        self._size, self._seq, self._prev = self._size + len(line) + 1, self._seq + 1, line_hash(line)
        self._ended = type == "end"
        if sign:
            self._signed_size = self._size

    def _catch_up(self, size: int) -> None:
        """Continue the chain from the last whole line that another writer added."""
        tail_bytes = 4096
        while True:
            start = max(0, size - tail_bytes)
            *lines, torn = os.pread(self._descriptor, size - start, start).split(b"\n")
            if len(lines) > 1 or start == 0:
                break
            tail_bytes *= 8
        if not lines:
            raise ValueError("it has been emptied")
        if torn:
            # The other writer was killed in mid-write, so it never acted on that event.
            os.ftruncate(self._descriptor, size - len(torn))
        try:
            last = json.loads(lines[-1])
            self._seq, self._ended = last["seq"] + 1, last["type"] == "end"
        except (ValueError, KeyError, TypeError):
            raise ValueError("something else has written to it") from None
        self._size, self._prev = size - len(torn), line_hash(lines[-1])

    def _error(self, error: Exception) -> AuditLogError:
        cause = getattr(error, "strerror", None) or error
        return AuditLogError(f"cannot write the record {self.path}: {cause}")
