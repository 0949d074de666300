"""The allowlist and the audit log, on every backend."""

import json
import socket
import struct
import urllib.request

import pytest
from support.env import SECRET, ok, wait_for
from support.origins import Origin, free_port, network_events, origin_flags, tcp_server

from sandbox import Policy, Sandbox


def test_an_allowed_request_arrives_and_is_logged_with_its_outcome(backend_env):
    origin = Origin(backend_env)
    url = f"{origin.url}/echo?token=in-the-query"
    seen = json.loads(
        ok(backend_env.run("curl", "-sS", "-d", "the body", "-H", "X-A: a-value", url, flags=origin.flags))
    )
    assert (seen["body"], seen["headers"]["x-a"]) == ("the body", "a-value")
    [request] = network_events(backend_env, protocol="http")
    wanted = {
        "verdict": "allow",
        "host": origin.name,
        "method": "POST",
        "path": "/echo",
        "rule": origin.authority,
    }
    assert wanted.items() <= request.items()
    [outcome] = [event for event in backend_env.events() if event["type"] == "outcome"]
    assert (outcome["id"], outcome["status"], outcome["error"]) == (request["id"], 200, None)
    assert outcome["sent"] > len("the body") and outcome["received"] > 100
    assert not any(
        text in json.dumps(backend_env.events()[1:]) for text in ("in-the-query", "the body", "a-value")
    )


@pytest.mark.parametrize("tls", [True, False])
def test_an_unlisted_host_gets_nothing_and_the_summary_names_the_flag(backend_env, tls):
    origin = Origin(backend_env, tls=tls)
    result = backend_env.run("curl", "-sS", origin.url, flags=origin.unlisted)
    assert f"to allow it: --allow {origin.authority}" in result.stderr
    assert origin.connections == 0
    assert network_events(backend_env, verdict="deny", host=origin.name, port=origin.port)
    assert ok(backend_env.run("curl", "-sS", origin.url, flags=origin.flags)) == "hello"


def test_the_hosts_own_ports_are_closed_unless_named(backend_env):
    origin = Origin(backend_env, tls=False)
    script = (
        f"curl -sSm5 http://localhost:{origin.port}; curl -sSm5 --noproxy '' http://127.0.0.1:{origin.port}"
    )
    backend_env.attempt(script, ["--allow", "*"])
    assert origin.connections == 0
    assert backend_env.attempt(script, ["--allow", f"localhost:{origin.port}"]).count("hello") == 2


def test_a_secret_reaches_only_its_host_and_never_the_sandbox(backend_env):
    origin, other = Origin(backend_env), Origin(backend_env, "other.test")
    curl = 'curl -sSi -H "Authorization: Bearer $SERVICE_TOKEN"'
    script = f"env; cat /proc/*/environ; {curl} {origin.url}/echo {other.url}/echo"
    output = backend_env.attempt(
        script, [*origin.flags, *other.flags, "--secret", f"SERVICE_TOKEN@{origin.name}"]
    )
    assert origin.requests[0]["headers"]["authorization"] == f"Bearer {SECRET}"
    assert SECRET not in output + json.dumps([other.requests[0], backend_env.events()])
    assert [event.get("secrets") for event in network_events(backend_env, protocol="http")] == [
        ["SERVICE_TOKEN"],
        None,
    ]


def test_a_published_port_is_on_the_hosts_loopback_and_opens_nothing_else(backend_env):
    port, local = free_port(), Origin(backend_env, tls=False)
    script = f"echo started; curl -sm2 localhost:{local.port} > out; exec python3 -m http.server -b 127.0.0.1 {port}"
    backend_env.start(script, ["--publish", port])

    def listing():
        try:
            return urllib.request.urlopen(f"http://127.0.0.1:{port}", timeout=5).read()
        except OSError:
            return None

    assert b"out" in wait_for(listing)
    assert local.connections == 0
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", port))


@pytest.mark.not_on("seatbelt")
def test_a_client_that_ignores_the_proxy_obeys_the_same_rules(backend_env):
    origin, other = Origin(backend_env), Origin(backend_env, "other.test")
    script = f"curl -sS --noproxy '*' {origin.url} {other.url} https://{origin.name}:{other.port}"
    result = backend_env.sh(script, [*origin.flags, *other.unlisted])
    assert (result.stdout, other.connections) == ("hello", 0)
    assert network_events(backend_env, protocol="http", verdict="allow", method="GET")
    assert network_events(backend_env, protocol="dns", verdict="deny", host=other.name)
    if backend_env.backend != "gvisor":  # Its own kernel refuses a port with no listener, unseen.
        assert network_events(backend_env, protocol="tcp", verdict="deny", host=origin.name, port=other.port)
    assert f"--allow {other.name}" in result.stderr


@pytest.mark.not_on("seatbelt")
def test_plain_tcp_works_where_the_server_speaks_first(backend_env):
    def greet(connection):
        connection.sendall(b"220 ready\n")
        connection.sendall(connection.makefile("rb").read().upper())

    port = tcp_server(backend_env, greet).port
    source = f"""import socket
with socket.create_connection(("origin.test", {port})) as s:
    print(s.recv(99)); s.sendall(b"\\0quit"); s.shutdown(socket.SHUT_WR); print(s.recv(99))"""
    assert (
        ok(backend_env.python(source, origin_flags(backend_env, port))) == "b'220 ready\\n'\nb'\\x00QUIT'\n"
    )
    assert network_events(backend_env, protocol="tcp", verdict="allow", tunnelled=True)


def test_a_running_sandbox_reports_each_commands_own_refusals(backend_env):
    origin = Origin(backend_env)
    with Sandbox(Policy(network=origin.network, **backend_env.settings)) as box:
        refused = box.run(["curl", "-s", "https://other.test", "https://other.test"])
        allowed = box.run(["curl", "-s", origin.url])
    assert [(b.host, b.port, b.count, b.fix) for b in refused.blocked] == [
        ("other.test", 443, 2, "--allow other.test")
    ]
    assert (allowed.stdout, allowed.blocked) == (b"hello", ())


@pytest.mark.parametrize(
    "greeting", ["GET / HTTP/1.0\r\n\r\n", "\0 not HTTP"], ids=["inspected", "tunnelled"]
)
def test_an_answer_that_the_origin_breaks_off_does_not_end_as_a_whole_one_would(backend_env, greeting):
    endings = [False, True]

    def serve(connection):
        connection.recv(9999)
        connection.sendall(b"HTTP/1.0 200 OK\r\n\r\npart")
        if endings.pop(0):
            wait_for((backend_env.work / "read").exists)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.close()

    port = tcp_server(backend_env, serve).port
    source = f"""import socket
for name in "whole", "read":
    s = socket.create_connection(("origin.test", {port}), timeout=20)
    s.sendall({greeting.encode()})
    data = b""
    while not data.endswith(b"part"): data += s.recv(999)
    open(name, "w").close()
    try: print(s.recv(1))
    except ConnectionResetError: print("reset")"""
    assert ok(backend_env.python(source, origin_flags(backend_env, port))).split() == ["b''", "reset"]
