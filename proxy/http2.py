"""HTTP/2 streams, with backpressure: a stream's window reopens only as the other side of the proxy takes the data.

The connection's window reopens at once, so that a stream that nobody reads cannot stall the others.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import FrameTooLargeError, H2Error
from h2.frame_buffer import FrameBuffer
from h2.settings import SettingCodes, Settings
from hpack.hpack import Encoder, encode_integer
from hyperframe.frame import Frame, GoAwayFrame, SettingsFrame
from mitmproxy.http import Headers, Request, Response
from mitmproxy.net.http.status_codes import RESPONSES

from . import checks, errors, limits, messages, responses
from .errors import CutOffError, MalformedError, NoResponseError, UnprocessedError
from .sockets import AsyncSocket

PREFACE = b"PRI * HTTP/2.0"
_CONNECTION_WINDOW = 1 << 30
# A stream's window starts small and grows as it is read, within a total for its connection. (Start, most, total.)
# An origin is far away, so it needs more in flight than a client does.
_CLIENT_WINDOWS, _ORIGIN_WINDOWS = (65535, 512 << 10, 2 << 20), (128 << 10, 4 << 20, 16 << 20)
_CLIENT_FRAME_BYTES, _FRAME_HEADER_BYTES = 16384, 9
_KNOWN_SETTINGS = frozenset(SettingCodes)
_MAX_UNREAD_INTERIM_BYTES = 32 << 10  # No window bounds 1xx responses, so those beyond this are dropped.
_MAX_UNSENT_REPLIES = 10000
HeaderFields = Iterable[tuple[bytes, bytes]]


class _PlainEncoder(Encoder):
    def encode(self, headers: Any, huffman: bool = False) -> bytes:
        """hpack's Huffman coding takes quadratic time: seconds for one long value."""
        return super().encode(headers, huffman)


class _LiteralEncoder(Encoder):
    def encode(self, headers: Any, huffman: bool = False) -> bytes:
        """For a client, which is too near for compression to pay. RFC 7541 section 6.2.3."""
        pieces = [super().encode(())]  # Any change of the table's size.
        for name, value in headers:
            pieces += b"\x10", _hpack_length(len(name)), name, _hpack_length(len(value)), value
        return b"".join(pieces)


@lru_cache(maxsize=512)
def _hpack_length(size: int) -> bytes:
    return bytes(encode_integer(size, 7))


class PatchedH2Connection(H2Connection):
    """h2, without what would let a peer exhaust the proxy, or break a graceful close."""

    MAX_CLOSED_STREAMS = 4096

    def __init__(self, config: H2Configuration) -> None:
        super().__init__(config)
        self.encoder = _PlainEncoder() if config.client_side else _LiteralEncoder()

    def release(self) -> None:
        """Its reference cycles would keep these until the next full garbage collection."""
        self.clear_outbound_data_buffer()
        self.incoming_buffer = FrameBuffer()
        self._closed_streams.clear()

    def _receive_settings_frame(self, frame: SettingsFrame) -> tuple[list[Frame], list[events.Event]]:
        """h2 would store each of 65,536 unknown settings."""
        frame.settings = {code: value for code, value in frame.settings.items() if code in _KNOWN_SETTINGS}
        return super()._receive_settings_frame(frame)

    def _receive_goaway_frame(self, frame: GoAwayFrame) -> tuple[list[Frame], list[events.Event]]:
        """h2 treats GOAWAY as the end of the connection, but a server sends it before its last responses."""
        event = events.ConnectionTerminated()
        event.last_stream_id, event.error_code = frame.last_stream_id, frame.error_code
        return [], [event]


