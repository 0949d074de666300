"""CONNECT and SOCKS5, with and without a credential."""

import base64

from support.origins import NAME, Origin, network_events


def socks(port, password=None, command=1, name=b"origin.test"):
    """A whole SOCKS5 conversation, ending in an HTTP request."""
    login = b"\5\1\0" if password is None else b"\5\1\2\1\1u" + bytes([len(password)]) + password
    target = bytes([5, command, 0, 3, len(name)]) + name + port.to_bytes(2)
    return login + target + b"GET / HTTP/1.0\r\n\r\n"


def test_an_authenticated_port_serves_only_a_client_with_the_credential(plain, start_proxy):
    proxy = start_proxy(role="authenticated", credential="right", allow=[plain.authority])

    def conversations(password):
        login = b"Proxy-Authorization: Basic %s\r\n" % base64.b64encode(b"u:" + password) if password else b""
        return [
            b"GET %s/ HTTP/1.0\r\n%s\r\n" % (plain.url.encode(), login),
            b"CONNECT %s HTTP/1.1\r\n%s\r\nGET / HTTP/1.0\r\n\r\n" % (plain.authority.encode(), login),
            socks(plain.port, password),
        ]

    for message in (*conversations(None), *conversations(b"wrong")):
        proxy.send(message)
    assert plain.connections == 0
    assert [proxy.send(message)[-5:] for message in conversations(b"right")] == [b"hello"] * 3


def test_socks5_can_only_connect(plain, start_proxy):
    proxy = start_proxy(allow=[plain.authority])
    served = [proxy.send(socks(plain.port, command=command)).endswith(b"hello") for command in (1, 2, 3)]
    assert served == [True, False, False]


def test_an_unlisted_target_is_refused_in_the_handshake(plain, start_proxy):
    proxy = start_proxy(allow=[plain.authority])
    answers = [
        proxy.send(f"CONNECT {name}:{plain.port} HTTP/1.1\r\n\r\n".encode()) for name in ("other.test", NAME)
    ]
    assert [answer[9:12] for answer in answers] == [b"403", b"200"]


def test_socks5_obeys_the_same_rules(env, origin, statuses):
    other = Origin(env, "other.test")
    ways = [f'-x "{scheme}://${{http_proxy#*//}}"' for scheme in ("socks5h", "socks5")]
    requests = [f"{way} {server.url}" for way in ways for server in (origin, other)]
    assert statuses([*origin.flags, *other.unlisted], *requests) == ["200", "000"] * 2
    assert other.connections == 0 and len(network_events(env, method="GET", host=origin.name)) == 2
