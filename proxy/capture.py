"""Records inspected requests as mitmproxy flows, and sends each to the launcher for the capture file.

It sees a request before secrets are put in, and a response after they are taken out.
"""

import json
import time
import zlib
from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress

import brotli
from mitmproxy import connection, flow, http
from mitmproxy.http import Headers, HTTPFlow, Request, Response
from mitmproxy.net.encoding import zstd  # type: ignore[attr-defined]  # Python's own, or its backport.
from mitmproxy.websocket import WebSocketData, WebSocketMessage
from wsproto.frame_protocol import Opcode

from sandbox.egress.settings import ProxySettings

from . import checks, limits, streams, websocket
from .access_log import TransferOutcome
from .errors import MalformedError
from .launcher import Launcher
from .secrets import SecretInjector

_PIECE_BYTES = 1 << 20
_MAX_MEMBERS = 1000  # Of a body that is several compressed streams in a row.
_ANY_ZLIB_HEADER = 47
_MAX_MESSAGES, _MAX_MESSAGE_BYTES = 10_000, 32 << 20  # Of one WebSocket, in all.


def new_flow(request: Request) -> HTTPFlow:
    """For a request that has been through `checks.normalise_request`."""
    client = connection.Client(
        peername=("127.0.0.1", 0), sockname=("127.0.0.1", 0), timestamp_start=time.time()
    )
    made = HTTPFlow(client, connection.Server(address=(request.host, request.port)))
    made.request = request
    for side in (client, made.server_conn) if request.scheme == "https" else ():
        side.tls, side.sni, side.timestamp_tls_setup = True, request.host, request.timestamp_start
    return made


class FlowRecorder:
    """The capture of one run."""

    def __init__(self, settings: ProxySettings, launcher: Launcher) -> None:
        assert settings.capture
        self.max_body_bytes, self._launcher = settings.capture.max_body_bytes, launcher
        self.unfinished: dict[CaptureFilter, None] = {}
        self._redactor = SecretInjector(settings.secrets)
        # A body is redacted before it is cut, so that no part of a secret is left at its end.
        self.kept_bytes = self.max_body_bytes + self._redactor.longest
        self._encode = _encoder(settings.capture.is_har)

    def save(self, made: HTTPFlow) -> None:
        made.request.data.path = self._redactor.redact_bytes(made.request.data.path)
        for message in filter(None, (made.request, made.response)):
            for headers in filter(None, (message.headers, message.trailers)):
                self._redactor.redact(headers)
        if made.response:
            self._redactor.redact_head(made.response)
        try:
            encoded = self._encode(made)
        except Exception as error:  # mitmproxy parses cookies, forms and charsets for HAR.
            self._launcher.debug("a flow cannot be encoded", error)
            self._launcher.warn(
                f"a request to {made.request.host} is missing from the capture: it cannot be encoded"
            )
            return
        for start in range(0, len(encoded), _PIECE_BYTES):
            piece = b64encode(encoded[start : start + _PIECE_BYTES]).decode()
            self._launcher.tell("capture", piece=piece, is_last=start + _PIECE_BYTES >= len(encoded))

    def shorten(self, data: bytes, is_whole: bool) -> tuple[bytes, bool]:
        """Redact and cut a body or a message. Also returns whether it is still whole."""
        data = self._redactor.redact_bytes(data)
        return data[: self.max_body_bytes], is_whole and len(data) <= self.max_body_bytes

    def set_body(self, message: http.Message, kept: limits.KeptBytes) -> bool:
        """Returns whether it is whole. It stays compressed only if it unpacks whole, and holds no secret."""
        raw, coding = bytes(kept.data), message.headers.get("content-encoding", "").strip().lower()
        plain = _decompress(coding, raw, self.kept_bytes + 1) if coding and raw else raw
        body, is_whole = self.shorten(raw if plain is None else plain, kept.is_whole)
        if coding and is_whole and body == plain and self.shorten(raw, True) == (raw, True):
            body = raw
        elif coding:  # Under another name, so that no viewer unpacks a decompression bomb.
            message.headers["X-Sandbox-Content-Encoding"] = message.headers.pop("content-encoding")
        message.raw_content, message.timestamp_end = body, message.timestamp_end or time.time()
        return is_whole

    def close(self) -> None:
        for unfinished in list(self.unfinished):
            if not unfinished.outcome:  # Otherwise that has the error, if there is one.
                unfinished.on_error("the run ended")
            unfinished.close()


