"""Chaining to the proxy that the host's HTTP_PROXY and HTTPS_PROXY name."""

import base64
import json
import select
import socket

import pytest
from sandbox_first_proxy import upstream_proxy
from sandbox_first_proxy.enforcer import ProxyError
from support.env import ok
from support.origins import Origin, tcp_server, trust_flags

PASSWORD = "fake p@ssword"
LOGIN = base64.b64encode(f"me:{PASSWORD}".encode())


@pytest.fixture
def upstream(env):
    """An upstream proxy that leads every target to 127.0.0.1. Origins have loopback addresses, to avoid lookups."""
    heads = []

    def serve(client):
        heads.append(head := client.recv(65536))
        if LOGIN not in head:
            client.sendall(b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n")
        elif not head.startswith(b"CONNECT"):
            client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\ncached")
        else:
            with socket.create_connection(("127.0.0.1", int(head.split()[1].split(b":")[1]))) as origin:
                client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                other = {client: origin, origin: client}
                while data := (source := select.select(list(other), [], [])[0][0]).recv(65536):
                    other[source].sendall(data)

    url = f"http://me:fake%20p%40ssword@127.0.0.1:{tcp_server(env, serve).port}"
    env.environ |= {"HTTPS_PROXY": url, "http_proxy": url}
    return heads


@pytest.fixture
def site(env):
    origin = Origin(env, "127.0.0.9")
    origin.flags = ["--allow", origin.authority, "--allow", "127.0.0.9", *trust_flags(env)]
    return origin


@pytest.mark.parametrize("more", [[], ["--tunnel", "127.0.0.9"]])
def test_traffic_is_chained_and_the_login_goes_no_further(env, upstream, site, more):
    output = ok(env.sh(f"env; curl -sSv {site.url}/echo http://127.0.0.9/a 2>&1", [*site.flags, *more]))
    assert [head.split(b" HTTP")[0].decode() for head in upstream] == [
        f"CONNECT {site.authority}",
        "GET http://127.0.0.9/a",
    ]
    assert "cached" in output and site.paths == ["/echo"]
    everything = output + json.dumps([site.requests, env.events()])
    assert "ssword" not in everything and LOGIN.decode() not in everything


def test_a_refused_host_is_not_offered_to_the_upstream_proxy(env, upstream, site):
    env.sh("curl -s https://127.0.0.8 http://127.0.0.8", site.flags)
    assert upstream == []
    assert ok(env.sh("curl -s http://127.0.0.9", site.flags)) == "cached"


def test_a_wrong_password_is_explained(env, upstream, site):
    for name in ("HTTPS_PROXY", "http_proxy"):
        env.environ[name] = env.environ[name].replace("fake", "wrong")
    output = ok(env.run("curl", "-s", site.url, "http://127.0.0.9", flags=site.flags))
    assert output.count("check the user and password") == 2


def test_the_login_is_sent_only_to_a_plain_http_proxy_and_never_for_localhost():
    assert upstream_proxy.select({"https": "http://me:pw@proxy.test"}, "https", "a.test", 443).authorization
    assert upstream_proxy.select({"https": "http://me:pw@proxy.test"}, "https", "localhost", 443) is None
    with pytest.raises(ProxyError):  # It would be sent in the clear, where the user asked for TLS.
        upstream_proxy.select({"https": "https://me:pw@proxy.test"}, "https", "a.test", 443)


def test_an_exempt_host_is_connected_to_directly(env, upstream, site):
    env.environ["no_proxy"] = "example.com, 127.0.0.0/24"
    assert "Connection refused" in ok(env.run("curl", "-s", site.url, flags=site.flags))
    assert upstream == []


@pytest.mark.parametrize(
    ("listed", "exempt"),
    [
        ("*", 1),
        ("example.com", 1),
        (".Example.com", 1),
        ("*.example.com", 1),
        ("a.example.com:443", 1),
        ("", 0),
        ("ample.com", 0),
        ("a.example.com:80", 0),
        ("10.0.0.0/8", 0),
        ("b.a.example.com", 0),
    ],
)
def test_no_proxy_is_read_as_other_tools_read_it(listed, exempt):
    assert upstream_proxy.is_exempt(listed, "a.example.com", 443) == bool(exempt)


@pytest.fixture
def socks(env):
    """A SOCKS5 proxy that wants a password, and leads every target to 127.0.0.1."""

    def serve(client):
        def field():
            return client.recv(client.recv(1)[0])

        client.recv(1)
        client.sendall(b"\5\2" if 2 in field() else b"\5\xff")
        client.recv(1)
        client.sendall(b"\1\0" if (field(), field()) == (b"me", PASSWORD.encode()) else b"\1\1")
        target = field().decode() if client.recv(4)[3] == 3 else socket.inet_ntoa(client.recv(4))
        server.targets.append(target)
        with socket.socket() as origin:
            failed = origin.connect_ex(("127.0.0.1", int.from_bytes(client.recv(2))))
            client.sendall(b"\5%c\0\3\1a\0\0" % (5 if failed else 0))
            other = {client: origin, origin: client}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(65536):
                other[source].sendall(data)

    server = tcp_server(env, serve)
    server.targets, server.login = [], f"me:fake%20p%40ssword@127.0.0.1:{server.port}"
    return server


@pytest.mark.parametrize("more", [[], ["--tunnel", "127.0.0.9"]])
def test_traffic_leaves_through_socks5_and_its_failures_are_explained(env, socks, site, more):
    plain = Origin(env, "127.0.0.9", tls=False)
    env.environ["ALL_PROXY"] = f"socks5h://{socks.login}"
    flags = [*site.flags, "--allow", plain.authority, "--allow", "127.0.0.9:9", *more]
    output = ok(env.run("curl", "-sS", site.url, plain.url, "http://127.0.0.9:9", flags=flags))
    assert output.startswith("hellohello") and "the connection was refused" in output
    assert socks.targets == ["127.0.0.9"] * 3 and "ssword" not in json.dumps([plain.requests, env.events()])
    env.environ["ALL_PROXY"] = env.environ["ALL_PROXY"].replace("fake", "wrong")
    assert "refused the login" in ok(env.run("curl", "-s", plain.url, flags=flags))


@pytest.mark.parametrize(("scheme", "target"), [("socks5h", "named.test"), ("socks5", "127.0.0.9")])
def test_only_socks5h_is_given_the_name(env, socks, start_proxy, monkeypatch, scheme, target):
    real = socket.getaddrinfo
    monkeypatch.setattr(
        socket,
        "getaddrinfo",
        lambda host, *rest, **more: real(host.replace("named.test", "127.0.0.9"), *rest, **more),
    )
    port = Origin(env, tls=False).port
    proxy = start_proxy(
        allow=[f"named.test:{port}", f"127.0.0.9:{port}"],
        upstream_proxies={"http": f"{scheme}://{socks.login}"},
    )
    assert proxy.send(f"GET http://named.test:{port}/ HTTP/1.0\r\n\r\n".encode()).endswith(b"hello")
    assert socks.targets == [target]


def test_an_upstream_proxy_that_is_down_is_named_as_the_cause(env, site):
    env.environ["HTTPS_PROXY"] = "http://127.0.0.1:9"
    assert "the host's own proxy at 127.0.0.1:9: Connection refused" in ok(
        env.run("curl", "-s", site.url, flags=site.flags)
    )
