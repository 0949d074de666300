"""When a connection to an origin is used again."""

import pytest
from sandbox_first_proxy import pool
from support.origins import NAME, Origin, tcp_server

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


def test_a_connection_is_reused_only_for_its_own_destination(env, plain, start_proxy):
    other = Origin(env, "other.test", tls=False)
    requests = [f"GET {server.url}/{server.name} HTTP/1.1\r\n\r\n" for server in (plain, other, plain)]
    start_proxy(allow=[plain.authority, other.authority]).send("".join(requests).encode())
    assert (plain.paths, other.paths, plain.connections) == ([f"/{NAME}"] * 2, ["/other.test"], 1)


def test_bytes_that_follow_a_response_are_never_taken_for_the_next_one(env, start_proxy):
    def respond(connection):
        while connection.recv(999):
            connection.sendall(OK + OK.replace(b"ok", b"no"))

    port = tcp_server(env, respond).port
    request = f"GET http://{NAME}:{port}/ HTTP/1.1\r\n\r\n".encode()
    assert start_proxy(allow=[f"{NAME}:{port}"]).send(request * 2) == OK * 2


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_an_http1_client_sees_a_reused_connection_close_and_nothing_is_repeated(env, start_proxy, method):
    received = []

    def answer_once(connection):
        received.append(connection.recv(999))
        connection.sendall(OK)
        if request := connection.recv(999):
            received.append(request)

    port = tcp_server(env, answer_once).port
    request = f"{method} http://{NAME}:{port}/ HTTP/1.1\r\n\r\n".encode()
    assert start_proxy(allow=[f"{NAME}:{port}"]).send(request * 2) == OK and len(received) == 2


def test_idle_connections_over_the_limit_are_closed(env, plain, start_proxy, monkeypatch):
    monkeypatch.setattr(pool, "_MAX_IDLE", 1)
    other = Origin(env, "other.test", tls=False)
    requests = [f"GET {server.url}/ HTTP/1.1\r\n\r\n" for server in (plain, plain, other, plain)]
    start_proxy(allow=[plain.authority, other.authority]).send("".join(requests).encode())
    assert (len(plain.requests), plain.connections) == (3, 2)
