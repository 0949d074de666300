"""The interface that HTTP/1 and HTTP/2 share: a stream that carries one request and its response."""

from typing import Protocol

from mitmproxy.http import Headers, Request, Response


class HttpStream(Protocol):
    @property
    def trailers(self) -> Headers | None: ...

    @property
    def body_pending(self) -> bool:
        """Whether some of the incoming body is still to be received."""

    async def receive(self) -> bytes:
        """The next piece of the body, or no bytes at its end."""

    async def send(self, data: bytes) -> None: ...

    async def end(self, trailers: Headers | None) -> None: ...


class ClientSide(HttpStream, Protocol):
    @property
    def request(self) -> Request: ...

    async def send_response(self, response: Response, has_body: bool) -> None: ...


class OriginSide(HttpStream, Protocol):
    async def send_request(self, request: Request, has_body: bool) -> None: ...

    async def read_response(self) -> Response: ...


class ClientFilter:
    """Stands between an exchange and its client, and passes everything on. A subclass watches or changes it."""

    def __init__(self, client: ClientSide) -> None:
        self.client, self.request = client, client.request

    @property
    def trailers(self) -> Headers | None:
        return self.client.trailers

    @property
    def body_pending(self) -> bool:
        return self.client.body_pending

    async def receive(self) -> bytes:
        return await self.client.receive()

    async def send_response(self, response: Response, has_body: bool) -> None:
        await self.client.send_response(response, has_body)

    async def send(self, data: bytes) -> None:
        await self.client.send(data)

    async def end(self, trailers: Headers | None) -> None:
        await self.client.end(trailers)

    def on_error(self, message: str) -> None:
        """The exchange has failed or been refused. What is sent from now on is the error page."""


def may_have_body(request: Request, response: Response) -> bool:
    return request.method != "HEAD" and response.status_code >= 200 and response.status_code not in (204, 304)


async def send_whole(client: ClientSide, response: Response) -> None:
    """Send a response whose body is at hand."""
    body, has_body = response.raw_content or b"", may_have_body(client.request, response)
    await client.send_response(response, has_body)
    if has_body:
        await client.send(body)
        await client.end(response.trailers)
