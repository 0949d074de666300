"""One request and its response, as either version of HTTP carries them."""

import re
from typing import Protocol

from mitmproxy.http import Headers, Message, Request, Response
from mitmproxy.net.http.validate import validate_headers

# These speak of one connection, and each side of the proxy has its own.
_HOP_BY_HOP = frozenset(
    {b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"proxy-authenticate"}
    | {b"transfer-encoding", b"upgrade", b"http2-settings"}
    | {b"alt-svc"}  # It would send the client to ports and protocols that the rules do not have.
)
_METHOD = re.compile(rb"[A-Za-z][A-Za-z_-]{0,31}")
_TARGET = re.compile(rb"\*|/[^\x00-\x20\x7f#]*")
_BREAK = re.compile(rb"[\r\n\0]")


class HttpStream(Protocol):
    trailers: Headers | None

    @property
    def more(self) -> bool:
        """Whether some of the incoming body is still to be received."""

    async def receive(self) -> bytes:
        """A piece of the body, or nothing at its end."""

    async def send(self, data: bytes) -> None: ...

    async def end(self, trailers: Headers | None) -> None: ...


class ClientSide(HttpStream, Protocol):
    request: Request
    answered: bool

    async def respond(self, response: Response, more: bool) -> None: ...


class OriginSide(HttpStream, Protocol):
    async def ask(self, request: Request, more: bool) -> None: ...

    async def response(self) -> Response: ...


def check(message: Message) -> None:
    """Raises ValueError for anything that two parsers might frame or split differently."""
    validate_headers(message)
    if any(_BREAK.search(name + value) for name, value in message.headers.fields):
        raise ValueError
    if message.headers.get("transfer-encoding", "chunked").lower() != "chunked":
        raise ValueError
    if isinstance(message, Request) and not (
        _METHOD.fullmatch(message.data.method) and _TARGET.fullmatch(message.data.path)
    ):
        raise ValueError


def end_to_end(headers: Headers) -> Headers:
    return Headers([field for field in headers.fields if field[0].lower() not in _HOP_BY_HOP])


def request_trailers(trailers: Headers | None) -> Headers | None:
    """Some servers merge trailers into the headers, which have already been judged."""
    if trailers and any(_BREAK.search(name + value) for name, value in trailers.fields):
        raise ValueError
    return trailers and Headers(
        [
            field
            for field in trailers.fields
            if not re.search(rb"(?i)^host$|method|^content-length$", field[0])
        ]
    )
