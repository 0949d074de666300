"""SSRF and DNS rebinding. The resolver is replaced, and so is the connection to any address but loopback."""

import asyncio
import socket
import threading

from sandbox_first_proxy import connect, errors
from sandbox_first_proxy.access_log import Attempt
from sandbox_first_proxy.enforcer import ProxyError
from support.env import SECRET
from support.origins import Origin, network_events

from sandbox import Policy, Sandbox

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


def test_a_name_is_resolved_by_the_launcher_and_a_failure_names_its_cause(env, monkeypatch):
    origin, real = Origin(env, "named.test", tls=False), socket.getaddrinfo

    def resolver(host, *rest, **more):
        if host == "missing.test":
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return real(host.replace("named.test", "127.0.0.1"), *rest, **more)

    monkeypatch.setattr(socket, "getaddrinfo", resolver)
    with Sandbox(
        Policy(network={"allow": [origin.authority, f"localhost:{origin.port}", "missing.test"]})
    ) as box:
        output = box.run(["curl", "-s", origin.url, "http://missing.test"]).stdout
    assert output.startswith(b"hello") and b"cannot be resolved (Name or service not known)" in output


def test_a_range_is_reached_with_and_without_the_proxy_variables(env):
    with socket.create_server(("127.0.9.5", 0)) as server:
        port = server.getsockname()[1]

        def respond():
            for _ in range(2):
                with server.accept()[0] as connection:
                    connection.recv(999)
                    connection.sendall(b"HTTP/1.0 200 OK\r\n\r\nreached ")

        threading.Thread(target=respond, daemon=True).start()
        urls = " ".join(f"http://127.0.9.{last}:{port}" for last in (5, 6, 200))
        flags = ["--allow", f"127.0.9.0/25:{port}", "--deny", "127.0.9.6/31"]
        result = env.sh(f"curl -s {urls}; curl -s --noproxy '*' {urls}", flags)
    assert result.stdout.count("reached") == 2 and "denied by the rule '127.0.9.6/31'" in result.stderr
    assert [event["host"] for event in network_events(env, verdict="deny")] == [
        "127.0.9.6",
        "127.0.9.200",
    ] * 2
