"""Makes and reads mitmproxy's HTTP messages quickly.

Its constructors check each field's type at run time, and its look-ups convert each name and value. Together that takes
longer than all else that we do for a request. The types are known here, except in what an addon returns.
"""

import time
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain

from mitmproxy.http import Headers, Request, RequestData, Response, ResponseData

Field = tuple[bytes, bytes]
_NOT_INDEXED: tuple[object, dict[bytes, bytes]] = None, {}


class _RequestData(RequestData):
    def __post_init__(self) -> None:
        pass


class _ResponseData(ResponseData):
    def __post_init__(self) -> None:
        pass


def headers(fields: Iterable[Field]) -> Headers:
    made = Headers.__new__(Headers)
    made.fields = tuple(fields)
    return made


def request(
    host: str,
    port: int,
    method: bytes,
    scheme: bytes,
    authority: bytes,
    path: bytes,
    version: bytes,
    fields: Headers,
) -> Request:
    made = Request.__new__(Request)
    made.data = _RequestData(
        version, fields, None, None, time.time(), None, host, port, method, scheme, authority, path
    )
    return made


def response(version: bytes, status: int, reason: bytes, fields: Headers) -> Response:
    made = Response.__new__(Response)
    made.data = _ResponseData(version, fields, None, None, time.time(), None, status, reason)
    return made


def value(headers: Headers, name: bytes) -> bytes | None:
    """The values of every field with this lower-case name, joined by commas."""
    indexed, by_name = getattr(headers, "by_name", _NOT_INDEXED)
    if indexed is not (fields := headers.fields):  # Every edit replaces the tuple.
        by_name = {field.lower(): value for field, value in fields}
        if len(by_name) < len(fields):
            values = defaultdict(list)
            for field, value in fields:
                values[field.lower()].append(value)
            by_name = {field: b", ".join(each) for field, each in values.items()}
        vars(headers)["by_name"] = fields, by_name
    return by_name.get(name)


def list_items(headers: Headers, name: bytes) -> list[bytes]:
    """The comma-separated items of those values, in lower case."""
    joined = value(headers, name)
    return [item for part in joined.lower().split(b",") if (item := part.strip())] if joined else []


def content_length(headers: Headers) -> int | None:
    """For a message whose framing has been validated or repaired."""
    length = value(headers, b"content-length")
    return None if length is None else int(length)


def size(headers: Headers) -> int:
    return sum(map(len, chain(*headers.fields))) + 4 * len(headers.fields)


def http1_head(first_line: bytes, headers: Headers) -> bytes:
    return b"\r\n".join((first_line, *map(b": ".join, headers.fields), b"\r\n"))
