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
