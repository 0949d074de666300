"""HTTP/1 streams. mitmproxy parses each head, and every body is decoded and framed anew, never passed through."""

import re

from mitmproxy.http import Headers, Request, Response
from mitmproxy.net.http import http1

from . import checks, limits
from .sockets import AsyncSocket, TooLongError

HEAD_END = re.compile(rb"\n\r?\n")
_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]{1,15})[ \t]*(?:;.*)?")
_UNTIL_CLOSED = -1


async def read_head(sock: AsyncSocket) -> list[bytes]:
    """Read the lines of a message's head: the request line or status line, and the headers."""
    while True:
        sock.buffer = sock.buffer.lstrip(b"\r\n")
        if end := HEAD_END.search(sock.buffer, 0, limits.MAX_HEAD_BYTES):
            head, sock.buffer = sock.buffer[: end.start()], sock.buffer[end.end() :]
            return [line.removesuffix(b"\r") or b":" for line in head.split(b"\n")]
        if len(sock.buffer) >= limits.MAX_HEAD_BYTES:
            raise TooLongError
        if not await sock.fill():
            raise EOFError


class _Http1Stream:
    """Receives one body and sends another, on the same connection."""

    def __init__(self, sock: AsyncSocket) -> None:
        self.sock = sock
        self.body_pending = False
        self.trailers: Headers | None = None
        self._keep_alive = True
        self._sent_all = False
        self._left_to_read = 0
        self._chunked_in = self._chunked_out = self._in_chunk = False
        self._left_to_send: int | None = None

    @property
    def reusable(self) -> bool:
        return self._keep_alive and self._sent_all and not self.body_pending

    def switch_protocols(self) -> None:
        """From here on the connection carries another protocol, as a body with no end."""
        self._expect_body(_UNTIL_CLOSED)
        self._chunked_out, self._left_to_send = False, None

    async def receive(self) -> bytes:
        if self.body_pending and self._chunked_in and not self._left_to_read:
            await self._next_chunk()
        if not self.body_pending:
            return b""
        if self._left_to_read == _UNTIL_CLOSED:
            data = await self.sock.read()
            self.body_pending = bool(data)
            return data
        if not (data := await self.sock.read(self._left_to_read)):
            raise EOFError
        self._left_to_read -= len(data)
        self.body_pending = self._chunked_in or self._left_to_read > 0
        return data

    async def send(self, data: bytes) -> None:
        if self._left_to_send is not None:
            self._left_to_send = checks.count_body(self._left_to_send, len(data))
        if data:
            await self.sock.write(b"%x\r\n%s\r\n" % (len(data), data) if self._chunked_out else data)

    async def end(self, trailers: Headers | None) -> None:
        checks.validate_body_end(self._left_to_send)
        if self._chunked_out:
            await self.sock.write(b"0\r\n%s\r\n" % bytes(trailers or b""))
        elif self._left_to_send is None:
            self.sock.shutdown_write()
        self._sent_all = True

    def _expect_body(self, size: int | None) -> None:
        """Set the framing of the incoming body. None means chunked."""
        self.body_pending, self._left_to_read, self._chunked_in = size != 0, size or 0, size is None
        self._keep_alive &= size != _UNTIL_CLOSED

    def _frame_body(self, headers: Headers, has_body: bool, may_chunk: bool = True) -> None:
        """Set the framing of the outgoing body."""
        length = headers.get("content-length")
        self._left_to_send = 0 if not has_body else None if length is None else int(length)
        self._chunked_out = self._left_to_send is None and may_chunk
        self._keep_alive &= self._left_to_send is not None or may_chunk
        self._sent_all = not has_body
        if self._chunked_out:
            headers["Transfer-Encoding"] = "chunked"

    async def _next_chunk(self) -> None:
        if self._in_chunk and await self.sock.read_line():
            raise ValueError
        if not (size := _CHUNK_SIZE.fullmatch(await self.sock.read_line())):
            raise ValueError
        self._left_to_read, self._in_chunk = int(size[1], 16), True
        if not self._left_to_read:
            lines = [b"HTTP/1.1 200"]
            while line := await self.sock.read_line():
                lines.append(line)
                if sum(map(len, lines)) > limits.MAX_HEAD_BYTES:
                    raise TooLongError
            checks.validate_message(message := http1.read_response_head(lines))
            self.trailers, self.body_pending = message.headers or None, False


class ClientStream(_Http1Stream):
    def __init__(self, sock: AsyncSocket, head: list[bytes]) -> None:
        super().__init__(sock)
        self.request, self.response_started = http1.read_request_head(head), False
        checks.validate_message(self.request)
        self._expect_body(http1.expected_http_body_size(self.request))
        self._keep_alive = not http1.connection_close(self.request.http_version, self.request.headers)

    async def send_response(self, response: Response, has_body: bool) -> None:
        is_http11, headers = self.request.is_http11, response.headers
        if response.status_code >= 200:
            self.response_started = True
            self._frame_body(headers, has_body, may_chunk=is_http11)
            if not has_body and self.request.method != "HEAD" and response.status_code not in (204, 304):
                headers["Content-Length"] = "0"
            if not self._keep_alive or not is_http11:
                headers["Connection"] = "keep-alive" if self._keep_alive else "close"
        elif not is_http11:
            return
        response.http_version = "HTTP/1.1"
        await self.sock.write(http1.assemble_response_head(response))

    def disable_keep_alive(self) -> None:
        self._keep_alive = False


class OriginStream(_Http1Stream):
    async def send_request(self, request: Request, has_body: bool) -> None:
        self._request, self.body_pending = request, True
        if not has_body:
            checks.validate_body_end(int(request.headers.get("content-length", "0")))
        self._frame_body(request.headers, has_body)
        request.http_version = "HTTP/1.1"
        await self.sock.write(http1.assemble_request_head(request))

    async def read_response(self) -> Response:
        lines = await read_head(self.sock)
        response = http1.read_response_head(lines)
        headers = response.headers
        # Old servers fold header lines, or send both Transfer-Encoding and Content-Length. RFC 9112 lets
        # a proxy repair both in a response.
        headers.fields = tuple((name, value.replace(b"\r\n", b"")) for name, value in headers.fields)
        if "transfer-encoding" in headers:
            headers.pop("content-length", None)
        checks.validate_message(response)
        self._expect_body(http1.expected_http_body_size(self._request, response))
        self._keep_alive &= not http1.connection_close(response.http_version, headers)
        return response
