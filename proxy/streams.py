"""The interface that HTTP/1 and HTTP/2 share: a stream that carries one request and its response."""

from typing import Protocol

from mitmproxy.http import Headers, Request, Response


class HttpStream(Protocol):
    trailers: Headers | None

    @property
    def body_pending(self) -> bool:
        """Whether some of the incoming body is still to be received."""

    async def receive(self) -> bytes:
        """The next piece of the body, or no bytes at its end."""

    async def send(self, data: bytes) -> None: ...

    async def end(self, trailers: Headers | None) -> None: ...


class ClientSide(HttpStream, Protocol):
    request: Request
    response_started: bool

    async def send_response(self, response: Response, has_body: bool) -> None: ...


class OriginSide(HttpStream, Protocol):
    async def send_request(self, request: Request, has_body: bool) -> None: ...

    async def read_response(self) -> Response: ...
