"""When the proxy cannot do its job, nothing gets out."""

import os
import socket

import pytest
from sandbox_first_proxy import checks, limits

from sandbox.egress import control_client
from sandbox.egress.channel import Channel
from sandbox.egress.settings import ProxySettings


def test_an_error_in_a_check_refuses_the_request(plain, start_proxy, logged, monkeypatch):
    proxy, request = start_proxy(allow=[plain.authority]), f"GET {plain.url}/ HTTP/1.0\r\n\r\n".encode()
    assert proxy.send(request).endswith(b"hello")
    monkeypatch.setattr(checks, "check_request", lambda *_: 1 / 0)
    assert proxy.send(request) == b"" and plain.connections == 1
    assert "ZeroDivisionError" in logged(verdict="deny")[0]["reason"]


def test_a_direct_connection_to_an_unlisted_port_is_closed_before_it_is_read(start_proxy, logged):
    proxy = start_proxy(role="direct")
    assert proxy.send(b"") == b""
    assert logged(verdict="deny", host="localhost", port=proxy.address[1])


def test_connections_over_the_limit_wait_for_their_turn(start_proxy, logged, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 1)
    proxy = start_proxy()
    with proxy.connect() as first, proxy.connect() as second:
        second.sendall(b"GET http://other.test/second HTTP/1.0\r\n\r\n")
        for _ in range(20):
            first.sendall(b"HEAD http://other.test/first HTTP/1.1\r\n\r\n")
            assert first.recv(9999).startswith(b"HTTP/1.1 403")
        assert not logged(path="/second")
        first.close()
        assert second.recv(99).startswith(b"HTTP/1.1 403") and logged(path="/second")


def test_a_client_that_never_names_its_target_is_dropped(start_proxy, monkeypatch):
    monkeypatch.setattr(limits, "HANDSHAKE_TIMEOUT_SECONDS", 0.01)
    with start_proxy().connect() as client:
        assert client.recv(1) == b""


def test_the_proxy_exits_when_its_control_channel_closes():
    process = control_client.start_proxy([])
    try:
        channel = Channel(process.read_fd, process.write_fd)
        channel.send("settings", settings=ProxySettings()._asdict(), call=None, answers=[])
        assert channel.receive(60) == [{"op": "ready"}]
        with socket.socket(fileno=os.dup(process.write_fd)) as launcher_end:
            launcher_end.shutdown(socket.SHUT_WR)
        with pytest.raises(EOFError):
            channel.receive(10)
        channel.close()
    finally:
        process.stop()