class Http2Connection:
    """A connection to an origin or, if `serve` is given, from a client. `serve` is called for each request."""

    def __init__(self, sock: AsyncSocket, serve: Callable[["Http2Stream"], None] | None = None) -> None:
        self.sock, self._serve = sock, serve
        self.first_window, self.max_window, self.spare_window = _CLIENT_WINDOWS if serve else _ORIGIN_WINDOWS
        # `responses.py` repairs a response's fields, where h2 would end the whole connection.
        config = H2Configuration(client_side=serve is None, validate_inbound_headers=serve is not None)
        config.validate_outbound_headers = config.normalize_outbound_headers = serve is None
        self.h2 = PatchedH2Connection(config)
        self._frame_bytes = _CLIENT_FRAME_BYTES if serve else limits.MAX_READ_BYTES
        head_bytes = limits.MAX_HEAD_BYTES if serve else limits.MAX_RESPONSE_HEAD_BYTES
        settings = {
            SettingCodes.ENABLE_PUSH: 0,
            SettingCodes.MAX_CONCURRENT_STREAMS: limits.MAX_STREAMS,
            SettingCodes.MAX_HEADER_LIST_SIZE: head_bytes,
            SettingCodes.INITIAL_WINDOW_SIZE: self.first_window,
            SettingCodes.MAX_FRAME_SIZE: self._frame_bytes,
        }
        self.h2.local_settings = Settings(client=serve is None, initial_values=settings)
        self.h2.max_inbound_frame_size, self.h2.decoder.max_header_list_size = self._frame_bytes, head_bytes
        self.h2.initiate_connection()
        self._reopen_window()
        self.streams: dict[int, Http2Stream] = {}
        self.open = True
        self.settled = asyncio.Event()  # Set once the peer's limits are known, or the connection has ended.
        self.resets_left = limits.MAX_RESETS
        self._goaway = ""
        self._write_lock = asyncio.Lock()
        self._pending = asyncio.Event()
        self._unsent = memoryview(b"")
        self._unsent_replies = 0

    @property
    def is_blocked(self) -> bool:
        """Whether a write is waiting for the peer to read."""
        return bool(self._unsent)

    def has_room(self) -> bool:
        return self.open and len(self.streams) < self.h2.remote_settings.max_concurrent_streams

    async def run(self) -> Exception | None:
        """Returns the error, if the peer broke the protocol."""
        writer = asyncio.create_task(self._write_pending())
        ending: Exception = EOFError()
        try:
            await self.flush()
            # A client's small frames can unpack to large requests, so few are taken at a time.
            while data := await self.sock.read(self._frame_bytes + _FRAME_HEADER_BYTES):
                self._receive(data)
                # Ping flood: a client that never reads must not make our replies pile up. An origin is
                # always read, or two sides that both write could deadlock.
                await self.flush() if self._serve else self.flush_soon()
                if self._unsent_replies:  # While there is always more to read, the writer would get no turn.
                    await asyncio.sleep(0)
                while self._serve and len(self.streams) > limits.MAX_STREAMS:  # Some have been reset.
                    await asyncio.sleep(0.001)
        except (H2Error, ValueError) as error:
            ending = error
            with suppress(H2Error, OSError):
                if not isinstance(error, H2Error):
                    self.h2.close_connection(ErrorCodes.ENHANCE_YOUR_CALM)
                async with asyncio.timeout(1):
                    await self.flush()
            return error
        except OSError as error:
            ending = error
        finally:
            self.open = False
            self.settled.set()
            writer.cancel()
            self.h2.release()
            self._unsent, self.sock.buffer = memoryview(b""), b""
            for stream in list(self.streams.values()):
                kind = CutOffError if stream.has_head or isinstance(ending, H2Error) else NoResponseError
                stream.fail(kind(errors.describe(ending) + self._goaway))
        return None

    async def flush(self) -> None:
        async with self._write_lock:
            # The rest is kept here, so that a stream that is cancelled never leaves half a frame.
            while unsent := self._unsent or memoryview(self.h2.data_to_send()):
                self._unsent = unsent
                self._unsent = unsent[await self.sock.write_some(unsent) :]
            self._unsent_replies = 0

    def flush_soon(self) -> None:
        self._pending.set()

    async def _write_pending(self) -> None:
        with suppress(OSError):
            while await self._pending.wait():
                self._pending.clear()
                await self.flush()

    def _receive(self, data: bytes) -> None:
        for event in self.h2.receive_data(data):
            self._handle(event)
        # h2 would buffer up to 16 MiB of a frame before it looked at the length.
        if len(self.h2.incoming_buffer._data) > self._frame_bytes + _FRAME_HEADER_BYTES:
            self.h2.close_connection(ErrorCodes.FRAME_SIZE_ERROR)
            raise FrameTooLargeError
        self._reopen_window()

    def _reopen_window(self) -> None:
        if (window := self.h2.inbound_flow_control_window) < _CONNECTION_WINDOW // 2:
            self.h2.increment_flow_control_window(_CONNECTION_WINDOW - window)

    def _handle(self, event: events.Event) -> None:
        stream = self.streams.get(getattr(event, "stream_id", 0))
        if isinstance(event, events.RequestReceived) and self._serve:
            stream = Http2Stream(self, event.stream_id)
            stream.on_request(event.headers, ended=bool(event.stream_ended))
            self._serve(stream)
        elif stream:
            if self._serve and isinstance(event, events.StreamReset) and not stream.response_started:
                self.resets_left -= 1
                if self.resets_left < 0:  # Rapid reset (CVE-2023-44487).
                    raise MalformedError("it reset too many HTTP/2 requests")
            stream.handle(event)
        elif isinstance(event, events.ConnectionTerminated):
            self.open, self._goaway = False, f", after a GOAWAY with {_name_of(event.error_code)}"
            for stream_id, affected in list(self.streams.items()):
                if not self._serve and stream_id > (event.last_stream_id or 0) and not affected.has_head:
                    affected.fail(
                        UnprocessedError("it was closing the connection, and did not take the request")
                    )
        elif isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
            self.settled.set()
            for affected in self.streams.values():
                affected.changed.set()
        if isinstance(event, events.PingReceived | events.RemoteSettingsChanged):
            self._unsent_replies += 1
            if self._unsent_replies > _MAX_UNSENT_REPLIES and self.is_blocked:
                raise MalformedError("it sent a flood of HTTP/2 pings or settings, and read no reply")


