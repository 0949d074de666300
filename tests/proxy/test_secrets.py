import base64
import gzip
import json
import sys
import threading
import zlib
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from mitmproxy.http import Headers
from sandbox_first_proxy import checks, limits
from sandbox_first_proxy.checks import Destination
from sandbox_first_proxy.secrets import SecretInjector
from support.env import READ_PYTHON, SECRET, ok, put
from support.origins import NAME, Origin, free_port, network_events, nginx, origin_flags
from websockets.sync.server import serve

from sandbox.egress.settings import ProxyPlacement, ProxySettings, Secret

BEARER = 'curl -sSi --compressed -H "Authorization: Bearer $SERVICE_TOKEN"'
WITH_SECRET = ["--secret", "SERVICE_TOKEN@origin.test"]


@pytest.mark.parametrize("value", [SECRET, "fake-short"])
def test_an_echoed_secret_is_redacted_across_chunks_and_compression(env, origin, value):
    env.environ["SERVICE_TOKEN"] = value
    urls = " ".join(f"'{origin.url}/echo?{way}'" for way in ("", "drip=1", "gzip=1", "gzip=1&drip=1"))
    placeholder, output = ok(
        env.sh(f"echo $SERVICE_TOKEN; {BEARER} {urls}", [*origin.flags, *WITH_SECRET])
    ).split("\n", 1)
    assert [request["headers"]["authorization"] for request in origin.requests] == [f"Bearer {value}"] * 4
    assert value not in output and output.count(placeholder) == 8


def test_basic_credentials_are_injected_and_redacted(env, origin):
    output = ok(env.sh(f'curl -sSi -u "git:$SERVICE_TOKEN" {origin.url}/echo', [*origin.flags, *WITH_SECRET]))
    real = base64.b64encode(f"git:{SECRET}".encode()).decode()
    assert origin.requests[0]["headers"]["authorization"] == f"Basic {real}"
    assert real not in output


def test_a_secret_goes_only_into_headers_and_only_over_tls(env, origin, plain):
    script = f'{BEARER} {plain.url}; curl -sS -d "$SERVICE_TOKEN" "{origin.url}/$SERVICE_TOKEN"'
    ok(env.sh(script, [*origin.flags, *plain.flags, *WITH_SECRET]))
    assert len(origin.requests + plain.requests) == 2
    assert SECRET not in json.dumps(origin.requests + plain.requests)


def test_a_secret_for_one_port_stays_off_the_others(env, origin):
    ok(
        env.sh(
            f"{BEARER} {origin.url}",
            [*origin.flags, "--allow", origin.name, "--secret", "SERVICE_TOKEN@origin.test:443"],
        )
    )
    assert SECRET not in origin.requests[0]["headers"]["authorization"]


def test_a_secret_is_redacted_from_http2(env):
    port = nginx(env)
    output = ok(
        env.sh(f"{BEARER} https://origin.test:{port}/protocol", [*origin_flags(env, port), *WITH_SECRET])
    )
    assert "HTTP/2.0 Bearer" in output and SECRET not in output


def test_a_response_that_cannot_be_searched_is_withheld(env, origin):
    origin.routes["/br"] = lambda handler: handler.reply(SECRET.encode(), headers={"Content-Encoding": "br"})
    output = ok(
        env.sh(f"{BEARER} -H 'Accept-Encoding: br, gzip' {origin.url}/br", [*origin.flags, *WITH_SECRET])
    )
    assert "cannot look for secrets" in output and origin.requests[0]["headers"]["accept-encoding"] == "gzip"


def test_a_tunnelled_host_cannot_have_a_secret(env, origin):
    result = env.run("true", flags=[*origin.flags, *WITH_SECRET, "--tunnel", "*.test"])
    assert result.returncode == 125 and "tunnelled" in result.stderr


def test_a_secret_is_redacted_from_trailers(origin, start_proxy):
    def trail(handler):
        handler.begin_chunks()
        handler.wfile.write(f"0\r\nX-Echo: {SECRET}\r\n\r\n".encode())

    origin.routes["/"] = trail
    proxy = start_proxy(allow=[origin.authority], secrets=[Secret("S", "placeholder", SECRET, [origin.name])])
    with proxy.tunnel(origin.port, alpn=["http/1.1"]) as client:
        client.sendall(b"GET / HTTP/1.1\r\nConnection: close\r\n\r\n")
        assert client.makefile("rb").read().endswith(b"X-Echo: placeholder\r\n\r\n")


