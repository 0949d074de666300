"""What is read before any HTTP: proxy handshakes, the first bytes of a connection, and DNS queries."""

import re
import struct
from base64 import b64encode
from ipaddress import ip_address

from fuzz.harness import HOST, Peer, RecordingEnforcer, outcome, run, seed, target
from sandbox_first_proxy import checks, dns, handshake, sniff, tls, upstream_proxy
from sandbox_first_proxy.errors import MalformedError, ProxyError

from sandbox.policy import hostnames

PASSWORD = b"fake-password"


@target(
    seed(b"CONNECT a.test:443 HTTP/1.1\r\nHost: a.test\r\n\r\n\x16\3\1"),
    seed(b"CONNECT [::1]:80 HTTP/1.0\nProxy-Authorization: Basic %s\n\n" % b64encode(b"u:" + PASSWORD), 1),
    seed(b"GET http://a.test/ HTTP/1.1\r\n\r\n"),
    seed(b"\r\nGET http://a.test/ HTTP/1.1\r\n\r\n", sizes=b"\2\0\0"),
    seed(b"\5\1\0\5\1\0\3\6a.test\1\xbbrest"),
    seed(b"\5\2\0\2\1\1u\x0d" + PASSWORD + b"\5\1\0\1\xc0\0\2\1\0\x16", 1),
    seed(b"\5\1\0\5\1\0\4" + bytes(10) + b"\xff\xff\xc0\0\2\1\0\x16"),
)
def proxy_handshake(case):
    needs_credential = bool(case.options & 1)

    async def read(sock):
        enforcer = RecordingEnforcer(credential=PASSWORD.decode())
        return await handshake.read_handshake(enforcer, sock, needs_credential, str)

    def accepted(pieces):
        request = outcome(read, peer := Peer(pieces), (EOFError, TimeoutError))
        return isinstance(request, handshake.ConnectRequest) and (request.target, peer.unread, peer.written)

    result = accepted(case.cut())
    if re.match(rb"\x05|[\r\n]*[A-Za-z]", case.payload):  # Anything else is refused, here or as a request.
        assert result == accepted([case.payload])
    if not result:
        return
    reached, unread, written = result
    if needs_credential:
        assert PASSWORD in case.payload or b"proxy-authorization:" in case.payload.lower()
    if reached:
        host, port = reached
        assert reached in ((HOST, 80), (HOST, 443), ("192.0.2.1", 22)) or (host[-7:], port) == (
            ".b.test",
            8080,
        )
        assert written.startswith(b"HTTP/1.1 200 ") or written[-10:-8] == b"\5\0"
        assert case.payload[0] == 5 or unread == re.split(rb"\n\r?\n", case.payload, maxsplit=1)[1]
    else:
        assert (unread, written) == (case.payload, b"")


@target(
    seed(b"HTTP/1.1 200 OK\r\nVia: x\r\n\r\nSSH-2.0"),
    seed(b"HTTP/1.0 407 Login\n\n", 2),
    seed(b"\5\0\5\0\0\1" + bytes(6) + b"SSH-2.0", 1),
    seed(b"\5\2\1\0\5\0\0\3\1a\0\0rest", 3),
    seed(b"\5\0\5\5\0\4" + bytes(18), 5),
    seed(b"\5\0\5\0\0\4" + bytes(18) + b"rest", 5),
)
def upstream_reply(case):
    is_socks, login = case.options & 1, (b"user", PASSWORD) if case.options & 2 else (b"", b"")
    upstream = upstream_proxy.UpstreamProxy("socks5h" if is_socks else "http", "proxy.test", 1080, *login)
    host = "2001:db8::1" if case.options & 4 else HOST

    def left_for_origin(pieces):
        errors = (ProxyError, MalformedError, EOFError, TimeoutError)
        error = outcome(
            lambda s: upstream_proxy.open_tunnel(s, upstream, host, 22), peer := Peer(pieces), errors
        )
        return error or peer.unread

    rest = left_for_origin(case.cut())
    assert rest == left_for_origin([case.payload])
    if isinstance(rest, bytes) and is_socks:
        reply = case.payload[4 if case.payload[1] == 2 else 2 :]
        assert reply[1] == 0 and rest == reply[6 + {1: 4, 4: 16}.get(reply[3], 1 + reply[4]) :]
    elif isinstance(rest, bytes):
        assert case.payload.split()[1].startswith(b"2")
        assert rest == re.split(rb"\n\r?\n", case.payload, maxsplit=1)[1]


def _vector(data: bytes, length_bytes: int = 2) -> bytes:
    return len(data).to_bytes(length_bytes) + data


def _hello(*extensions: bytes) -> bytes:
    return b"\3\3" + bytes(33) + _vector(b"\x13\1") + b"\1\0" + _vector(b"".join(extensions))


