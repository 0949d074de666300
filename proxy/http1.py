"""HTTP/1 streams. Every body is decoded and framed anew, never passed through.

A request is read strictly: its head by mitmproxy and `checks.py`, and its chunks by h11. h11 would refuse many
responses that curl reads, so those are read by `responses.py`.
"""

import re
from contextlib import suppress

import h11
from mitmproxy.http import Headers, Request, Response
from mitmproxy.net.http.http1.read import _read_headers, _read_request_line

from . import checks, limits, messages, responses, streams
from .errors import CutOffError, MalformedError, NoResponseError, TooLongError
from .sockets import AsyncSocket

HEAD_END = re.compile(rb"\n\r?\n")
_UNTIL_CLOSED = -1
# h11 has no public decoder for a body alone. After this head, its parser expects one in chunks.
_CHUNKED_HEAD = b"POST / HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n"


async def read_head(sock: AsyncSocket, max_bytes: int = limits.MAX_HEAD_BYTES) -> list[bytes]:
    """Read the lines of a message's head: the request line or status line, and the headers."""
    while True:
        sock.buffer = sock.buffer.lstrip(b"\r\n")
        if end := HEAD_END.search(sock.buffer, 0, max_bytes):
            head, sock.buffer = sock.buffer[: end.start()], sock.buffer[end.end() :]
            return head.removesuffix(b"\r").replace(b"\r\n", b"\n").split(b"\n")
        if len(sock.buffer) >= max_bytes:
            raise TooLongError(f"its headers are over the limit of {max_bytes >> 10} KiB")
        if not await sock.fill():
            raise EOFError


def _keeps_alive(message: Request | Response) -> bool:
    options = messages.list_items(message.headers, b"connection")
    return b"close" not in options and (message.is_http11 or b"keep-alive" in options)


class _Http1Stream:
    """Receives one body and sends another, on the same connection."""

    def __init__(self, sock: AsyncSocket) -> None:
        self.sock = sock
        self.body_pending = False
        self.trailers: Headers | None = None
        self._keep_alive = True
        self._sent_all = False
        self._left_to_read = 0
        self._chunked_in = self._chunked_out = False
        self._left_to_send: int | None = None
        self._head = b""  # It waits for the start of the body, to share its packet.

    @property
    def reusable(self) -> bool:
        return self._keep_alive and self._sent_all and not self.body_pending

    def switch_protocols(self) -> None:
        """From here on the connection carries another protocol, as a body with no end."""
        self._expect_body(_UNTIL_CLOSED)
        self._chunked_out, self._left_to_send = False, None
        self.sock.reset_unless_shut_down()

    async def receive(self) -> bytes:
        if not self.body_pending:
            return b""
        if self._chunked_in:
            return await self._receive_chunked()
        if self._left_to_read == _UNTIL_CLOSED:
            data = await self.sock.read()
            self.body_pending = bool(data)
            return data
        data = await self._receive_counted()
        self.body_pending = self._left_to_read > 0
        return data

    async def send(self, data: bytes) -> None:
        if self._left_to_send is not None:
            self._left_to_send = checks.count_body(self._left_to_send, len(data))
        head, self._head = self._head, b""
        await self.sock.write(
            head + (b"%x\r\n%s\r\n" % (len(data), data) if data and self._chunked_out else data)
        )

    async def end(self, trailers: Headers | None) -> None:
        checks.validate_body_end(self._left_to_send)
        if self._chunked_out:
            await self.sock.write(b"0\r\n%s\r\n" % bytes(trailers or b""))
        elif self._left_to_send is None:
            self.sock.shutdown_write()
        self._sent_all = True

    async def _receive_chunked(self) -> bytes:
        raise NotImplementedError

    async def _receive_counted(self) -> bytes:
        if not (data := await self.sock.read(self._left_to_read)):
            raise EOFError
        self._left_to_read -= len(data)
        return data

    def _expect_body(self, size: int | None) -> None:
        """Set the framing of the incoming body. None means chunked."""
        self.body_pending, self._left_to_read, self._chunked_in = size != 0, size or 0, size is None
        self._keep_alive &= size != _UNTIL_CLOSED

    def _frame_body(self, headers: Headers, has_body: bool, may_chunk: bool = True) -> None:
        """Set the framing of the outgoing body."""
        self._left_to_send = messages.content_length(headers) if has_body else 0
        self._chunked_out = self._left_to_send is None and may_chunk
        self._keep_alive &= self._left_to_send is not None or may_chunk
        self._sent_all = not has_body
        if self._chunked_out:
            headers["Transfer-Encoding"] = "chunked"
        elif self._left_to_send is None:
            self.sock.reset_unless_shut_down()