def test_a_secret_that_contains_another_is_redacted_whole_from_a_response():
    headers = Headers(x="fake-key-and-more")
    SecretInjector([Secret("A", "1", "fake-key", []), Secret("B", "2", "fake-key-and-more", [])]).redact(
        headers
    )
    assert headers["x"] == "2"


def test_a_decompression_bomb_is_unpacked_in_bounded_steps():
    injector, unpacker = SecretInjector([Secret("S", "placeholder", SECRET, [])]), zlib.decompressobj(31)
    injector.begin_body(Headers(content_encoding="gzip"))
    sizes = [len(unpacker.decompress(piece)) for piece in injector.redact_body(gzip.compress(bytes(4 << 20)))]
    assert sum(sizes) == 4 << 20 and max(sizes) <= limits.MAX_READ_BYTES


NEAR_MISSES = st.lists(st.sampled_from([b"abab-c", b"ab", b"abab-", b"x"])).map(b"".join)


@given(NEAR_MISSES, NEAR_MISSES, st.integers(1, 9), st.booleans())
@example(b"ab", b"abab-", 1, False)
def test_no_way_of_cutting_a_body_lets_a_secret_through(before, after, step, compressed):
    injector, body = SecretInjector([Secret("S", "123456", "abab-c", ["h"])]), before + b"abab-c" + after
    injector.begin_body(Headers(content_encoding="gzip" if compressed else "identity"))
    middle = len(before) + 3  # The two gzip members meet inside a secret.
    sent = gzip.compress(body[:middle]) + gzip.compress(body[middle:]) if compressed else body
    pieces = [sent[start : start + step] for start in range(0, len(sent), step)]
    result = b"".join(out for piece in (*pieces, b"") for out in injector.redact_body(piece))
    assert (zlib.decompress(result, 31) if compressed else result) == body.replace(b"abab-c", b"123456")


def test_a_secret_is_redacted_from_a_status_line_and_a_headers_name(env, origin):
    def echo(handler):
        for status in (103, 401):
            handler.wfile.write(
                f"HTTP/1.1 {status} Bad {SECRET}\r\nX-{SECRET}: 1\r\nContent-Length: 0\r\n\r\n".encode()
            )

    origin.routes["/"] = echo
    output = ok(env.sh(f"{BEARER} --http1.1 {origin.url}", [*origin.flags, *WITH_SECRET]))
    assert "401 Bad " in output and SECRET not in output


def test_a_secret_goes_into_a_url_only_if_the_user_says_so(env, origin):
    env.environ["SERVICE_TOKEN"] = "fake:key/with+odd&signs"
    origin.routes["/botfake:key%2Fwith+odd&signs/me"] = lambda handler: handler.reply(handler.path.encode())
    script = f'echo $SERVICE_TOKEN; curl -sS "{origin.url}/bot$SERVICE_TOKEN/me?key=$SERVICE_TOKEN"'
    result = env.sh(script, [*origin.flags, *WITH_SECRET])
    assert "fake" not in origin.paths[0] and "--secret-in-url SERVICE_TOKEN" in result.stderr
    result = env.sh(script, [*origin.flags, *WITH_SECRET, "--secret-in-url", "SERVICE_TOKEN"])
    assert origin.paths[1] == "/botfake:key%2Fwith+odd&signs/me?key=fake%3Akey%2Fwith%2Bodd%26signs"
    placeholder, echoed = result.stdout.split()
    assert echoed == f"/bot{placeholder}/me?key={placeholder}" and result.stderr == ""
    assert "fake" not in json.dumps(env.events()) and network_events(env, secrets=["SERVICE_TOKEN"])


def test_a_placeholder_that_goes_out_unreplaced_is_reported_with_the_reason(env, origin, plain):
    other = Origin(env, "other.test")
    script = f'{BEARER} {origin.url} {plain.url}; curl -sS -u "me:$SERVICE_TOKEN" {other.url}'
    script += f"; (printf %.8s $SERVICE_TOKEN; sleep 0.2; echo $SERVICE_TOKEN | cut -c9-) | curl -sS -T- {origin.url}/"
    errors = env.sh(script, [*origin.flags, *plain.flags, *other.flags, *WITH_SECRET, "-q"]).stderr
    assert all(
        reason in errors for reason in ("only over TLS", "only for origin.test", "in a request's body")
    )
    outcomes = [event.get("unreplaced") for event in env.events() if event["type"] == "outcome"]
    assert outcomes == [None, *[["SERVICE_TOKEN"]] * 3]


def test_the_debug_switch_shows_no_secret(env, origin):
    result = env.sh(f"curl -s {origin.url}/{SECRET}", [*origin.flags, *WITH_SECRET, "--debug-proxy"])
    assert "path=/[secret]" in result.stderr and SECRET not in result.stderr


