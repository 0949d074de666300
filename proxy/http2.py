"""HTTP/2 streams, with backpressure: a window reopens only as the other side of the proxy takes the data."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from h2.settings import SettingCodes, Settings
from hyperframe.frame import Frame, GoAwayFrame
from mitmproxy.http import Headers, Request, Response
from mitmproxy.net.http.status_codes import RESPONSES

from . import checks, limits
from .sockets import AsyncSocket

PREFACE = b"PRI * HTTP/2.0"
# Window sizes, (stream, connection). An origin is far away, so it needs more in flight than a client does.
_CLIENT_WINDOWS, _ORIGIN_WINDOWS = (256 << 10, 2 << 20), (2 << 20, 16 << 20)
HeaderFields = Iterable[tuple[bytes, bytes]]


class GracefulGoawayConnection(H2Connection):
    """h2 treats GOAWAY as the end of the connection, but a server sends it before its last responses."""

    def _receive_goaway_frame(self, frame: GoAwayFrame) -> tuple[list[Frame], list[events.Event]]:
        event = events.ConnectionTerminated()
        event.last_stream_id = frame.last_stream_id
        return [], [event]


class Http2Connection:
    """A connection to an origin or, if `serve` is given, from a client. `serve` is called for each request."""

    def __init__(self, sock: AsyncSocket, serve: Callable[["Http2Stream"], None] | None = None) -> None:
        self.sock, self._serve = sock, serve
        stream_window, window = _CLIENT_WINDOWS if serve else _ORIGIN_WINDOWS
        self.h2 = GracefulGoawayConnection(H2Configuration(client_side=serve is None))
        settings = {
            SettingCodes.ENABLE_PUSH: 0,
            SettingCodes.MAX_CONCURRENT_STREAMS: limits.MAX_STREAMS,
            SettingCodes.MAX_HEADER_LIST_SIZE: limits.MAX_HEAD_BYTES,
            SettingCodes.INITIAL_WINDOW_SIZE: stream_window,
            SettingCodes.MAX_FRAME_SIZE: limits.MAX_READ_BYTES,
        }
        self.h2.local_settings = Settings(client=serve is None, initial_values=settings)
        self.h2.max_inbound_frame_size = limits.MAX_READ_BYTES
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(window)
        self.streams: dict[int, Http2Stream] = {}
        self.open = True
        self._write_lock = asyncio.Lock()
        self._pending = asyncio.Event()
        self._unsent = memoryview(b"")

    def has_room(self) -> bool:
        return self.open and len(self.streams) < self.h2.remote_settings.max_concurrent_streams

    async def run(self) -> None:
        writer = asyncio.create_task(self._write_pending())
        try:
            await self.flush()
            while data := await self.sock.read():
                for event in self.h2.receive_data(data):
                    self._handle(event)
                # Ping flood: a client that never reads must not make our replies pile up. An origin is
                # always read, or two sides that both write could deadlock.
                await self.flush() if self._serve else self.flush_soon()
        except H2Error:
            with suppress(OSError):
                await self.flush()
        except OSError:
            pass
        finally:
            self.open = False
            writer.cancel()
            for stream in list(self.streams.values()):
                stream.fail()

    async def flush(self) -> None:
        async with self._write_lock:
            # The rest is kept here, so that a stream that is cancelled never leaves half a frame.
            while unsent := self._unsent or memoryview(self.h2.data_to_send()):
                self._unsent = unsent
                self._unsent = unsent[await self.sock.write_some(unsent) :]

    def flush_soon(self) -> None:
        self._pending.set()

    async def _write_pending(self) -> None:
        with suppress(OSError):
            while await self._pending.wait():
                self._pending.clear()
                await self.flush()

    def _handle(self, event: events.Event) -> None:
        stream = self.streams.get(getattr(event, "stream_id", 0))
        if isinstance(event, events.RequestReceived) and self._serve:
            stream = Http2Stream(self, event.stream_id)
            stream.on_request(event.headers, ended=bool(event.stream_ended))
            self._serve(stream)
        elif isinstance(event, events.ConnectionTerminated):
            self.open = False
            for stream_id, affected in list(self.streams.items()):
                if not self._serve and stream_id > (event.last_stream_id or 0):
                    affected.fail()
        elif stream:
            stream.handle(event)
        elif isinstance(event, events.DataReceived):
            self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
        elif isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
            for affected in self.streams.values():
                affected.changed.set()


class Http2Stream:
    request: Request

    def __init__(self, connection: Http2Connection, stream_id: int = 0) -> None:
        self._connection, self._h2 = connection, connection.h2
        self._stream_id = stream_id or self._h2.get_next_available_stream_id()
        connection.streams[self._stream_id] = self
        self.trailers: Headers | None = None
        self.response_started = False
        self.changed = asyncio.Event()
        self.on_failure: Callable[[], object] = lambda: None
        self._heads: deque[HeaderFields] = deque()
        self._data = bytearray()
        self._unacknowledged = 0
        self._ended = self._failed = self._sent_all = False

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
            self._heads.append(event.headers)
        elif isinstance(event, events.TrailersReceived):
            self.trailers = Headers(event.headers)
        elif isinstance(event, events.StreamEnded):
            self._ended = True
        elif isinstance(event, events.StreamReset):
            self.fail()
        self.changed.set()

    def fail(self) -> None:
        self._failed = True
        self.changed.set()
        self.on_failure()

    def read_request(self) -> None:
        """Raises ValueError for a malformed request, which could smuggle another when sent on as HTTP/1."""
        pseudo, headers = _split_pseudo_headers(self._heads.popleft())
        method, scheme, authority, path = (
            pseudo.get(name, b"") for name in (b":method", b":scheme", b":authority", b":path")
        )
        self.request = Request(
            "", 0, method, scheme, authority, path, b"HTTP/2.0", headers, None, None, time.time(), None
        )
        checks.validate_message(self.request)

    async def send_response(self, response: Response, has_body: bool) -> None:
        self.response_started = response.status_code >= 200
        self._send_head(
            [(b":status", b"%d" % response.status_code)],
            response.headers,
            self.response_started and not has_body,
        )

    async def send_request(self, request: Request, has_body: bool) -> None:
        data, headers = request.data, request.headers
        pseudo = {b":method": data.method, b":scheme": data.scheme, b":path": data.path}
        pseudo[b":authority"] = headers["host"].encode()
        kept = Headers([field for field in headers.fields if field[0].lower() != b"host"])
        self._send_head(pseudo.items(), kept, not has_body)

    async def read_response(self) -> Response:
        await self._wait_until(lambda: self._heads)
        pseudo, headers = _split_pseudo_headers(self._heads.popleft())
        status = int(pseudo[b":status"])
        reason = RESPONSES.get(status, "").encode()
        response = Response(b"HTTP/2.0", status, reason, headers, None, None, time.time(), None)
        checks.validate_message(response)
        return response

    async def receive(self) -> bytes:
        while not self._data and not self._ended:
            self._acknowledge()  # Padding uses the window too.
            await self._wait_until(lambda: self._unacknowledged or self._ended)
        data, self._data = bytes(self._data), bytearray()
        self._acknowledge()
        return data

    async def send(self, data: bytes) -> None:
        while data:
            await self._wait_until(lambda: not self._failed and self._window() > 0)
            size, step = min(len(data), self._window()), self._h2.max_outbound_frame_size
            for start in range(0, size, step):
                self._h2.send_data(self._stream_id, data[start : min(start + step, size)])
            data = data[size:]
            await self._connection.flush() if size > 4096 else self._connection.flush_soon()

    async def end(self, trailers: Headers | None) -> None:
        if trailers:
            self._send_head((), trailers, True)
        else:
            self._h2.end_stream(self._stream_id)
            self._sent_all = True
            self._connection.flush_soon()

    def close(self) -> None:
        del self._connection.streams[self._stream_id]
        with suppress(H2Error):
            self._acknowledge()
            if not (self._ended and self._sent_all):
                code = ErrorCodes.NO_ERROR if self._sent_all and self.response_started else ErrorCodes.CANCEL
                self._h2.reset_stream(self._stream_id, code)
                self._connection.flush_soon()

    def _window(self) -> int:
        return self._h2.local_flow_control_window(self._stream_id)

    def _send_head(self, pseudo: HeaderFields, headers: Headers, end_stream: bool) -> None:
        self._h2.send_headers(self._stream_id, [*pseudo, *headers.fields], end_stream=end_stream)
        self._sent_all = end_stream
        self._connection.flush_soon()

    def _acknowledge(self) -> None:
        if self._unacknowledged:
            self._h2.acknowledge_received_data(self._unacknowledged, self._stream_id)
            self._unacknowledged = 0
            self._connection.flush_soon()

    async def _wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            if self._failed:
                raise EOFError
            self.changed.clear()
            await self.changed.wait()


def _split_pseudo_headers(fields: HeaderFields) -> tuple[dict[bytes, bytes], Headers]:
    pseudo = {name: value for name, value in fields if name.startswith(b":")}
    return pseudo, Headers([(name, value) for name, value in fields if name not in pseudo])
