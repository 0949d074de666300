"""A secret over plain HTTP, which only a named port of the host's loopback may get."""

import json
import sys
import threading
from dataclasses import replace

import pytest
from sandbox_first_proxy import checks
from sandbox_first_proxy.checks import Destination
from support.env import READ_PYTHON, SECRET, ok, put
from support.origins import Origin, free_port, network_events
from websockets.sync.server import serve

from sandbox.egress.settings import ProxyPlacement, ProxySettings

BEARER = 'curl -sS -H "Authorization: Bearer $SERVICE_TOKEN"'


def flags_for(port, host="localhost"):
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
    script = f"{BEARER} http://127.0.0.1:{gateway.port}/echo"
    script += "".join(f"; {BEARER} {route} {gateway.url}/echo" for route in routes)
    result = backend_env.sh(script, flags_for(gateway.port, host))
    assert received(gateway) == [True] * 5 and result.stderr == ""
    assert result.stdout.count("Bearer") == 5 and SECRET not in result.stdout
    assert len(network_events(backend_env, secrets=["SERVICE_TOKEN"])) == 5
    assert SECRET not in json.dumps(backend_env.events())


def test_a_secret_with_no_port_reaches_no_loopback_port_in_clear(env):
    gateway = Origin(env, "localhost", tls=False)
    flags = ["--allow", gateway.authority, "--secret", "SERVICE_TOKEN@localhost"]
    errors = env.sh(f"{BEARER} {gateway.url}", flags).stderr
    assert received(gateway) == [False] and f"--secret SERVICE_TOKEN@localhost:{gateway.port}" in errors


def test_a_name_that_only_resolves_to_loopback_gets_no_secret_in_clear(env, plain):
    errors = env.sh(f"{BEARER} {plain.url}", [*plain.flags, *flags_for(plain.port, plain.name)]).stderr
    assert received(plain) == [False] and "only over TLS" in errors and "to send it there" not in errors


def test_localhost_gets_no_secret_in_clear_once_it_is_resolved_elsewhere(env, monkeypatch):
    bind = Origin.server_bind

    def bind_elsewhere(server):
        server.server_address = ("127.0.0.2", 0)
        bind(server)

    monkeypatch.setattr(Origin, "server_bind", bind_elsewhere)
    other = Origin(env, "localhost", tls=False)
    ok(env.sh(f"{BEARER} {other.url}", [*flags_for(other.port), "--resolve", "localhost=127.0.0.2"]))
    assert received(other) == [False]


def test_an_upstream_proxy_never_sees_a_gateways_secret(env, plain):
    gateway = Origin(env, "localhost", tls=False)
    env.environ["ALL_PROXY"] = f"http://127.0.0.1:{plain.port}"
    ok(env.sh(f"{BEARER} {gateway.url}", flags_for(gateway.port)))
    assert received(gateway) == [True] and not plain.connections


def test_a_sandbox_cannot_send_itself_a_secret_through_its_published_port(env):
    port, inner = free_port(), free_port()
    put(
        env.work / "server.py",
        f"""import socket, subprocess
server = socket.create_server(("127.0.0.1", {inner}))
subprocess.Popen('{BEARER} http://localhost:{port}', shell=True)
print(server.accept()[0].recv(9999))""",
    )
    output = ok(env.run("python3", "server.py", flags=[*flags_for(port), "--publish", f"{port}:{inner}"]))
    assert "Bearer" in output and SECRET not in output


def test_a_request_that_an_addon_sends_to_another_port_leaves_the_secret_behind(env):
    gateway, other = (Origin(env, "localhost", tls=False) for _ in range(2))
    source = f"def request(flow):\n    if flow.request.path == '/away': flow.request.port = {other.port}"
    flags = [*flags_for(gateway.port), "--allow", other.authority, "--addon", put(env.root / "a.py", source)]
    ok(env.sh(f"{BEARER} {gateway.url}/away {gateway.url}/echo", flags))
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
    assert ok(env.run(sys.executable, "-c", source, flags=[*flags_for(port), *READ_PYTHON])) == "True\n"
    assert seen == [SECRET]


def test_no_port_is_local_for_a_proxy_that_cannot_reach_the_hosts_loopback():
    settings, destination = ProxySettings(), Destination("http", "localhost", 4000)
    elsewhere = replace(settings, placement=ProxyPlacement(host_loopback="alias", reaches_loopback=False))
    assert checks.is_local(settings, destination) and not checks.is_local(elsewhere, destination)