def _server_names(hello: bytes) -> list[bytes]:
    """A second reading of RFC 8446 section 4.1.2 and RFC 6066 section 3."""

    def take(data, length_bytes):
        end = length_bytes + int.from_bytes(data[:length_bytes])
        return data[length_bytes:end], data[end:]

    rest, names = hello[34:], []
    for length_bytes in (1, 2, 1):
        _, rest = take(rest, length_bytes)
    extensions, _ = take(rest, 2)
    while extensions:
        kind, (body, extensions) = extensions[:2], take(extensions[2:], 2)
        entries = take(body, 2)[0] if kind == b"\0\0" else b""
        while entries:
            name, entries = take(entries[1:], 2)
            names.append(name)
    return names


_SNI = b"\0\0" + _vector(_vector(b"\0" + _vector(HOST.encode())))
_ALPN = b"\0\x10" + _vector(_vector(b"\2h2\x08http/1.1"))


@target(
    seed(_hello(_SNI, _ALPN)),
    seed(_hello(_ALPN)),
    seed(_hello(_SNI, _SNI)),
    seed(b"\x16\3\1" + _vector(b"\1" + _vector(_hello(_SNI), 3)), 1),
)
def client_hello(case):
    """The payload is a ClientHello to fragment into records or, with option 1, the records themselves."""
    records = b"".join(b"\x16\3\1" + _vector(piece) for piece in case.cut(b"\1" + _vector(case.payload, 3)))
    wire, errors = case.payload if case.options & 1 else records, (ValueError, EOFError, TimeoutError)
    hello = outcome(tls.peek_client_hello, peer := Peer(case.cut(wire)), errors)
    assert hello == outcome(tls.peek_client_hello, Peer([wire]), errors) and peer.unread == wire
    assert case.options & 1 or hello == case.payload
    if not isinstance(hello, bytes):
        return
    try:
        sni, _ = checks.parse_client_hello(hello)
    except ValueError:
        return
    if checks.sni_matches(sni, HOST):  # Then no origin may find another name in it.
        assert all(name.lower().removesuffix(b".") == HOST.encode() for name in _server_names(hello) if name)


@target(
    seed(b"GET /a HTTP/1.1\r\nHost: a.test\r\n\r\n"),
    seed(b"OPTIONS * HTTP/1.0\n\n"),
    seed(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"),
    seed(b"\x16\3\1\0\5hello", sizes=b"\1\1\1"),
    seed(b"SSH-2.0-OpenSSH\r\n"),
)
def sniffing(case):
    async def detect(sock):
        enforcer = RecordingEnforcer()
        return await sniff.ProtocolSniffer(enforcer, enforcer.sandbox_context(), sock, HOST, 8080)._detect()

    kind = outcome(detect, peer := Peer(case.cut()), EOFError)
    whole = outcome(detect, Peer([case.payload]), EOFError)
    assert peer.unread == case.payload
    assert (kind == "tls") == case.payload.startswith(b"\x16\3")
    # Only a start that is plainly HTTP is waited for. Anything else is judged as traffic that is not inspected.
    if re.match(rb"[A-Z]{1,32} (\*|/[!-~]*|http://[!-~]*) HTTP/\d\.\d\r?\n", case.payload):
        assert kind == whole and kind in ("http", "h2")
    assert kind in (whole, "other")


def _query(name: bytes, kind: int = 1, more: bytes = b"") -> bytes:
    labels = b"".join(_vector(label, 1) for label in name.split(b"."))
    return struct.pack("!6H", 7, 0x100, 1, 0, 0, bool(more)) + labels + struct.pack("!BHH", 0, kind, 1) + more


@target(
    seed(_query(b"A.test")),
    seed(_query(b"xn--bcher-kva.b.test", 28)),
    seed(_query(b"localhost")),
    seed(_query(b"other.test", more=b"\0\0\x29\4\xd0" + bytes(6))),
    seed(_query(b"1.2.0.192.in-addr.arpa", 12, b"\xc0\x0c\0\5\0\1\0\0\0\0\0\2\xc0\x0c")),
)
def dns_query(case):
    enforcer, packet = RecordingEnforcer(), case.payload[:1232]
    server = dns.DnsServer(enforcer, lambda *_: None, lambda _: None)
    if (answer := run(server.answer(packet))) is None:
        return
    assert answer[:2] == packet[:2] and answer[2] & 128 and not packet[2] & 128
    assert run(server.answer(answer)) is None, "two servers could answer each other for ever"
    assert run(server.answer(packet)) == answer
    if int.from_bytes(answer[6:8]):
        address = ip_address(answer[-4:])
        name = server.name_of(str(address))
        assert address.is_loopback and name == hostnames.normalise(name)
        assert name in (HOST, "127.0.0.1") or name.endswith(".b.test")
        assert name == "127.0.0.1" or [event["host"] for event in enforcer.allowed] == [name]
