"""The proxy's restart, what it sees without a listener, captures and addons, on every backend."""

import hashlib
import json
import socket
from contextlib import suppress

import pytest
from mitmproxy.io import read_flows_from_paths
from support.env import SECRET, ok, put, wait_for
from support.origins import Origin, free_port, network_events, proxy_states

from sandbox import Policy, Sandbox


@pytest.mark.not_on("seatbelt")
def test_a_dead_proxy_is_replaced_and_the_record_says_so(backend_env):
    env, origin = backend_env, Origin(backend_env)
    direct = f"curl -sm30 --noproxy '*' --resolve {origin.authority}:$address {origin.url}"
    script = f"address=$(getent hosts {origin.name} | cut -d' ' -f1); curl -s http://before.test >&2"
    script += f"; {direct}; echo; read _; {direct}"
    process = env.start(f"{script}; curl -sm30 {origin.url} https://other.test", origin.flags)
    env.kill_proxy()
    wait_for(lambda: proxy_states(env) == ["died", "restarted"])
    output, errors = process.communicate("\n")
    assert output == "hellohello" and "the proxy failed (its process ended)" in errors
    assert "--allow before.test" in errors
    ids = [event["id"] for event in network_events(env)]
    assert len(ids) == len(set(ids)) and network_events(env, host="other.test", verdict="deny")
    assert env.backend == "gvisor" or network_events(env, host="other.test")[0]["process"]["name"] == "curl"
    assert env.cli("verify", "last").returncode == 0


@pytest.mark.not_on("seatbelt")
def test_a_published_port_is_on_record_and_counts_as_upload(backend_env):
    port = free_port()
    put(backend_env.work / "small", "x" * 1000)
    put(backend_env.work / "large", "x" * 3_000_000)

    def fetch(name):
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), 20) as client:
            client.sendall(f"GET /{name} HTTP/1.0\r\n\r\n".encode())
            return client.makefile("rb").read()
        return b""

    policy = Policy(**backend_env.settings, network={"publish": [port]}, limits={"upload": "100K"})
    with Sandbox(policy) as box:
        box.spawn(["python3", "-m", "http.server", "-b", "127.0.0.1", str(port)])
        small = wait_for(lambda: fetch("small"))
        assert small.endswith(b"x" * 1000) and len(fetch("large")) < 100 << 10
    [refusal] = network_events(backend_env, verdict="deny")
    assert refusal["inbound"] and "upload limit" in refusal["reason"]
    assert network_events(backend_env, verdict="allow", inbound=True, port=port)
    assert len(small) in [event["sent"] for event in backend_env.events() if event["type"] == "outcome"]


@pytest.mark.not_on("seatbelt", "gvisor")
@pytest.mark.parametrize("flags", [[], ["--allow", "a.test"]], ids=["closed", "open"])
def test_udp_and_ipv6_attempts_are_on_record_and_the_sandboxs_own_traffic_is_not(backend_env, flags):
    """The sandbox has only loopback, so nothing leaves for these addresses, which are reserved for documentation."""
    source = """import socket
for family, own, far in ((socket.AF_INET, "127.0.0.1", "192.0.2.1"), (socket.AF_INET6, "::1", "2001:db8::1")):
    for address in (own, far):
        socket.socket(family, socket.SOCK_DGRAM).sendto(b"a", (address, 123))
        print(socket.socket(family).connect_ex((address, 9)) > 0)"""
    result = backend_env.python(source, flags)
    assert ok(result) == "True\n" * 4 and "UDP is never forwarded" in result.stderr
    seen = {(event["protocol"], event["host"], event["port"]) for event in network_events(backend_env)}
    assert seen == {
        (*kind[:1], host, kind[1])
        for kind in (("udp", 123), ("tcp", 9))
        for host in ("192.0.2.1", "2001:db8::1")
    }


@pytest.mark.not_on("seatbelt", "gvisor")
@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_a_silent_dial_to_a_port_of_the_host_is_explained(backend_env, address):
    port, unused = Origin(backend_env, tls=False).port, free_port()
    source = f"""import socket
for port in ({port}, {unused}):
    try: socket.create_connection(("{address}", port))
    except OSError: pass"""
    result = backend_env.python(source, ["--allow", "a.test"])
    assert result.returncode == 0 and f"to allow it: --allow localhost:{port}" in result.stderr
    assert [event["port"] for event in network_events(backend_env)] == [port]


def test_a_capture_and_an_addon_work_together(backend_env):
    env, origin = backend_env, Origin(backend_env)
    put(env.work / "tag.py", 'def request(flow):\n    flow.request.headers["X-Tag"] = flow.request.text\n')
    flags = [
        *origin.flags,
        "--addon",
        "tag.py",
        "--capture",
        "flows",
        "--secret",
        f"SERVICE_TOKEN@{origin.name}",
    ]
    script = f'curl -sS -d body -H "Authorization: $SERVICE_TOKEN" {origin.url}/echo; cat flows >&2 || true'
    result = env.sh(script, flags)
    assert json.loads(ok(result))["headers"]["x-tag"] == "body" and "X-Tag" not in result.stderr
    assert origin.requests[0]["headers"]["authorization"] == SECRET
    [flow], content = read_flows_from_paths([env.work / "flows"]), (env.work / "flows").read_bytes()
    assert flow.request.headers["x-tag"] == "body" and SECRET.encode() not in content
    [event] = [event for event in env.events() if event["type"] == "capture"]
    assert (event["sha256"], event["flows"]) == (hashlib.sha256(content).hexdigest(), 1)
