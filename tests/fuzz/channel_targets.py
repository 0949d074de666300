"""What a process that may have been taken over sends: an addon to the proxy, and the proxy to its launcher."""

import json
import os
import socket
from contextlib import closing, suppress
from types import SimpleNamespace

from fuzz.harness import SECRET, Peer, outcome, replaced, seed, target
from sandbox_first_proxy import addon_protocol

from sandbox.egress import attempts, proxy_requests
from sandbox.egress.channel import Channel
from sandbox.policy import hostnames


@target(
    seed(addon_protocol.encode({"killed": False, "output": "é", "hooks": ["request"]})[4:]),
    seed(addon_protocol.encode({"response": {"content": b"\0", "headers": [[b"a", b"b"]], "at": 1.5}})[4:]),
    seed(addon_protocol.encode({"id": -1, "error": None}) + b"next", 1),
)
def addon_message(case):
    """With option 1 the payload starts with its own length."""
    wire = case.payload if case.options & 1 else len(case.payload).to_bytes(4) + case.payload

    def read(pieces):
        return outcome(addon_protocol.read_message, peer := Peer(pieces), (EOFError, ValueError)), peer.unread

    message, rest = read(case.cut(wire))
    assert repr(message) == repr(read([wire])[0])
    if not isinstance(message, type):
        assert isinstance(message, dict) and rest == wire[4 + int.from_bytes(wire[:4]) :]
        assert read([addon_protocol.encode(message)]) == (message, b"") or "nan" in repr(message)


def _lines(*messages: dict) -> bytes:
    return b"".join(json.dumps(message).encode() + b"\n" for message in messages)


@target(
    seed(_lines({"op": "ready"}, {"op": "reply", "serial": 1, "blocked": [["é", None, 1.5]]}) + b'{"op'),
    seed(_lines({"op": "say", "text": "a\nb"}) + b"[]\n"),
)
def control_channel(case):
    received, has_ended = [], False
    with closing(Channel(*(pipe := os.pipe()))) as channel:
        try:
            for piece in case.cut(payload := case.payload[:4096]):
                os.write(pipe[1], piece)
                received += channel.receive(0)
        except EOFError:
            has_ended = True
    lines, expected = payload.split(b"\n")[:-1], []
    with suppress(ValueError, RecursionError):
        for message in map(json.loads, lines):
            if not isinstance(message, dict) or "op" not in message:
                break
            expected.append({"op": None} | message)
    assert has_ended == (len(expected) < len(lines))
    assert repr(received) == repr(expected[: len(received)] if has_ended else expected)


@target(
    seed(_lines({"op": "log", "type": "network", "fields": {"id": 1}})),
    seed(
        _lines({"op": "uploaded", "total": 1.5e10}, {"op": "name", "address": "127.0.1.1", "name": "A.test"})
    ),
    seed(_lines({"op": "warn", "text": SECRET.decode()}, {"op": "say", "text": "a"})),
    seed(b'{"op":"uploaded","total":1e999}'),
    seed(_lines({"op": "capture", "piece": "YQ==", "is_last": True})),
    seed(_lines({"op": "resolve", "host": "a.test"}, {"op": "host_listens_on", "port": 80})),
)
def launcher_request(case):
    shown, logged = [], []
    audit_log = SimpleNamespace(write=lambda kind, /, **_: logged.append(kind))
    requests = proxy_requests.ProxyRequests(audit_log, [SECRET.decode()])
    requests.warn, requests.capture = shown.append, SimpleNamespace(add=lambda *_: None)
    requests._resolve = lambda *_: None  # No name is looked up.
    with replaced(proxy_requests, say=shown.append):
        for line in case.payload.split(b"\n"):
            # These are the errors that the launcher takes for a malformed message.
            with suppress(KeyError, TypeError, ValueError, AttributeError, RecursionError):
                requests.handle(json.loads(line), lambda _: None)
    assert set(logged) <= {"network", "outcome"} and not any(SECRET.decode() in text for text in shown)
    assert isinstance(requests.uploaded, int) and requests.uploaded >= 0
    assert all(hostnames.normalise(name) == name for name in requests.names.values())


@target(*(seed(bytes(8) + b"\xc0\0\2\1" + b"\0\x35\1\xbb" + bytes(4), options) for options in range(4)))
def unheard_attempt(case):
    """The kernel writes the IP header, so only its length and its addresses vary."""
    is_tcp, is_ipv6, header_bytes = case.options & 1, case.options & 2, 20 + 4 * (case.options >> 2) % 44
    payload = case.payload.ljust(20, b"\0")
    header = (bytes([64 | header_bytes // 4]) + bytes(7) + payload[:12]).ljust(header_bytes, b"\1")
    packet = (b"" if is_ipv6 else header) + payload[12:]
    raw_socket = SimpleNamespace(
        family=socket.AF_INET6 if is_ipv6 else socket.AF_INET,
        proto=socket.IPPROTO_TCP if is_tcp else socket.IPPROTO_UDP,
        recvmsg=lambda size, *_: (packet[:size], [(0, 0, payload[:20])], 0, ("192.0.2.1", 0)),
    )
    seen = attempts.receive(raw_socket)
    assert seen.port == int.from_bytes(payload[12:14] if is_tcp else payload[14:16])
    assert hostnames.is_address(hostnames.normalise(seen.address))
    assert is_tcp or is_ipv6 or socket.inet_aton(seen.address) == payload[8:12]
