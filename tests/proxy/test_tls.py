"""The ClientHello's SNI, and the verification of origins."""

import ssl
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sandbox_first_proxy import checks, tls
from support.env import ok, put
from support.origins import NAME, Origin, network_events, origin_flags, signer, tcp_server, trust_flags

from sandbox import Policy, Sandbox
from sandbox.egress import ca_bundle


def vector(data, width=2):
    return len(data).to_bytes(width) + data


def sni(*names, name_type=0):
    return b"\0\0" + vector(vector(b"".join(bytes([name_type]) + vector(name) for name in names)))


ALPN = b"\0\x10" + vector(vector(vector(b"h2", 1)))
NAMES = st.lists(st.text("abcz09", min_size=1, max_size=9), min_size=1, max_size=4).map(".".join)


def hello(*extensions):
    """Version, random, no session, one cipher suite, no compression, and the extensions."""
    return b"\3\3" + bytes(32) + b"\0" + vector(b"\x13\1") + b"\1\0" + vector(b"".join(extensions))


def records(body, size=1 << 14):
    message = b"\1" + vector(body, 3)
    return b"".join(b"\x16\3\1" + vector(message[at : at + size]) for at in range(0, len(message), size))


@given(NAMES, st.integers(1, 120), st.booleans())
def test_the_sni_is_read_however_the_hello_is_fragmented(name, size, sni_first):
    extensions = [sni(name.encode()), ALPN][:: 1 if sni_first else -1]
    data = records(hello(*extensions), size)
    assert tls._first_message(data[:-1]) is None
    assert checks.parse_client_hello(tls._first_message(data + b"\x14later")) == (name, [b"h2"])


def test_a_hello_made_by_openssl_is_read():
    outgoing, context = ssl.MemoryBIO(), ssl.create_default_context()
    with pytest.raises(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=NAME).do_handshake()
    assert checks.parse_client_hello(tls._first_message(outgoing.read())) == (NAME, [])


def test_a_mutated_hello_gives_the_name_that_it_holds_or_a_value_error():
    body = hello(ALPN, sni(NAME.encode()))
    name_at, results = body.index(NAME.encode()), set()
    for at in range(len(body)):
        for byte in (0, 1, ord("x"), 255):
            mutated = body[:at] + bytes([byte]) + body[at + 1 :]
            try:
                name, _ = checks.parse_client_hello(mutated)
            except ValueError:
                results.add(ValueError)
                continue
            results.add(name)
            assert name is None or sni(name.encode())[6:] in mutated
            assert at < name_at or name == mutated[name_at:].decode()
    assert {ValueError, None, NAME, "xrigin.test"} <= results


def test_only_a_hello_with_one_matching_sni_or_none_enters_a_tunnel(env, start_proxy, logged):
    server = tcp_server(env, lambda connection: connection.sendall(connection.recv(999)))
    proxy = start_proxy(allow=[f"{NAME}:{server.port}"], tunnel=[NAME])
    allowed, other = NAME.encode(), b"other.test"

    def relayed(data):
        return proxy.send(b"CONNECT %s:%d HTTP/1.1\r\n\r\n%s" % (allowed, server.port, data)).endswith(data)

    fragments = records(hello(sni(allowed)), 40)
    refused = {
        "another name": records(hello(sni(other))),
        "another name, fragmented": records(hello(sni(other)), 3),
        "two extensions": records(hello(sni(allowed), sni(other))),
        "two names": records(hello(sni(allowed, other))),
        "an unreadable name": records(hello(sni(b"other.test\0"))),
        "an unknown name type": records(hello(sni(other, name_type=1))),
        "cut short": records(hello(sni(other))[:-3]),
        "a fragment that is not a handshake record": fragments[:45] + b"\x17" + fragments[46:],
    }
    assert [case for case, data in refused.items() if relayed(data)] == []
    assert (server.connections, len(logged(protocol="tls", verdict="deny"))) == (0, len(refused))
    assert (
        relayed(fragments) and relayed(records(hello(sni(b"ORIGIN.test")))) and relayed(records(hello(ALPN)))
    )


def test_the_handshake_must_agree_with_the_connection_also_in_a_tunnel(env, origin, statuses):
    other = (
        f"-k --connect-to ::{origin.authority} https://other.test:{origin.port} -H 'Host: {origin.authority}'"
    )
    for more in ([], ["--tunnel", origin.name]):
        assert statuses([*origin.flags, *more], other, origin.url) == ["000", "200"]
        assert "handshake names another host" in network_events(env, verdict="deny")[0]["reason"]
    assert origin.connections == 2


def test_an_origins_certificate_is_verified(env, origin):
    untrusted = env.run("curl", "-s", origin.url, flags=origin.flags[:-2])
    assert "cannot be verified" in untrusted.stdout and "--upstream-ca" in untrusted.stderr
    misnamed = origin_flags(env, origin.port, "other.test")
    assert "mismatch" in env.run("curl", "-s", f"https://other.test:{origin.port}", flags=misnamed).stdout
    assert origin.requests == []
    env.environ["SSL_CERT_FILE"] = str(origin.flags[-1])
    assert ok(env.run("curl", "-s", origin.url, flags=origin.flags[:-2])) == "hello"


def test_a_client_that_pins_its_ca_is_told_to_tunnel(env, origin):
    command = ("curl", "-sS", "--cacert", origin.flags[-1], origin.url)
    flags = [*origin.flags, "--read", origin.flags[-1]]
    assert f"to allow it: --tunnel {origin.authority}" in env.run(*command, flags=flags).stderr
    assert ok(env.run(*command, flags=[*flags, "--tunnel", origin.authority])) == "hello"
    assert network_events(env, protocol="tls", verdict="allow", tunnelled=True)


def test_a_ca_that_is_only_in_the_systems_bundle_counts(env, origin, monkeypatch):
    bundle = put(env.root / "bundle.crt", Path(ca_bundle.system_bundle()).read_text())
    monkeypatch.setattr(ca_bundle, "_SYSTEM_BUNDLES", (str(bundle),))

    def fetch():
        with Sandbox(Policy(network=origin.network | {"upstream_ca": None})) as box:
            return box.run(["curl", "-s", origin.url]).stdout

    assert b"cannot be verified" in fetch()
    damaged = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
    put(bundle, bundle.read_text() + damaged + signer().certificate.replace("\n", "\r\n"))
    assert fetch() == b"hello" and len(origin.requests) == 1


def test_an_origin_with_an_older_cipher_works_and_one_that_wants_a_client_certificate_is_explained(
    env, origin
):
    origin.context.verify_mode = ssl.CERT_REQUIRED
    assert "asks for a client certificate" in env.run("curl", "-s", origin.url, flags=origin.flags).stdout
    origin.context.verify_mode, origin.context.maximum_version = ssl.CERT_NONE, ssl.TLSVersion.TLSv1_2
    origin.context.set_ciphers("ECDHE-ECDSA-AES128-SHA")
    assert env.run("curl", "-s", origin.url, flags=origin.flags).stdout == "hello"


@pytest.mark.parametrize(
    ("certified", "is_served"), [("127.0.0.1", True), ("localhost", True), (NAME, False)]
)
def test_a_server_on_the_hosts_loopback_can_be_reached_by_its_address(env, certified, is_served):
    origin = Origin(env, name=certified)
    flags = ["--allow", f"127.0.0.1:{origin.port}", *trust_flags(env)]
    result = env.run("curl", "-fsS", "--noproxy", "*", f"https://127.0.0.1:{origin.port}/", flags=flags)
    assert (result.returncode == 0, len(origin.requests)) == (is_served, is_served), result.stderr
