"""HTTP/2 messages that no ordinary client or server would send."""

import asyncio
import itertools
from types import SimpleNamespace

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from sandbox_first_proxy import limits
from sandbox_first_proxy.http2 import Http2Connection
from support import frames
from support.origins import NAME, tcp_server


def lax_connection(client_side=True):
    config = H2Configuration(client_side, validate_outbound_headers=False, normalize_outbound_headers=False)
    (connection := H2Connection(config)).initiate_connection()
    return connection


def next_event(sock, connection, kind):
    """The first event of this kind, or None if the peer ends the connection first."""
    sock.sendall(connection.data_to_send())
    while data := sock.recv(65536):
        for event in connection.receive_data(data):
            if isinstance(event, kind):
                return event
    return None


def head(port, changes=()):
    fields = {":method": "POST", ":scheme": "https", ":authority": f"{NAME}:{port}", ":path": "/"}
    return list((fields | dict(changes)).items())


def status(sock, headers):
    with sock:
        (connection := lax_connection()).send_headers(1, headers, end_stream=True)
        response = next_event(sock, connection, events.ResponseReceived)
        return response and int(dict(response.headers)[b":status"])


def test_an_http2_request_cannot_smuggle_anything_to_an_http1_origin(origin, start_proxy):
    proxy = start_proxy(allow=[origin.authority])

    def send(changes):
        return status(proxy.tunnel(origin.port, alpn=["h2"]), head(origin.port, changes))

    malformed = [{":path": "/a HTTP/1.1"}, {":method": "GET /admin"}, {":path": "admin"}, {"a(b": "c"}]
    assert [send(changes) for changes in malformed] == [400] * len(malformed)
    assert (send({":authority": "other.test"}), origin.connections) == (403, 0)
    assert send({}) == 200


def test_a_malformed_field_of_an_http2_response_is_not_passed_on(env, start_proxy):
    def respond(sock):
        next_event(sock, connection := lax_connection(client_side=False), events.RequestReceived)
        connection.send_headers(1, [(":status", "200"), ("a(b", "c"), ("d", "e\r\nf: g")], end_stream=True)
        next_event(sock, connection, events.ConnectionTerminated)

    port = tcp_server(env, respond).port
    proxy = start_proxy(allow=[f"{NAME}:{port}"])
    with proxy.tunnel(port, alpn=None) as sock:
        (connection := lax_connection()).send_headers(1, head(port), end_stream=True)
        response = next_event(sock, connection, events.ResponseReceived)
    assert response.headers == [(b":status", b"200"), (b"d", b"e  f: g")]


def test_a_client_cannot_open_more_streams_than_the_limit(origin, start_proxy, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STREAMS", 2)
    proxy = start_proxy(allow=[f"GET {origin.authority}"])

    def first_event(count):
        with proxy.tunnel(origin.port, alpn=["h2"]) as sock:
            connection = lax_connection()
            for number in range(count):
                connection.send_headers(2 * number + 1, head(origin.port))
            return type(next_event(sock, connection, events.ResponseReceived | events.ConnectionTerminated))

    assert (first_event(2), first_event(3)) == (events.ResponseReceived, events.ConnectionTerminated)


def test_an_origin_whose_pings_are_always_there_to_read_is_cut_off_if_it_reads_no_reply():
    """On a real socket, it depends on scheduling whether a read ever has to wait."""

    async def error_of(reads_replies):
        pieces = iter([frames.settings({}), *[frames.frame(frames.PING, 0, bytes(8)) * 1000] * 12])
        writes = itertools.count()

        async def read(_):
            return next(pieces, b"")

        async def write_some(data):
            if next(writes) and not reads_replies:
                await asyncio.Event().wait()
            return len(data)

        return await Http2Connection(SimpleNamespace(read=read, write_some=write_some)).run()

    assert asyncio.run(error_of(reads_replies=True)) is None
    assert "read no reply" in str(asyncio.run(error_of(reads_replies=False)))
