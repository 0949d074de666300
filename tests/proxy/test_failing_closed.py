"""When the proxy cannot do its job, nothing gets out."""

import asyncio
import socket
from contextlib import asynccontextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mitmproxy import dns
from sandbox_first_proxy import checks, connect, tls
from sandbox_first_proxy.access_log import Attempt
from sandbox_first_proxy.dns import DnsServer
from sandbox_first_proxy.enforcer import Enforcer, ProxyError
from sandbox_first_proxy.server import ProxyServer

from sandbox.audit.writer import AuditLog
from sandbox.egress.settings import ProxySettings


def gate_with(folder, **settings):
    (path := folder / "run.jsonl").unlink(missing_ok=True)
    AuditLog(path, create=True).close()
    return Enforcer(ProxySettings(record=str(path), **settings), None, None)


@asynccontextmanager
async def proxy_for(folder, origin):
    """The proxy in this process, so that a fault can be put into it. Gives a function that asks it once."""
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    sockets = [("proxy", listener.detach())]
    ProxyServer(gate_with(folder, allow=[origin.place], resolve={origin.name: "127.0.0.1"}, sockets=sockets))

    async def ask():
        reader, writer = await asyncio.open_connection(*address)
        writer.write(f"GET {origin.url}/ HTTP/1.0\r\n\r\n".encode())
        answer = await reader.read()
        writer.close()
        return answer

    yield ask


def test_an_error_while_judging_refuses_the_request(tmp_path, plain, monkeypatch):
    async def run():
        async with proxy_for(tmp_path, plain) as ask:
            assert (await ask()).endswith(b"hello")
            monkeypatch.setattr(checks, "judge", lambda *_: 1 / 0)
            assert b"hello" not in await ask()

    asyncio.run(run())
    assert plain.connections == 1 and "ZeroDivisionError" in (tmp_path / "run.jsonl").read_text()


def test_with_no_record_there_is_no_request(env, origin):
    process = env.start(f"curl -s {origin.url}; echo; read _; curl -s {origin.url}", origin.flags)
    next(env.state.glob("runs/*.jsonl")).unlink()
    output, errors = process.communicate("\n")
    assert origin.connections == 1 and "cannot be put on record" in output and "record" in errors


def test_a_request_is_on_record_before_its_origin_is_dialled(env, origin):
    recorded = []
    origin.verify_request = lambda *_: recorded.extend(env.events()) or True
    env.run("curl", "-s", f"{origin.url}/first", flags=origin.flags)
    assert recorded[-1]["path"] == "/first"


def test_nothing_gets_out_once_the_proxy_is_dead(env, origin):
    again = f"curl -sm9 {origin.url}; curl -sm9 --noproxy '*' {origin.url}"
    process = env.start(f"curl -s {origin.url}; echo; read _; {again}", origin.flags)
    proxy = env.proxy()
    proxy.kill()
    output, errors = process.communicate("\n")
    assert (output, origin.connections) == ("", 1) and "the proxy failed" in errors


@pytest.mark.parametrize(
    ("allow", "found", "dialled"),
    [
        ("*.example.com", ["203.0.114.1"], ["203.0.114.1"]),
        ("*.example.com", ["10.0.0.1", "203.0.114.1"], ["203.0.114.1"]),
        ("*.example.com", ["10.0.0.1"], None),
        ("a.example.com", ["10.0.0.1"], ["10.0.0.1"]),
        ("a.example.com", ["127.0.0.1"], None),
        ("a.example.com", ["169.254.169.254"], None),
    ],
)
def test_only_checked_addresses_are_handed_to_the_dialler(tmp_path, monkeypatch, allow, found, dialled):
    """Both the lookup and the dial are replaced, so no packet is sent."""

    async def resolve(_):
        return found

    async def first_to_answer(_, addresses, __):
        return addresses

    async def run():
        enforcer = gate_with(tmp_path, allow=[allow])
        try:
            return await connect.dial(enforcer, enforcer.context(), Attempt("http", "a.example.com", 443))
        except ProxyError:
            return None

    monkeypatch.setattr(connect, "_resolve", resolve)
    monkeypatch.setattr(connect, "_is_own", lambda _: False)
    monkeypatch.setattr(connect, "_first_to_answer", first_to_answer)
    assert asyncio.run(run()) == dialled


def query(name):
    labels = b"".join(bytes([len(label)]) + label for label in name.split(b"."))
    return b"\x12\x34\x01\0\0\1\0\0\0\0\0\0" + labels + b"\0\0\1\0\1"


def test_the_hosts_resolver_is_never_asked_about_a_name(tmp_path, monkeypatch):
    async def run():
        names = DnsServer(gate_with(tmp_path, allow=["*.example.com", "bücher.test"]), lambda *_: None, print)
        asked = (b"A.example.com", b"xn--bcher-kva.test", b"leak.other.test")
        return [dns.DNSMessage.unpack(await names.answer(query(name))) for name in asked]

    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it was asked"))
    first, second, refused = asyncio.run(run())
    assert [str(each.answers[0].ipv4_address) for each in (first, second)] == ["127.77.0.2", "127.77.0.3"]
    assert refused.response_code == 3 and "leak.other.test" in (tmp_path / "run.jsonl").read_text()


def test_the_dns_listener_survives_any_packet(tmp_path):
    @given(st.lists(st.tuples(st.integers(0, 40), st.binary(max_size=4)), min_size=1, max_size=4))
    def check(edits):
        async def run():
            packet = bytearray(query(b"a.example.com"))
            for place, data in edits:
                packet[place : place + 1] = data
            return await DnsServer(gate_with(tmp_path), lambda *_: None, print).answer(bytes(packet))

        answer = asyncio.run(run())
        assert answer is None or answer[6:8] == b"\0\0"

    check()


@given(st.binary(max_size=200))
def test_a_malformed_handshake_is_only_ever_a_value_error(tail):
    try:
        hello = tls.parse_hello(b"\3\3" + bytes(32) + b"\0\0\2\x13\1\1\0" + tail)
    except ValueError:
        return
    assert hello.name is None or hello.name.encode() in tail