def test_a_secret_is_redacted_as_the_usual_encoders_spell_it():
    value = "fake/Key+0123 4=="
    spellings = [
        quote(value),
        quote_plus(value),
        quote(quote(value, "")),
        "fake%2fKey%2b0123%204%3d%3d",
        value.replace("/", "\\/"),
    ]
    injector = SecretInjector([Secret("S", "placeholder", value, [])])
    assert [injector.redact_bytes(text.encode()) for text in spellings] == [b"placeholder"] * len(spellings)


def test_only_a_secret_can_be_let_into_urls(env):
    result = env.run("true", flags=[*WITH_SECRET, "--secret-in-url", "SERVICE_TOKN"])
    assert result.returncode == 125 and "--secret-in-url" in result.stderr


PLAIN_BEARER = 'curl -sS -H "Authorization: Bearer $SERVICE_TOKEN"'


def gateway_flags(port, host="localhost"):
    return ["--allow", f"localhost:{port}", "--secret", f"SERVICE_TOKEN@{host}:{port}"]


def received(origin):
    return [request["headers"]["authorization"] == f"Bearer {SECRET}" for request in origin.requests]


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "[::1]"])
def test_a_gateway_on_loopback_gets_its_secret_by_every_route_and_cannot_echo_it(backend_env, host):
    gateway = Origin(backend_env, "localhost", tls=False)
    routes = [
        "",
        "--noproxy ''",
        "--noproxy '' --proxytunnel",
        "--noproxy '' --socks5-hostname ${all_proxy#*//}",
    ]
    script = f"{PLAIN_BEARER} http://127.0.0.1:{gateway.port}/echo"
    script += "".join(f"; {PLAIN_BEARER} {route} {gateway.url}/echo" for route in routes)
    result = backend_env.sh(script, gateway_flags(gateway.port, host))
    assert received(gateway) == [True] * 5 and result.stderr == ""
    assert result.stdout.count("Bearer") == 5 and SECRET not in result.stdout
    assert len(network_events(backend_env, secrets=["SERVICE_TOKEN"])) == 5
    assert SECRET not in json.dumps(backend_env.events())


def test_a_secret_with_no_port_reaches_no_loopback_port_in_clear(env):
    gateway = Origin(env, "localhost", tls=False)
    flags = ["--allow", gateway.authority, "--secret", "SERVICE_TOKEN@localhost"]
    errors = env.sh(f"{PLAIN_BEARER} {gateway.url}", flags).stderr
    assert received(gateway) == [False] and f"--secret SERVICE_TOKEN@localhost:{gateway.port}" in errors


def test_a_name_that_only_resolves_to_loopback_gets_no_secret_in_clear(env, plain):
    errors = env.sh(
        f"{PLAIN_BEARER} {plain.url}", [*plain.flags, *gateway_flags(plain.port, plain.name)]
    ).stderr
    assert received(plain) == [False] and "only over TLS" in errors and "to send it there" not in errors


def test_localhost_gets_no_secret_in_clear_once_it_is_resolved_elsewhere(env, monkeypatch):
    bind = Origin.server_bind

    def bind_elsewhere(server):
        server.server_address = ("127.0.0.2", 0)
        bind(server)

    monkeypatch.setattr(Origin, "server_bind", bind_elsewhere)
    other = Origin(env, "localhost", tls=False)
    ok(
        env.sh(
            f"{PLAIN_BEARER} {other.url}", [*gateway_flags(other.port), "--resolve", "localhost=127.0.0.2"]
        )
    )
    assert received(other) == [False]


def test_an_upstream_proxy_never_sees_a_gateways_secret(env, plain):
    gateway = Origin(env, "localhost", tls=False)
    env.environ["ALL_PROXY"] = f"http://127.0.0.1:{plain.port}"
    ok(env.sh(f"{PLAIN_BEARER} {gateway.url}", gateway_flags(gateway.port)))
    assert received(gateway) == [True] and not plain.connections


def test_a_sandbox_cannot_send_itself_a_secret_through_its_published_port(env):
    port, inner = free_port(), free_port()
    put(
        env.work / "server.py",
        f"""import socket, subprocess
server = socket.create_server(("127.0.0.1", {inner}))
subprocess.Popen('{PLAIN_BEARER} http://localhost:{port}', shell=True)
print(server.accept()[0].recv(9999))""",
    )
    output = ok(env.run("python3", "server.py", flags=[*gateway_flags(port), "--publish", f"{port}:{inner}"]))
    assert "Bearer" in output and SECRET not in output


