"""The protocol between a sandbox's owner and its clients: messages of plain data, over any byte stream.

A frame is two 32-bit lengths, a JSON object, and the bytes of the message's `data`. docs/architecture.md lists the
messages, and `owner/service.py` has a method for each request.
"""

import json
import struct
from collections.abc import Iterator
from typing import Any

from sandbox.util.errors import AuditLogError, PolicyError, SandboxError

# It changes only if an older client would misread a message. In every version the owner speaks first, with a frame
# that has `v` and `release`, and SIGTERM stops it.
VERSION = 1
Message = dict[str, Any]
STDOUT, STDERR, TERMINAL, NOTICE = range(4)  # The streams of a job's output. Each notice ends with NUL.
_LENGTHS = struct.Struct("!II")
MAX_DATA_BYTES = (1 << 32) - 1
_MAX_JSON_BYTES = 64 << 20
_ERRORS = (PolicyError, AuditLogError, BrokenPipeError, SandboxError)


def encode(message: Message) -> bytes:
    data = message.get("data", b"")
    text = json.dumps({key: value for key, value in message.items() if key != "data"}).encode()
    if len(text) > _MAX_JSON_BYTES or len(data) > MAX_DATA_BYTES:
        raise PolicyError("that is over the limit of 64 MiB for a command, or of 4 GiB for one write")
    return b"".join((_LENGTHS.pack(len(text), len(data)), text, data))


class MessageReader:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, received: bytes) -> Iterator[Message]:
        """The messages that are now complete. Raises ValueError if the stream is not of this protocol."""
        self._buffer += received
        while len(self._buffer) >= _LENGTHS.size:
            text_bytes, data_bytes = _LENGTHS.unpack_from(self._buffer)
            if text_bytes > _MAX_JSON_BYTES:
                raise ValueError("a message is too long")
            start = _LENGTHS.size + text_bytes
            if len(self._buffer) < start + data_bytes:
                return
            try:
                message = json.loads(self._buffer[_LENGTHS.size : start])
            except RecursionError:
                message = None
            if not isinstance(message, dict):
                raise ValueError("a message is not a JSON object")
            if data_bytes:
                message["data"] = bytes(self._buffer[start : start + data_bytes])
            del self._buffer[: start + data_bytes]
            yield message


def error_message(request: int | None, error: BaseException) -> Message:
    kind = next((kind for kind in _ERRORS if isinstance(error, kind)), None)
    if isinstance(error, OSError) and not kind:
        text = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    else:
        text = str(error) if kind else f"internal error in the sandbox's owner; please report it: {error!r}"
    return {"op": "error", "id": request, "kind": (kind or SandboxError).__name__, "text": text}


def to_error(message: Message) -> Exception:
    return next((kind for kind in _ERRORS if kind.__name__ == message["kind"]), SandboxError)(message["text"])
