"""Reads an origin's response as leniently as curl and browsers do, and repairs it. Nothing here does I/O.

The client gets only the repaired form, framed anew, so it cannot read the response in another way than we did.
"""

import re
from collections.abc import Iterable

from mitmproxy.http import Headers, Response

from . import checks, messages
from .errors import MalformedError

_STATUS_LINE = re.compile(rb"(?is)\s*HTTP/(\d(?:\.\d)?)[ \t]+([1-9]\d\d)(?!\d)[ \t]*(.*)")
_CHUNK_SIZE = re.compile(rb"(?s)[ \t]*0*([0-9A-Fa-f]{1,15})(?:[ \t\r;].*)?")
_BREAKS_AS_SPACES = bytes.maketrans(b"\r\n\0", b"   ")
_FOLD = re.compile(rb"\n[ \t]+")
_DIGITS = re.compile(rb"\+?0*([0-9]{1,18})")


def parse_head(lines: list[bytes]) -> Response:
    if not (status := _STATUS_LINE.fullmatch(lines[0])):
        raise MalformedError("its answer does not start with an HTTP status line")
    version, reason = b"HTTP/" + status[1], status[3].translate(_BREAKS_AS_SPACES)
    return messages.response(version, int(status[2]), reason, parse_fields(lines[1:]))


def parse_fields(lines: Iterable[bytes]) -> Headers:
    """A folded line is joined to the one before, and a line with no colon is dropped."""
    parts = [line.partition(b":") for line in _FOLD.sub(b" ", b"\n".join(lines)).split(b"\n")]
    return repair_fields([(name.strip(), value) for name, colon, value in parts if colon])


def repair_fields(fields: Iterable[tuple[bytes, bytes]]) -> Headers:
    """Against response splitting, a field with a bad name is dropped, and CR, LF and NUL become spaces."""
    return messages.headers(
        [
            (name, value.translate(_BREAKS_AS_SPACES).strip())
            for name, value in fields
            if checks.is_token(name)
        ]
    )


def repair_framing(response: Response) -> bool:
    """Leave at most one plain Content-Length, and no Transfer-Encoding. Returns whether the body is chunked."""
    headers = response.headers
    codings = messages.list_items(headers, b"transfer-encoding")
    lengths = messages.list_items(headers, b"content-length")
    if codings:
        del headers["transfer-encoding"]
        # Such a coding is for one hop, and we do not undo it. As a content coding, the client does.
        if others := [coding for coding in codings if coding not in (b"chunked", b"identity")]:
            headers["Content-Encoding"] = b", ".join(
                messages.list_items(headers, b"content-encoding") + others
            )
    is_chunked = b"chunked" in codings
    numbers = {digits[1] if (digits := _DIGITS.fullmatch(length)) else None for length in lengths}
    if len(numbers) > 1 and not is_chunked:
        raise MalformedError("its response has two different Content-Lengths")
    if is_chunked or numbers in ({None}, set()) or response.status_code < 200 or response.status_code == 204:
        headers.pop("content-length", None)
    elif (number := numbers.pop()) and messages.value(headers, b"content-length") != number:
        headers["content-length"] = number
    return is_chunked


def chunk_size(line: bytes) -> int:
    if not (size := _CHUNK_SIZE.fullmatch(line)):
        raise MalformedError("its response has a malformed chunk size")
    return int(size[1], 16)
