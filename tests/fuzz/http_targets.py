"""HTTP/1 and HTTP/2, through the whole proxy from a client to an origin. h11 and h2 read what comes out."""

import asyncio
import gzip
from contextlib import suppress
from dataclasses import dataclass, field

import h11
import hpack
from fuzz.harness import (
    HOST,
    KEY,
    PLACEHOLDER,
    SECRET,
    MemorySocket,
    Peer,
    RecordingEnforcer,
    replaced,
    run,
    seed,
    target,
)
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from sandbox_first_proxy import checks, connect, exchange, http_server
from sandbox_first_proxy.errors import ProxyError

PLAIN, TLS = checks.Destination("http", HOST, 80), checks.Destination("https", HOST, 443)
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
# RFC 9110 section 5.5 lets a field's value keep these. h11 does not, so it is shown another control character.
FOR_H11 = bytes.maketrans(b"\v\f", b"\1\1")


@dataclass
class Message:
    start: object = None  # A request's method and target, or a response's status.
    body: bytes = b""
    is_whole: bool = False
    headers: list = field(default_factory=list, compare=False)
    trailers: list = field(default_factory=list, compare=False)


def read_message(parser: h11.Connection, data: bytes) -> tuple[Message, bytes]:
    """The first message and what follows it. Raises h11.RemoteProtocolError, unless it is merely cut short."""
    message, is_closed = Message(), False
    parser.receive_data(data.translate(FOR_H11))
    while not message.is_whole:
        try:
            event = parser.next_event()
        except h11.RemoteProtocolError:
            if is_closed:
                break
            raise
        if event is h11.NEED_DATA:
            parser.receive_data(b"")
            is_closed = True
        elif isinstance(event, h11.Request):
            message.start, message.headers = (event.method.upper(), event.target), list(event.headers)
        elif isinstance(event, h11.Response):
            message.start, message.headers = event.status_code, list(event.headers)
        elif isinstance(event, h11.Data):
            message.body += event.data
        elif isinstance(event, h11.EndOfMessage):
            message.is_whole, message.trailers = True, list(event.headers)
        elif isinstance(event, h11.ConnectionClosed):
            break
    return message, parser.trailing_data[0] if message.is_whole else b""


def read_requests(data: bytes):
    while data:
        request, data = read_message(h11.Connection(h11.SERVER), data)
        yield request


def read_response(method: bytes, data: bytes) -> tuple[Message, bytes]:
    parser = h11.Connection(h11.CLIENT)
    parser.send(h11.Request(method=method, target="/", headers=[("Host", HOST)]))
    parser.send(h11.EndOfMessage())
    return read_message(parser, data)


class AnsweringOrigin(Peer):
    """Answers each request once h11 has read all of it."""

    def __init__(self) -> None:
        super().__init__()
        self.requests, self._rest, self._answered = [], b"", asyncio.Event()

    async def wait(self) -> None:
        await self._answered.wait()
        self._answered.clear()

    def send(self, data) -> int:
        self._rest += data
        try:
            request, rest = read_message(h11.Connection(h11.SERVER), self._rest)
        except h11.RemoteProtocolError as error:
            raise AssertionError(f"h11 cannot read {self._rest}") from error
        if request.is_whole:
            assert not rest, "bytes follow a request that has not been answered"
            self.requests.append(request)
            self._rest, self.arrived = b"", b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
            self._answered.set()
        return len(data)


class Proxy:
    """Serves one client. `received` has each request as the proxy read it."""

    def __init__(self, new_origin=AnsweringOrigin, alpn="http/1.1", **settings) -> None:
        self.enforcer, self.origins, self.received = RecordingEnforcer(**settings), [], []
        self._new_origin, self._alpn, self._real_forward = new_origin, alpn, exchange.forward

    def serve(self, server, client: Peer, destination) -> "Proxy":
        async def main():
            with self.enforcer.failing_closed():
                await server(
                    self.enforcer, self.enforcer.sandbox_context(), MemorySocket(client), destination
                )

        with (
            replaced(connect, open_connection=self._open, open_tls=self._open_tls),
            replaced(exchange, forward=self._forward),
        ):
            run(main())
        return self

    def check_forwarded(self) -> list[Message]:
        """Each request that an origin got is one that the proxy read, allowed and logged."""
        forwarded = [request for origin in self.origins for request in origin.requests]
        read = [(request.start, request.body) for request in self.received]
        logged = [(event["method"].encode(), event["path"].encode()) for event in self.enforcer.allowed]
        for request in forwarded:
            (method, path), names = request.start, {name for name, _ in request.headers}
            assert (request.start, request.body) in read
            read.remove((request.start, request.body))
            assert (method, path.partition(b"?")[0]) in logged
            host = dict(request.headers)[b"host"].lower()
            assert not (host.startswith(HOST.encode()) and path.lower().startswith(b"/admin/"))
            assert not {b"content-length", b"transfer-encoding"} <= names
            assert b"proxy-authorization" not in names
            assert not {b"host", b"content-length", b"authorization"} & dict(request.trailers).keys()
        return forwarded

    async def _open(self, *_):
        if not (origin := self._new_origin()):
            raise ProxyError(502, "the origin takes no more connections")
        self.origins.append(origin)
        return connect.UpstreamConnection(MemorySocket(origin), "192.0.2.1")

    async def _open_tls(self, *_):
        return await self._open(), self._alpn

    async def _forward(self, enforcer, context, pool, destination, client):
        data, receive = client.request.data, client.receive
        start = data.method.upper(), checks.escape_non_ascii(data.path)
        self.received.append(request := Message(start, is_whole=not client.body_pending))

        async def record():
            piece = await receive()
            request.body += piece.translate(FOR_H11)
            request.is_whole = not piece
            return piece

        client.receive = record
        await self._real_forward(enforcer, context, pool, destination, client)


