"""Which connections are inspected, and which are relayed unread."""

import ssl
from types import SimpleNamespace

import pytest
from sandbox_first_proxy import sniff
from support.env import wait_for
from support.origins import origin_flags, tcp_server


def test_unreadable_traffic_needs_a_rule_for_the_whole_port(env, raw):
    server = tcp_server(env, lambda connection: connection.sendall(connection.recv(99)))
    place, flags = f"origin.test:{server.port}", origin_flags(env, server.port, allow=False)
    message = [f"CONNECT {place} HTTP/1.1\r\n\r\n\0raw".encode()]
    assert not raw(message, [*flags, "--allow", f"GET {place}"])[0].endswith(b"raw")
    assert not raw(message, [*flags, "--allow", place, "--deny", f"{place}/admin"])[0].endswith(b"raw")
    assert server.connections == 0
    assert raw(message, [*flags, "--allow", place])[0].endswith(b"raw")


def test_a_tunnel_and_a_fixed_address_allow_nothing(origin, statuses):
    assert statuses([*origin.unlisted, "--tunnel", origin.name], origin.url) == ["000"]
    assert origin.connections == 0
    assert statuses([*origin.flags, "--tunnel", origin.name], origin.url) == ["200"]


def test_tls_that_does_not_carry_http_is_refused_with_a_hint(origin, start_proxy, logged):
    proxy = start_proxy(allow=[origin.authority])
    with pytest.raises(OSError):
        proxy.tunnel(origin.port, alpn=["imap"])
    with proxy.tunnel(origin.port, alpn=[]) as client:
        client.sendall(b"\0binary\r\n\r\n")
        assert client.recv(99) == b""
    assert [event["fix"] for event in logged(verdict="deny")] == [f"--tunnel {origin.authority}"] * 2
    with proxy.tunnel(origin.port, alpn=[]) as client:
        client.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert client.recv(99).startswith(b"HTTP/1.1 200") and origin.connections == 1


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_on_a_mac_the_hint_says_when_a_tunnel_cannot_help(origin, start_proxy, logged, monkeypatch, platform):
    monkeypatch.setattr(sniff, "sys", SimpleNamespace(platform=platform))
    with start_proxy(allow=[origin.authority]).tunnel(origin.port) as client, pytest.raises(ssl.SSLError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_socket(client, server_hostname=origin.name)
    [event] = wait_for(lambda: logged(verdict="deny"))
    assert ("a tunnel cannot help" in event["reason"]) == (platform == "darwin")


def test_a_client_cannot_escape_inspection_by_waiting(plain, start_proxy, logged):
    with start_proxy(allow=[plain.authority]).tunnel(plain.port) as client:
        wait_for(lambda: plain.connections)  # The proxy has taken the silence for a server-first protocol.
        client.sendall(b"GET /late HTTP/1.0\r\n\r\n")
        assert client.recv(99).startswith(b"HTTP/1.1 200")
    assert logged(path="/late")