class Http2Stream:
    request: Request

    def __init__(self, connection: Http2Connection, stream_id: int = 0) -> None:
        self._connection, self._h2 = connection, connection.h2
        self._stream_id = stream_id or self._h2.get_next_available_stream_id()
        connection.streams[self._stream_id] = self
        self.trailers: Headers | None = None
        self.response_started = self.has_head = False
        self.changed = asyncio.Event()
        self.on_failure: Callable[[], object] = lambda: None
        # For a stream that is closed before its end. Some clients take a cancelled response for a whole one.
        self.reset_code = ErrorCodes.INTERNAL_ERROR if stream_id else ErrorCodes.CANCEL
        self._heads: deque[HeaderFields] = deque()
        self._data = bytearray()
        self._unacknowledged = self._window_growth = self._head_bytes = 0
        self._ended = self._sent_all = False
        self._failure: Exception | None = None

    @property
    def body_pending(self) -> bool:
        return bool(self._data or self.trailers) or not self._ended

    def on_request(self, head: HeaderFields, ended: bool) -> None:
        self._heads.append(head)
        self._ended = ended

    def handle(self, event: events.Event) -> None:
        if isinstance(event, events.DataReceived):
            self._data += event.data
            self._unacknowledged += event.flow_controlled_length
        elif isinstance(event, events.ResponseReceived | events.InformationalResponseReceived):
            self.has_head = True
            self._head_bytes += sum(len(name) + len(value) + 64 for name, value in event.headers)
            if isinstance(event, events.ResponseReceived) or self._head_bytes <= _MAX_UNREAD_INTERIM_BYTES:
                self._heads.append(event.headers)
        elif isinstance(event, events.TrailersReceived):
            is_request = not self._h2.config.client_side
            self.trailers = Headers(event.headers) if is_request else responses.repair_fields(event.headers)
        elif isinstance(event, events.StreamEnded):
            self._ended = True
        elif isinstance(event, events.StreamReset):
            is_refusal = event.error_code == ErrorCodes.REFUSED_STREAM and event.remote_reset
            kind = UnprocessedError if is_refusal and not self.has_head else CutOffError
            self.fail(kind(f"the HTTP/2 stream was reset with {_name_of(event.error_code)}"))
        self.changed.set()

    def fail(self, failure: Exception) -> None:
        self._failure = self._failure or failure
        self.changed.set()
        self.on_failure()

    def read_request(self) -> None:
        """Raises ValueError for a malformed request, which could smuggle another when sent on as HTTP/1."""
        fields = list(self._heads.popleft())
        pseudo = {name: value for name, value in fields if name.startswith(b":")}
        method, scheme, authority, path = (
            pseudo.get(name, b"") for name in (b":method", b":scheme", b":authority", b":path")
        )
        headers = messages.headers([field for field in fields if field[0] not in pseudo])
        self.request = messages.request("", 0, method, scheme, authority, path, b"HTTP/2.0", headers)
        checks.validate_request(self.request)
        if not self.body_pending:
            checks.validate_body_end(messages.content_length(headers))

    async def send_response(self, response: Response, has_body: bool) -> None:
        self.response_started = response.status_code >= 200
        self._connection.resets_left = min(self._connection.resets_left + 1, limits.MAX_RESETS)
        status = [(b":status", b"%d" % response.status_code)]
        self._send_head(status, response.headers, self.response_started and not has_body)
        if not self.response_started:  # No window bounds interim responses.
            await self._connection.flush()

    async def send_request(self, request: Request, has_body: bool) -> None:
        data, headers = request.data, request.headers
        pseudo = {b":method": data.method, b":scheme": data.scheme, b":path": data.path}
        pseudo[b":authority"] = headers["host"].encode()
        kept = messages.headers([field for field in headers.fields if field[0].lower() != b"host"])
        self._send_head(pseudo.items(), kept, not has_body)

    async def read_response(self) -> Response:
        if not self._heads:
            self._head_bytes = 0
        await self._wait_until(lambda: self._heads)
        fields = list(self._heads.popleft())
        status = dict(fields).get(b":status", b"")
        if not (len(status) == 3 and status.isdigit() and status >= b"100"):
            raise MalformedError("its HTTP/2 response has no valid status")
        reason, headers = RESPONSES.get(int(status), "").encode(), responses.repair_fields(fields)
        response = messages.response(b"HTTP/2.0", int(status), reason, headers)
        responses.repair_framing(response)
        return response

    async def receive(self) -> bytes:
        while not self._data and not self._ended:
            self._acknowledge()  # Padding uses the window too.
            await self._wait_until(lambda: self._unacknowledged or self._ended)
        data, self._data = bytes(self._data), bytearray()
        self._acknowledge()
        return data

    async def send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            await self._wait_until(lambda: not self._failure and self._window() > 0)
            size = min(len(rest), self._window(), limits.MAX_READ_BYTES)
            for start in range(0, size, step := self._h2.max_outbound_frame_size):
                self._h2.send_data(self._stream_id, rest[start : min(start + step, size)])
            rest = rest[size:]
            # A peer with a huge window that reads nothing must not make small pieces pile up.
            is_backed_up = size > 4096 or self._connection.is_blocked
            await self._connection.flush() if is_backed_up else self._connection.flush_soon()

    async def end(self, trailers: Headers | None) -> None:
        if trailers:
            self._send_head((), trailers, True)
        else:
            self._h2.end_stream(self._stream_id)
            self._sent_all = True
            self._connection.flush_soon()
        if not self._connection.is_blocked:  # The peer need not wait for what we do next, such as logging.
            await self._connection.flush()

    def close(self) -> None:
        del self._connection.streams[self._stream_id]
        self._connection.spare_window += self._window_growth
        # These close reference cycles, which would keep the request and its buffers until a garbage collection.
        self.on_failure, self._failure = lambda: None, None
        self._data.clear()
        self._heads.clear()
        if not (self._ended and self._sent_all):
            with suppress(H2Error):
                code = ErrorCodes.NO_ERROR if self._sent_all and self.response_started else self.reset_code
                self._h2.reset_stream(self._stream_id, code)
                self._connection.flush_soon()

    def _window(self) -> int:
        return self._h2.local_flow_control_window(self._stream_id)

    def _send_head(self, pseudo: HeaderFields, headers: Headers, end_stream: bool) -> None:
        fields = [(name.lower(), value) for name, value in headers.fields]
        self._h2.send_headers(self._stream_id, [*pseudo, *fields], end_stream=end_stream)
        self._sent_all = end_stream
        self._connection.flush_soon()

    def _acknowledge(self) -> None:
        connection, taken = self._connection, self._unacknowledged
        self._unacknowledged = 0
        if taken and not (self._ended or self._failure):
            room = connection.max_window - connection.first_window - self._window_growth
            growth = min(taken, room, connection.spare_window)
            self._window_growth += growth
            connection.spare_window -= growth
            with suppress(H2Error, KeyError):  # The connection is ending.
                self._h2.increment_flow_control_window(taken + growth, self._stream_id)
            connection.flush_soon()

    async def _wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            if self._failure:
                raise self._failure
            self.changed.clear()
            await self.changed.wait()


def _name_of(code: int | None) -> str:
    return next((known.name for known in ErrorCodes if known == code), "an unknown error")
