"""What a new proxy takes over from one that died, and when none is started."""

import json
import socket
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest
from support.env import wait_for
from support.origins import Origin, proxy_states

from sandbox import Policy, Sandbox
from sandbox.audit.writer import AuditLog
from sandbox.egress import control_client, proxy_manager, restarts
from sandbox.egress.attachment import InContainer
from sandbox.egress.settings import ProxyPlacement
from sandbox.util.errors import SandboxError
from sandbox.util.eventloop import EventLoop

CURL_TIMED_OUT = 28


def restart(env):
    before = proxy_states(env)
    env.kill_proxy()
    wait_for(lambda: len(proxy_states(env)) == len(before) + 2)


def test_killing_the_proxy_does_not_refill_the_upload_budget(env):
    origin = Origin(env)
    send = f"head -c 60000 /dev/zero | curl -so /dev/null -w '%{{http_code}}' --data-binary @- {origin.url}"
    with Sandbox(Policy(network=origin.network, limits={"upload": "100K"})) as box:
        assert box.run(["sh", "-c", send]).stdout == b"200"
        restart(env)
        assert box.run(["curl", "-s", origin.url]).stdout == b"hello"
        assert box.run(["sh", "-c", send]).stdout == b"403"


def test_answers_and_host_endpoints_outlast_the_proxy(env):
    origin, asked = Origin(env, tls=False), []

    def ask(host, port):
        asked.append(host)
        return "run" if host == origin.name else "no"

    curl = ["curl", "-s", origin.url, "http://other.test"]
    with Sandbox(Policy(network=origin.network | {"allow": []}), ask=ask) as box:
        first = box.run(curl).stdout
        with box._connection._transport._owner.session.proxy.open_host_endpoint() as endpoint:
            restart(env)
            assert box.run(curl).stdout == first and first.startswith(b"hello")
            assert env.host(f"curl -s -x {endpoint.proxy_url} {origin.url}") == "hello"
    assert asked == [origin.name, "other.test"]


def test_a_proxy_that_keeps_dying_leaves_the_network_closed(env, monkeypatch):
    monkeypatch.setattr(restarts, "_MAX_DEATHS_A_MINUTE", 2)
    origin = Origin(env)
    with Sandbox(Policy(network=origin.network)) as box:
        assert box.run(["curl", "-s", origin.url]).stdout == b"hello"
        restart(env)
        env.kill_proxy()
        wait_for(lambda: proxy_states(env) == ["died", "restarted", "failed"])
        result = box.run(["curl", "-sm9", origin.url])
    assert result.exit_code not in (0, CURL_TIMED_OUT) and origin.connections == 1
    assert "nothing gets out" in result.blocked[0].reason


@pytest.mark.parametrize(
    "message",
    [
        {"op": "log", "type": "end", "fields": {}},
        {"op": "resolve", "host": "a b", "id": 1},
        {"op": "capture", "piece": "", "is_last": True},
        {"op": "reply", "serial": 1, "blocked": [["a.test", "port", "", None, 1]]},
        {"op": "unknown"},
    ],
    ids=lambda message: message["op"],
)
def test_a_proxy_that_asks_for_more_than_it_may_is_stopped(tmp_path, message):
    launcher_end, proxy_end = socket.socketpair()
    fd, stopped = launcher_end.detach(), threading.Event()
    manager = proxy_manager.ProxyManager(Policy(), "run", SimpleNamespace(workspace="/"), {}, None)
    log = AuditLog(tmp_path / "run.jsonl", create=True)
    with proxy_end, closing(EventLoop()) as loop, closing(log), closing(manager):
        proxy_end.sendall(json.dumps(message).encode() + b'\n{"op": "reply", "serial": 1, "blocked": []}\n')
        with pytest.raises(SandboxError, match="malformed"):
            process = control_client.ProxyProcess(fd, fd, stopped.set)
            manager.attach(loop, log, InContainer(lambda: process, ProxyPlacement()))
    assert stopped.is_set() and log.path.read_text() == ""


def test_polling_a_server_of_its_own_starts_no_proxy(env):
    env.start("curl -s localhost:9; echo; read _")
    with pytest.raises(AssertionError):
        wait_for(env.confined, 1)