def only(origin: Peer):
    origins = iter([origin])
    return lambda: next(origins, None)


@target(
    seed(b"GET /a?b HTTP/1.1\r\nHost: a.test\r\n\r\nGET /admin/x HTTP/1.1\r\nHost: a.test\r\n\r\n"),
    seed(b"POST /a HTTP/1.1\r\nHost: a.test:80\r\nContent-Length: 3\r\n\r\nabcget /\xc3\xa9 HTTP/1.0\n\n"),
    seed(
        b"PUT /a HTTP/1.1\r\nHost: a.test\r\nTransfer-Encoding: chunked\r\nTE: trailers\r\n\r\n"
        b"3;x=y\r\nabc\r\n0\r\nDigest: 1\r\nAuthorization: 2\r\n\r\nOPTIONS * HTTP/1.1\r\nHost: a.test\r\n\r\n"
    ),
    seed(b"GET / HTTP/1.1\r\nHost: a.test\r\nConnection: upgrade, x\r\nUpgrade: websocket\r\nX: y\r\n\r\n"),
    seed(b"COPY /a/../b HTTP/1.1\r\nDestination: http://a.test/c\r\nX-HTTP-Method: PUT\r\n\r\n"),
    seed(b"GET http://x.b.test:8080/a HTTP/1.1\r\nProxy-Authorization: Basic eDp5\r\n\r\n", 1),
)
def http1_request(case):
    def serve(pieces):
        return Proxy().serve(http_server.serve_http1, Peer(pieces), None if case.options & 1 else PLAIN)

    proxy = serve(case.cut())
    assert proxy.check_forwarded() == serve([case.payload]).check_forwarded()
    with suppress(h11.RemoteProtocolError):  # Where h11 can read the input too, it finds the same requests.
        for ours, theirs in zip(proxy.received, read_requests(case.payload), strict=False):
            if ours.is_whole and theirs.is_whole:
                assert (ours.start[0], ours.body) == (theirs.start[0], theirs.body)
                assert ours.start[1] == theirs.start[1] or not theirs.start[1].startswith(b"/")