class CaptureFilter(streams.ClientFilter):
    """Records one exchange."""

    def __init__(self, capture: FlowRecorder, client: streams.ClientSide) -> None:
        super().__init__(client)
        self.outcome: TransferOutcome | None = None
        self._capture, self._flow = capture, new_flow(self.request.copy())
        self._flow.request.headers = checks.strip_proxy_fields(self.request.headers)
        self._flow.request.data.authority = b""
        self._flow.request.timestamp_end = None if client.body_pending else self.request.timestamp_start
        self._bodies = [limits.KeptBytes(capture.kept_bytes, share=0.6) for _ in range(2)]
        self._messages: list[_MessageLog] = []
        capture.unfinished[self] = None

    async def receive(self) -> bytes:
        data = await super().receive()
        self._keep(0, data)
        if not (data and self.body_pending) and not self._messages:
            self._flow.request.trailers = self.trailers and Headers(self.trailers.fields)
            self._flow.request.timestamp_end = time.time()
        return data

    async def send_response(self, response: Response, has_body: bool) -> None:
        if response.status_code >= 200 or response.status_code == 101:
            self._flow.response = response.copy()
            self._flow.request.timestamp_end = self._flow.request.timestamp_end or response.timestamp_start
        if response.status_code == 101:
            self._flow.websocket = WebSocketData()
            self._messages = [
                _MessageLog(self._capture, self._flow.websocket, side) for side in (True, False)
            ]
        await super().send_response(response, has_body)

    async def send(self, data: bytes) -> None:
        self._keep(1, data)
        await super().send(data)

    async def end(self, trailers: Headers | None) -> None:
        if self._flow.response:
            self._flow.response.trailers = trailers and Headers(trailers.fields)
        await super().end(trailers)

    def on_error(self, message: str) -> None:
        self._flow.error = self._flow.error or flow.Error(message)

    def close(self) -> None:
        if self._capture.unfinished.pop(self, True):
            return
        made, outcome = self._flow, self.outcome
        bodies = zip(("request", "response"), (made.request, made.response), self._bodies, strict=True)
        cut = [
            name for name, message, kept in bodies if message and not self._capture.set_body(message, kept)
        ]
        cut += ["WebSocket messages"] * any(not log.is_whole for log in self._messages)
        if cut:
            made.comment = f"truncated: {', '.join(cut)}"
        if made.websocket:
            made.websocket.timestamp_end = time.time()
        if outcome:
            made.metadata["id"] = outcome.id
            made.server_conn.peername = (outcome.address, made.request.port) if outcome.address else None
            if outcome.error:
                self.on_error(outcome.error)
        self._capture.save(made)
        for kept in self._bodies:
            kept.release()
        for log in self._messages:
            log.release()

    def _keep(self, side: int, data: bytes) -> None:
        (self._messages or self._bodies)[side].add(data)


class _MessageLog:
    """Adds the messages of one direction to a flow."""

    def __init__(self, capture: FlowRecorder, data: WebSocketData, from_client: bool) -> None:
        self.is_whole = True
        self._capture, self._data, self._from_client = capture, data, from_client
        self._reader: websocket.FrameReader | None = websocket.FrameReader(from_client)
        self._current = limits.KeptBytes(capture.kept_bytes, share=0.6)
        self._all = limits.KeptBytes(_MAX_MESSAGE_BYTES // 2, share=0.6)

    def add(self, data: bytes) -> None:
        try:
            for frame in self._reader.read(data) if self._reader else ():
                if isinstance(frame.payload, tuple):
                    if self._data.closed_by_client is None:
                        self._data.closed_by_client, self._data.close_code = (
                            self._from_client,
                            int(frame.payload[0]),
                        )
                        self._data.close_reason = self._capture.shorten(frame.payload[1].encode(), True)[
                            0
                        ].decode(errors="ignore")
                elif not frame.opcode.iscontrol():
                    self._current.add(websocket.payload_of(frame))
                    if frame.message_finished:
                        self._finish(frame.opcode)
        except MalformedError:
            self._reader, self.is_whole = None, False

    def release(self) -> None:
        self._current.release()
        self._all.release()

    def _finish(self, opcode: Opcode) -> None:
        content, is_whole = self._capture.shorten(bytes(self._current.data), self._current.is_whole)
        self._current.release()
        self._current = limits.KeptBytes(self._capture.kept_bytes, share=0.6)
        self._all.add(content)
        if opcode == Opcode.TEXT:
            content = content.decode(errors="ignore").encode()  # It may be cut inside a character.
        if is_kept := self._all.is_whole and len(self._data.messages) < _MAX_MESSAGES:
            self._data.messages.append(WebSocketMessage(opcode, self._from_client, content))
        self.is_whole &= is_whole and is_kept


def _encoder(is_har: bool) -> Callable[[HTTPFlow], bytes]:
    """These take long to import, so only a run with a capture does, before its proxy is confined."""
    if not is_har:
        from mitmproxy.io import tnetstring

        return lambda made: tnetstring.dumps(made.get_state())
    from mitmproxy.addons.savehar import SaveHar

    return lambda made: json.dumps(SaveHar().flow_entry(made, set()) | {"comment": made.comment}).encode()


def _decompress(coding: str, data: bytes, max_bytes: int) -> bytes | None:
    """The start of what `data` unpacks to, even if it is cut short. None if it cannot be unpacked."""
    with suppress(zlib.error, brotli.error, zstd.ZstdError):
        if coding == "br":
            return bytes(brotli.Decompressor().process(data, output_buffer_limit=max_bytes))
        plain = bytearray()
        for _ in range(_MAX_MEMBERS) if coding in ("gzip", "x-gzip", "deflate", "zstd") else ():
            unpacker = zstd.ZstdDecompressor() if coding == "zstd" else zlib.decompressobj(_ANY_ZLIB_HEADER)
            plain += unpacker.decompress(data, max_bytes - len(plain))
            if not (data := unpacker.unused_data) or len(plain) >= max_bytes:
                return bytes(plain)
    return data if coding == "identity" else None