def test_a_request_that_an_addon_sends_to_another_port_leaves_the_secret_behind(env):
    gateway, other = (Origin(env, "localhost", tls=False) for _ in range(2))
    source = f"def request(flow):\n    if flow.request.path == '/away': flow.request.port = {other.port}"
    flags = [
        *gateway_flags(gateway.port),
        "--allow",
        other.authority,
        "--addon",
        put(env.root / "a.py", source),
    ]
    ok(env.sh(f"{PLAIN_BEARER} {gateway.url}/away {gateway.url}/echo", flags))
    assert (received(gateway), received(other)) == ([True], [False])


def test_a_gateways_secret_is_redacted_from_a_websocket(env):
    seen = []

    def echo(connection):
        seen.append(connection.request.headers["Authorization"])
        connection.send(seen[0])

    server = env.cleanup.enter_context(serve(echo, "127.0.0.1", 0))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    port = server.socket.getsockname()[1]
    source = f"""import os
from websockets.sync.client import connect
token = os.environ["SERVICE_TOKEN"]
with connect("ws://localhost:{port}/", additional_headers={{"Authorization": token}}) as ws:
    print(ws.recv() == token)"""
    assert ok(env.run(sys.executable, "-c", source, flags=[*gateway_flags(port), *READ_PYTHON])) == "True\n"
    assert seen == [SECRET]


def test_no_port_is_local_for_a_proxy_that_cannot_reach_the_hosts_loopback():
    settings, destination = ProxySettings(), Destination("http", "localhost", 4000)
    elsewhere = settings._replace(placement=ProxyPlacement(host_loopback="alias", reaches_loopback=False))
    assert checks.is_local(settings, destination) and not checks.is_local(elsewhere, destination)


def test_a_placeholder_for_another_host_is_marked_wherever_it_is(start_proxy, plain, logged):
    key, login = "0123456789abcdef", "fedcba9:76543210"
    known = [Secret("KEY", key, SECRET, ["*.own.test"]), Secret("LOGIN", login, "", ["*.own.test"])]
    proxy = start_proxy(allow=[f"{plain.authority}/open/**"], secrets=known)
    ways = {
        f"/{key}": ("", "", ["KEY"]),
        f"/query?a={quote(login)}": ("", "", ["LOGIN"]),
        "/header": (f"Key: {key}\r\n", "", ["KEY"]),
        "/basic": (f"Authorization: Basic {base64.b64encode(login.encode()).decode()}\r\n", "", ["LOGIN"]),
        "/body": ("", f"{key} {login}", ["KEY", "LOGIN"]),
        "/none": ("", "text", None),
    }
    for start in (f"{plain.url}/open", f"{plain.url}/shut", "http://blocked.test", "http://a.own.test"):
        for path, (header, body, names) in ways.items():
            proxy.send(
                f"PUT {start}{path} HTTP/1.1\r\n{header}Content-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            event = logged()[-1]
            if body and event["verdict"] == "allow":
                [event] = logged(type="outcome", id=event["id"])
            assert event.get("misused") == (None if "own" in start else names), (start, path)
    proxy.send(f"CONNECT {key}.blocked.test:443 HTTP/1.1\r\n\r\n".encode())
    assert logged()[-1]["misused"] == ["KEY"] and len(plain.requests) == len(ways)
    with proxy.connect() as stalling:
        stalling.sendall(b"PUT http://blocked.test/ HTTP/1.1\r\nContent-Length: 9\r\n\r\n")
        assert stalling.recv(99).startswith(b"HTTP/1.1 403")


def test_an_observed_request_gets_no_secret_and_its_response_is_still_redacted(start_proxy, origin, logged):
    known = [Secret("KEY", placeholder := "p" * len(SECRET), SECRET, [NAME])]
    proxy = start_proxy(allow=[f"GET {origin.authority}/listed"], secrets=known, observe=True)
    origin.routes["/stored"] = lambda handler: handler.reply(SECRET.encode())
    for path, header in (
        ("/listed", "A: b"),
        ("/listed", "X-HTTP-Method-Override: DELETE"),
        ("/stored", "A: b"),
    ):
        with proxy.tunnel(origin.port, ["http/1.1"]) as client:
            head = f"GET {path} HTTP/1.1\r\n{header}\r\nKey: {placeholder}\r\nConnection: close\r\n\r\n"
            client.sendall(head.encode())
            answer = client.makefile().read()
    assert [request["headers"]["key"] for request in origin.requests] == [SECRET, placeholder, placeholder]
    assert answer.endswith(placeholder) and len(logged(observed=True)) == 2
    assert not any("misused" in event for event in logged() + logged(type="outcome"))