@target(
    seed(b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\nContent-Length: +03\r\n\r\nabc"),
    seed(b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\n", 1),
    seed(b"HTTP/1.1 103 Hints\r\nLink: <a>\r\n\r\nHTTP/1.1 304 Same\r\nContent-Length: 9\r\n\r\n"),
    seed(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3;x\r\nabc\r\n0\r\nDigest: 1\r\n\r\n"),
    seed(b"http/1.0 404\nA: b\n c\nno colon\nConnection: keep-alive\n\nuntil closed", 2),
    seed(b"HTTP/1.1 200 %s\r\nA: %s\r\nContent-Length: 21\r\n\r\n%s" % (SECRET, SECRET, SECRET), 4),
    seed(b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n" + gzip.compress(SECRET, mtime=0), 4),
)
def http1_response(case):
    method, secrets = b"HEAD" if case.options & 1 else b"GET", [KEY] if case.options & 4 else []
    request = b"%s / HTTP/1.%d\r\nHost: a.test\r\n\r\n" % (method, not case.options & 2)

    def serve(pieces):
        client = Peer([request], linger=5)
        proxy = Proxy(only(Peer(pieces)), secrets=secrets).serve(http_server.serve_http1, client, TLS)
        response, rest = read_response(method, client.written)
        assert response.start and not rest, "the client did not get exactly one response"
        assert not secrets or (SECRET not in client.written and SECRET not in response.body)
        has_failed = any(message.get("fields", {}).get("error") for message in proxy.enforcer.messages)
        assert response.is_whole or has_failed
        if has_failed:
            return None
        if secrets and b"content-encoding" in dict(response.headers):
            response.body = b""  # It was compressed again, a piece at a time.
        return response

    ours = serve(case.cut())
    assert ours == serve([case.payload])
    with suppress(h11.RemoteProtocolError):
        theirs, _ = read_response(method, case.payload)
        if ours and theirs.is_whole and not secrets and not case.payload.translate(None, NOT_CONTROL):
            assert (ours.start, ours.body) == (theirs.start, theirs.body)


# We strip a vertical tab or a form feed around a value, so h11's reading of an input with one says nothing.
NOT_CONTROL = bytes(set(range(256)) - set(b"\v\f"))


def frames(case) -> bytes:
    """Mutation rarely keeps lengths and HPACK valid, so unless option 128 is set the payload is a script.

    Frames are separated by `|`. Each is its type, flags and stream in a byte each, and then its payload. If the
    type has its top bit set, the payload is fields to encode: `name=value&name=value`.
    """
    if case.options & 128:
        return case.payload
    encoder, wire = hpack.Encoder(), b""
    for frame in case.payload.split(b"|"):
        (kind, flags, stream), payload = frame[:3].ljust(3, b"\0"), frame[3:]
        if kind & 128:
            payload = encoder.encode(
                [each.partition(b"=")[::2] for each in payload.split(b"&")], huffman=False
            )
        wire += len(payload).to_bytes(3) + bytes([kind & 127, flags]) + stream.to_bytes(4) + payload
    return wire


_SETTINGS = b"\4\0\0\0\4\0\1\0\0|\4\1\0|"
_REQUEST = b":scheme=https&:authority=a.test&:path=/a&:method="


@target(
    seed(_SETTINGS + b"\x81\5\1" + _REQUEST + b"GET&cookie=a&cookie=b|\x81\5\3" + _REQUEST + b"HEAD"),
    seed(_SETTINGS + b"\x81\4\1" + _REQUEST + b"POST&content-length=3|\0\0\1ab|\0\x09\1\1c\0"),
    seed(_SETTINGS + b"\x81\4\1" + _REQUEST + b"PUT&te=trailers|\0\0\1abc|\x81\5\1digest=1&cookie=2"),
    seed(_SETTINGS + b"\x81\0\1" + _REQUEST + b"PUT|\x89\4\1a=b|\3\0\1\0\0\0\x08|\6\0\0" + bytes(8)),
    seed(_SETTINGS + b"\x08\0\0\0\0\1\0|\2\0\3\0\0\0\1\1|\7\0\0" + bytes(8)),
    seed(b"\0\0\0\4\0\0\0\0\0" + b"\0\0\x0b\1\5\0\0\0\1\x82\x87\x84\x41\6a.test", 128),
)
def http2_client(case):
    """The origin speaks HTTP/1, where a field that HTTP/2 can carry might smuggle a request."""
    client = Peer([PREFACE, *case.cut(frames(case))], linger=5)
    Proxy().serve(http_server.serve_http2, client, TLS).check_forwarded()
    written = client.written
    while written:
        size = 9 + int.from_bytes(written[:3])
        assert len(written) >= size, "half a frame was sent"
        written = written[size:]


@target(
    seed(_SETTINGS + b"\x81\4\1:status=200&content-length=3|\0\0\1ab|\0\x09\1\1c\0"),
    seed(_SETTINGS + b"\x81\4\1:status=103&link=a|\x81\4\1:status=200|\0\0\1abc|\x81\5\1grpc-status=0", 1),
    seed(_SETTINGS + b"\x81\4\1:status=200&a=%s|\0\0\1%s|\0\1\1%s" % (SECRET, SECRET[:9], SECRET[9:])),
    seed(_SETTINGS + b"\7\0\0\0\0\0\1\0\0\0\0|\6\0\0" + bytes(8) + b"|\x81\5\1:status=204&A b=c\r\n"),
    seed(_SETTINGS + b"\x08\0\1\0\0\1\0|\3\0\1\0\0\0\7", 1),
    seed(b"\0\0\0\4\0\0\0\0\0" + b"\0\0\1\1\5\0\0\0\1\x88", 128),
)
def http2_origin(case):
    """Whatever the origin sends, the client's connection stays valid, and its stream is ended or reset."""
    reader = H2Connection(H2Configuration(client_side=True))
    reader.initiate_connection()
    method = b"POST" if case.options & 1 else b"GET"
    head = [field.split(b"=") for field in (_REQUEST + method).split(b"&")]
    reader.send_headers(1, [*map(tuple, head), (b"key", PLACEHOLDER)], end_stream=method == b"GET")
    if method == b"POST":
        reader.send_data(1, b"body", end_stream=True)
    client, origin = Peer([reader.data_to_send()], linger=5), Peer(case.cut(frames(case)), linger=1)
    Proxy(only(origin), "h2", secrets=[KEY]).serve(http_server.serve_http2, client, TLS)
    seen = reader.receive_data(client.written)
    assert any(isinstance(event, events.StreamEnded | events.StreamReset) for event in seen)
    assert not any(isinstance(event, events.ConnectionTerminated) for event in seen)
    assert SECRET not in b"".join(event.data for event in seen if isinstance(event, events.DataReceived))
    assert not any(SECRET in b":".join(each) for event in seen for each in getattr(event, "headers", ()))
