"""The sandbox's DNS server, given packets directly."""

import asyncio
import socket

import pytest
from mitmproxy import dns
from sandbox_first_proxy import limits
from sandbox_first_proxy.dns import DnsServer


def query(name):
    labels = b"".join(bytes([len(label)]) + label for label in name.split(b"."))
    return b"\x12\x34\x01\0\0\1\0\0\0\0\0\0" + labels + b"\0\0\1\0\1"


def answers(enforcer, packets, unlisten=None):
    async def run():
        server = DnsServer(enforcer, lambda *_: None, unlisten)
        return [await server.answer(packet) for packet in packets]

    return [answer and dns.DNSMessage.unpack(answer) for answer in asyncio.run(run())]


def addresses(enforcer, *names, unlisten=None):
    found = answers(enforcer, map(query, names), unlisten)
    return [str(answer.answers[0].ipv4_address) if answer.answers else None for answer in found]


def test_the_hosts_resolver_is_never_asked_about_a_name(make_enforcer, logged, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it was asked"))
    enforcer = make_enforcer(allow=["*.example.com", "bücher.test"])
    found = addresses(enforcer, b"A.example.com", b"xn--bcher-kva.test", b"leak.other.test")
    assert found == ["127.77.0.2", "127.77.0.3", None]
    assert logged(verdict="deny", host="leak.other.test") and logged(verdict="allow", host="a.example.com")


def test_where_the_user_can_be_asked_only_a_denied_name_gets_no_address(make_enforcer):
    enforcer = make_enforcer(deny=["denied.test"], may_ask=True)
    assert addresses(enforcer, b"unlisted.test", b"denied.test") == ["127.77.0.2", None]


def test_the_least_recently_used_name_is_evicted(make_enforcer, monkeypatch):
    monkeypatch.setattr(limits, "MAX_NAMES", 2)
    evicted, names = [], (b"a.test", b"b.test", b"a.test", b"c.test")
    found = addresses(make_enforcer(allow=["*.test"]), *names, unlisten=evicted.append)
    assert evicted == [found[1]] and len(set(found)) == 3


def test_a_mutated_query_gets_an_address_only_for_the_allowed_name(make_enforcer):
    packet = query(b"a.example.com")
    mutations = [
        packet[:at] + data + packet[at + 1 :]
        for at in range(len(packet))
        for data in (b"", b"\0", b"\1", b"A", b".", b"\x80", b"\xc0\x0c", b"\xff")
    ]
    found = answers(make_enforcer(allow=["a.example.com"]), mutations)
    assert {answer and answer.response_code for answer in found} == {None, 0, 3, 4}
    resolved = {answer.question.name.lower().rstrip(".") for answer in found if answer and answer.answers}
    assert resolved == {"a.example.com"}