class ClientStream(_Http1Stream):
    is_body_at_hand = False  # Whether `send` will follow `send_response` at once.

    def __init__(self, sock: AsyncSocket, head: list[bytes]) -> None:
        super().__init__(sock)
        first_line = _read_request_line(checks.escape_non_ascii(head[0]))
        headers = _read_headers(head[1:])
        self.request = messages.request(*first_line, headers)
        self.response_started = False
        checks.validate_request(self.request)
        is_chunked = messages.value(headers, b"transfer-encoding")
        self._expect_body(None if is_chunked else messages.content_length(headers) or 0)
        self._keep_alive = _keeps_alive(self.request)
        if self._chunked_in:
            self._decoder = h11.Connection(h11.SERVER, limits.MAX_HEAD_BYTES)
            self._decoder.receive_data(_CHUNKED_HEAD)
            self._decoder.next_event()

    async def send_response(self, response: Response, has_body: bool) -> None:
        is_http11, headers = self.request.is_http11, response.headers
        if response.status_code >= 200:
            self.response_started = True
            self._frame_body(headers, has_body, may_chunk=is_http11)
            if not has_body and streams.may_have_body(self.request, response):
                headers["Content-Length"] = "0"
            if not self._keep_alive or not is_http11:
                headers["Connection"] = "keep-alive" if self._keep_alive else "close"
        elif not is_http11:
            return
        response.data.http_version = b"HTTP/1.1"
        self._head = messages.http1_head(
            b"HTTP/1.1 %d %s" % (response.status_code, response.data.reason), headers
        )
        if not (has_body and self.is_body_at_hand):
            await self.send(b"")

    def disable_keep_alive(self) -> None:
        self._keep_alive = False

    async def _receive_chunked(self) -> bytes:
        try:
            while (event := self._decoder.next_event()) is h11.NEED_DATA:
                if not (data := await self.sock.read(limits.MAX_HEAD_BYTES // 2)):
                    raise EOFError
                self._decoder.receive_data(data)
        except h11.RemoteProtocolError:
            raise MalformedError("the request's chunks or trailers are malformed or too long") from None
        if isinstance(event, h11.Data):
            return bytes(event.data)
        assert isinstance(event, h11.EndOfMessage)
        self.trailers, self.body_pending = Headers(event.headers.raw_items()) or None, False
        self.sock.buffer = self._decoder.trailing_data[0] + self.sock.buffer
        return b""


class OriginStream(_Http1Stream):
    _has_answered = _in_chunk = False

    @property
    def is_body_at_hand(self) -> bool:
        return bool(self.sock.buffer) and not self._chunked_in

    async def send_request(self, request: Request, has_body: bool) -> None:
        self._request, self.body_pending, data = request, True, request.data
        if not has_body:
            checks.validate_body_end(messages.content_length(data.headers))
        self._frame_body(data.headers, has_body)
        if messages.value(data.headers, b"te"):
            data.headers.add("Connection", "TE")
        origin = b"%s://%s" % (data.scheme, data.authority) if data.authority else b""
        head = messages.http1_head(b"%s %s%s HTTP/1.1" % (data.method, origin, data.path), data.headers)
        with suppress(OSError):  # `read_response` learns why: there may be an answer, or a TLS alert.
            await self.sock.write(head)

    async def read_response(self) -> Response:
        response = responses.parse_head(await self._read_head())
        self._has_answered = True
        is_chunked, length = responses.repair_framing(response), messages.content_length(response.headers)
        if not streams.may_have_body(self._request, response):
            self._expect_body(0)
        else:
            self._expect_body(None if is_chunked else _UNTIL_CLOSED if length is None else length)
        self._keep_alive &= _keeps_alive(response)
        return response

    async def _read_head(self) -> list[bytes]:
        try:
            await self.sock.wait_readable()
            return await read_head(self.sock, limits.MAX_RESPONSE_HEAD_BYTES)
        except (EOFError, ConnectionError) as error:
            rest, self.sock.buffer, self._keep_alive = self.sock.buffer, b"", False
            if rest.endswith(b"\n") and isinstance(error, EOFError):  # Only the empty line is missing.
                return rest.splitlines()
            if rest:
                responses.parse_head(rest.splitlines())  # It may not be HTTP at all.
            if rest or self._has_answered:
                raise CutOffError(
                    "it closed the connection before the end of its response's headers"
                ) from None
            ended = "closed" if isinstance(error, EOFError) else "reset"
            raise NoResponseError(f"it {ended} the connection without an answer") from None

    async def _receive_chunked(self) -> bytes:
        if not self._left_to_read:
            if self._in_chunk and (await self.sock.read_line()).strip():
                raise MalformedError("its response has a chunk that is longer than its size")
            self._left_to_read, self._in_chunk = responses.chunk_size(await self.sock.read_line()), True
        if self._left_to_read:
            return await self._receive_counted()
        lines, size = [], 0
        while line := await self.sock.read_line():
            lines.append(line)
            if (size := size + len(line)) > limits.MAX_HEAD_BYTES:
                raise TooLongError("its response's trailers are too long")
        self.trailers, self.body_pending = responses.parse_fields(lines) or None, False
        return b""
