"""HTTP/1 framing, against request smuggling."""

import asyncio
import socket
import threading
from contextlib import suppress

import pytest
from mitmproxy.http import Request
from sandbox_first_proxy import http1
from sandbox_first_proxy.sockets import AsyncSocket
from support.origins import NAME, tcp_server


def with_socket(received, action):
    """Run `action` on a socket whose peer sends `received` and then ends. Returns what the peer got."""

    async def run(near):
        await action(AsyncSocket(near))

    def feed():
        with suppress(OSError):
            far.sendall(received)
            far.shutdown(socket.SHUT_WR)

    near, far = socket.socketpair()
    with near, far:
        threading.Thread(target=feed, daemon=True).start()
        asyncio.run(run(near))
        near.shutdown(socket.SHUT_WR)
        return far.makefile("rb").read()


@pytest.mark.parametrize("case", ["long", "short", "absent"])
def test_a_body_that_is_sent_must_match_its_content_length(case):
    """The h2 library hides some of these from a real client, so this drives the stream itself."""

    def send(*pieces):
        async def action(sock):
            stream = http1.OriginStream(sock)
            await stream.send_request(Request.make("POST", f"http://{NAME}/", b"1234"), bool(pieces))
            for piece in pieces:
                await stream.end(None) if piece is None else await stream.send(piece)

        return with_socket(b"", action)

    assert send(b"12", b"34", None).endswith(b"\r\n\r\n1234")
    with pytest.raises(ValueError):
        send(*{"long": [b"12", b"345"], "short": [b"123", None], "absent": []}[case])


def test_a_body_that_is_received_must_be_framed_exactly():
    def receive(data):
        body = []

        async def action(sock):
            stream = http1.ClientStream(sock, await http1.read_head(sock))
            while piece := await stream.receive():
                body.append(piece)

        try:
            with_socket(b"POST / HTTP/1.1\r\n" + data, action)
        except (ValueError, EOFError) as error:
            return EOFError if isinstance(error, EOFError) else ValueError
        return b"".join(body)

    chunked = b"Transfer-Encoding: chunked\r\n\r\n"
    cases = [
        (chunked + b"2;note\r\nab\r\n1\r\nc\r\n0\r\nX: y\r\n\r\n", b"abc"),
        (chunked + b"0x2\r\nab\r\n0\r\n\r\n", ValueError),
        (chunked + b"2\r\nabcd\r\n0\r\n\r\n", ValueError),
        (chunked + b"0\r\nX: a\rb\r\n\r\n", ValueError),
        (chunked + b"2\nab\r\n0\r\n\r\n", ValueError),
        (chunked + b"0\r\n" + b"X: %s\r\n" % (b"a" * 1000) * 200 + b"\r\n", ValueError),
        (chunked + b"1;" + b"a" * 70000, ValueError),
        (b"X: " + b"a" * 70000, ValueError),
        (b"Content-Length: 3\r\n\r\nab", EOFError),
    ]
    assert [receive(data) for data, _ in cases] == [expected for _, expected in cases]


def test_a_connection_is_reusable_only_once_both_bodies_are_complete():
    def reusable(end_request, read_response):
        async def action(sock):
            stream = http1.OriginStream(sock)
            await stream.send_request(Request.make("POST", f"http://{NAME}/"), True)
            await stream.read_response()
            if end_request:
                await stream.end(None)
            if read_response:
                await stream.receive()
            found.append(stream.reusable)

        found = []
        with_socket(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok", action)
        return found.pop()

    assert (reusable(True, True), reusable(True, False), reusable(False, True)) == (True, False, False)


def test_hop_by_hop_headers_and_forbidden_trailers_do_not_cross(env, start_proxy):
    hop_by_hop = b"Keep-Alive Proxy-Connection Proxy-Authorization Proxy-Authenticate Upgrade HTTP2-Settings"
    headers = b"".join(b"%s: dropped\r\n" % name for name in (*hop_by_hop.split(), b"Connection", b"Alt-Svc"))
    received = bytearray()

    def respond(connection):
        while b"\r\n0\r\n" not in received:
            received.extend(connection.recv(999))
        connection.sendall(b"HTTP/1.1 200 OK\r\n%sX: kept\r\nContent-Length: 0\r\n\r\n" % headers)

    port = tcp_server(env, respond).port
    answer = start_proxy(allow=[f"{NAME}:{port}"]).send(
        b"POST http://origin.test:%d/ HTTP/1.1\r\n%sX: kept\r\nTransfer-Encoding: chunked\r\n\r\n"
        % (port, headers)
        + b"1\r\na\r\n0\r\nHost: dropped\r\nY: kept\r\n\r\n"
    )
    assert (received.count(b"kept"), answer.count(b"kept")) == (2, 1)
    assert b"dropped" not in received + answer


def test_the_unread_body_of_a_refused_request_is_not_taken_for_a_request(plain, start_proxy):
    proxy, inner = start_proxy(allow=[f"GET {plain.authority}"]), f"GET {plain.url}/ HTTP/1.1\r\n\r\n"
    answer = proxy.send(f"POST {plain.url}/ HTTP/1.1\r\nContent-Length: {len(inner)}\r\n\r\n{inner}".encode())
    assert (answer.count(b"HTTP/1.1 "), plain.connections) == (1, 0)
    assert proxy.send(inner.encode()).endswith(b"hello")


def test_each_request_on_a_connection_is_checked(env, plain, raw):
    def get(path, extra=""):
        return f"GET {plain.url}{path} HTTP/1.1\r\n{extra}\r\n".encode()

    upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\n"
    flags = [*plain.unlisted, "--allow", f"{plain.authority}/a"]
    [answer] = raw([get("/a") + get("/b") + get("/a", upgrade) + get("/b") + get("/a")], flags)
    assert (answer.count(b"200 OK"), answer.count(b" 403 ")) == (3, 2)
    assert plain.paths == ["/a"] * 3


@pytest.mark.parametrize("framing", ["", "Content-Length: 1\r\n"], ids=["bodiless", "with_body"])
def test_an_origin_cannot_switch_to_a_protocol_that_was_not_asked_for(env, start_proxy, framing):
    received = []

    def switch(connection):
        received.append(connection.recv(9999))
        connection.sendall(b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: h2c\r\nConnection: Upgrade\r\n\r\n")
        received.append(connection.recv(9999))

    port = tcp_server(env, switch).port
    head = f"GET http://{NAME}:{port}/ HTTP/1.1\r\nUpgrade: h2c\r\nConnection: Upgrade\r\n{framing}\r\n"
    assert start_proxy(allow=[f"{NAME}:{port}"]).send(head.encode() + b"unseen").startswith(b"HTTP/1.1 502")
    assert b"h2c" not in received[0] and b"unseen" not in b"".join(received)


def test_a_head_is_passed_on_before_its_body_comes(env, start_proxy):
    has_head = threading.Event()

    def serve(connection):
        connection.recv(9999)
        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\n")
        has_head.wait(30)
        connection.sendall(b"body")

    port = tcp_server(env, serve).port
    with start_proxy(allow=[f"{NAME}:{port}"]).tunnel(port) as client:
        client.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert client.recv(999).endswith(b"\r\n\r\n")
        has_head.set()
        assert client.recv(999) == b"body"
