"""SSRF and DNS rebinding. The resolver and the connection are both replaced, so no packet is sent."""

import asyncio

from sandbox_first_proxy import connect, errors
from sandbox_first_proxy.access_log import Attempt
from sandbox_first_proxy.enforcer import ProxyError
from support.env import SECRET

PUBLIC, OWN = "203.0.114.1", "203.0.114.2"
UPSTREAM = {"https": "http://upstream.test:3128", "http": "http://upstream.test:3128"}


def test_only_checked_addresses_are_connected_to(make_enforcer, monkeypatch):
    async def connect_first(_, addresses, __):
        return connect.UpstreamConnection(None, addresses)

    def connected(allow, found, upstream_proxies):
        # A second lookup would get another answer, as in DNS rebinding.
        answers = iter([found, ["rebound"]])

        async def resolve(_, host):
            return ["upstream"] if host == "upstream.test" else next(answers)

        monkeypatch.setattr(connect, "_resolve", resolve)
        enforcer = make_enforcer(allow=[allow], upstream_proxies=upstream_proxies)
        attempt = Attempt("http", "a.example.com", 80)
        try:
            return asyncio.run(
                connect.open_connection(enforcer, enforcer.sandbox_context(), attempt, "http")
            ).address
        except ProxyError as error:
            return error.status

    monkeypatch.setattr(connect, "_is_own_address", OWN.__eq__)
    monkeypatch.setattr(connect, "_connect_first", connect_first)
    cases = [
        ("*.example.com", [PUBLIC], {}, [PUBLIC]),
        ("*.example.com", ["10.0.0.1", PUBLIC], {}, [PUBLIC]),
        ("*.example.com", ["10.0.0.1"], {}, 403),
        ("*.example.com", [OWN], {}, 403),
        ("a.example.com", ["10.0.0.1"], {}, ["10.0.0.1"]),
        ("a.example.com", ["127.0.0.1"], {}, 403),
        ("a.example.com", ["169.254.169.254"], {}, 403),
        ("*.example.com", [PUBLIC], UPSTREAM, ["upstream"]),
        ("*.example.com", ["10.0.0.1", PUBLIC], UPSTREAM, 403),
    ]
    assert [connected(*case[:3]) for case in cases] == [case[3] for case in cases]


def test_an_address_of_this_machine_is_recognised():
    assert connect._is_own_address("127.0.0.1") and not connect._is_own_address(PUBLIC)


def test_the_description_of_a_failure_quotes_no_traffic():
    assert errors.describe(ValueError(f"invalid header: {SECRET}")) == "a message was malformed"
