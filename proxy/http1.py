"""HTTP/1 on a wire. mitmproxy parses and validates each head, and every body is framed afresh."""

import re

from mitmproxy.http import Headers, Request, Response
from mitmproxy.net.http import http1

from . import limits, streams
from .sockets import AsyncSocket, TooLongError

HEAD_END = re.compile(rb"\n\r?\n")
_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]{1,15})[ \t]*(?:;.*)?")
_UNTIL_CLOSED = -1


async def read_head(sock: AsyncSocket) -> list[bytes]:
    while True:
        sock.buffer = sock.buffer.lstrip(b"\r\n")
        if end := HEAD_END.search(sock.buffer, 0, limits.HEAD):
            head, sock.buffer = sock.buffer[: end.start()], sock.buffer[end.end() :]
            return [line.removesuffix(b"\r") or b":" for line in head.split(b"\n")]
        if len(sock.buffer) >= limits.HEAD:
            raise TooLongError
        if not await sock.fill():
            raise EOFError


class _Stream:
    def __init__(self, sock: AsyncSocket) -> None:
        self.sock = sock
        self.more = False
        self.trailers: Headers | None = None
        self._keep_alive = True
        self._sent_all = False
        self._left = 0
        self._chunks_in = self._chunks_out = self._in_chunk = False
        self._owed: int | None = None

    @property
    def reusable(self) -> bool:
        return self._keep_alive and self._sent_all and not self.more

    def switch(self) -> None:
        """From here on the connection carries another protocol, as a body with no end."""
        self._expect(_UNTIL_CLOSED)
        self._chunks_out, self._owed = False, None

    async def receive(self) -> bytes:
        if self.more and self._chunks_in and not self._left:
            await self._next_chunk()
        if not self.more:
            return b""
        if self._left == _UNTIL_CLOSED:
            data = await self.sock.read()
            self.more = bool(data)
            return data
        if not (data := await self.sock.read(self._left)):
            raise EOFError
        self._left -= len(data)
        self.more = self._chunks_in or self._left > 0
        return data

    async def send(self, data: bytes) -> None:
        if self._owed is not None:
            self._owed -= len(data)
            if self._owed < 0:  # The rest would be read as a request that nobody has judged.
                raise ValueError
        if data:
            await self.sock.write(b"%x\r\n%s\r\n" % (len(data), data) if self._chunks_out else data)

    async def end(self, trailers: Headers | None) -> None:
        if self._owed:
            raise ValueError
        if self._chunks_out:
            await self.sock.write(b"0\r\n%s\r\n" % bytes(trailers or b""))
        elif self._owed is None:
            self.sock.finish()
        self._sent_all = True

    def _expect(self, size: int | None) -> None:
        self.more, self._left, self._chunks_in = size != 0, size or 0, size is None
        self._keep_alive &= size != _UNTIL_CLOSED

    def _frame(self, headers: Headers, more: bool, chunks: bool = True) -> None:
        length = headers.get("content-length")
        self._owed = 0 if not more else None if length is None else int(length)
        self._chunks_out = self._owed is None and chunks
        self._keep_alive &= self._owed is not None or chunks
        self._sent_all = not more
        if self._chunks_out:
            headers["Transfer-Encoding"] = "chunked"

    async def _next_chunk(self) -> None:
        if self._in_chunk and await self.sock.line():
            raise ValueError
        if not (size := _CHUNK_SIZE.fullmatch(await self.sock.line())):
            raise ValueError
        self._left, self._in_chunk = int(size[1], 16), True
        if not self._left:
            lines = [b"HTTP/1.1 200"]
            while line := await self.sock.line():
                lines.append(line)
                if sum(map(len, lines)) > limits.HEAD:
                    raise TooLongError
            streams.check(message := http1.read_response_head(lines))
            self.trailers, self.more = message.headers or None, False


class ClientStream(_Stream):
    def __init__(self, sock: AsyncSocket, head: list[bytes]) -> None:
        super().__init__(sock)
        self.request, self.answered = http1.read_request_head(head), False
        streams.check(self.request)
        self._expect(http1.expected_http_body_size(self.request))
        self._keep_alive = not http1.connection_close(self.request.http_version, self.request.headers)

    async def respond(self, response: Response, more: bool) -> None:
        modern, headers = self.request.is_http11, response.headers
        if response.status_code >= 200:
            self.answered = True
            self._frame(headers, more, chunks=modern)
            if not more and self.request.method != "HEAD" and response.status_code not in (204, 304):
                headers["Content-Length"] = "0"
            if not self._keep_alive or not modern:
                headers["Connection"] = "keep-alive" if self._keep_alive else "close"
        elif not modern:
            return
        response.http_version = "HTTP/1.1"
        await self.sock.write(http1.assemble_response_head(response))

    def last(self) -> None:
        self._keep_alive = False


class OriginStream(_Stream):
    async def ask(self, request: Request, more: bool) -> None:
        self._request, self.more = request, True
        if not more and request.headers.get("content-length", "0") != "0":
            raise ValueError
        self._frame(request.headers, more)
        request.http_version = "HTTP/1.1"
        await self.sock.write(http1.assemble_request_head(request))

    async def response(self) -> Response:
        lines = await read_head(self.sock)
        response = http1.read_response_head(lines)
        headers = response.headers
        # Old servers fold lines or frame a body twice over. RFC 9112 lets a proxy mend both in a response.
        headers.fields = tuple((name, value.replace(b"\r\n", b"")) for name, value in headers.fields)
        if "transfer-encoding" in headers:
            headers.pop("content-length", None)
        streams.check(response)
        self._expect(http1.expected_http_body_size(self._request, response))
        self._keep_alive &= not http1.connection_close(response.http_version, headers)
        return response
