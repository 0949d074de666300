import json
import os
import socket
import subprocess
import threading
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import MagicMock
from urllib.parse import urlsplit

import pytest
from support.env import SECRET, ok
from support.origins import Origin, free_port

from sandbox import Policy
from sandbox.audit.writer import AuditLog
from sandbox.egress import control_client
from sandbox.egress.attachment import InContainer, InNamespace, OnHostPort
from sandbox.egress.proxy_manager import ProxyManager
from sandbox.egress.settings import ProxyPlacement
from sandbox.util.errors import SandboxError
from sandbox.util.eventloop import EventLoop


@pytest.fixture
def loop():
    with closing(EventLoop()) as loop:
        yield loop


@pytest.fixture
def audit_log(tmp_path):
    with closing(AuditLog(tmp_path / "run.jsonl", create=True)) as audit_log:
        yield audit_log


def manager_for(environ=(), **policy):
    return closing(ProxyManager(Policy(**policy), "run", SimpleNamespace(workspace="/"), dict(environ), None))


def status(env, proxy_url, origin):
    return ok(
        subprocess.run(
            ["curl", "-so", "/dev/null", "-m", "60", "-w", "%{http_code}", "-x", proxy_url, origin.url],
            env=env.environ,
            capture_output=True,
            text=True,
        )
    )


def test_a_sandbox_that_shares_the_hosts_network_is_refused(loop, audit_log, monkeypatch):
    """The helper is replaced, so that no network is configured even if the check is missing."""
    monkeypatch.setattr(ProxyManager, "start_netns_helper", helper := MagicMock())
    helper.return_value.enter.return_value.prepare.return_value = []
    with manager_for() as manager, pytest.raises(SandboxError, match="the host's own network"):
        manager.attach(loop, audit_log, InNamespace(os.getpid()))
    helper.assert_not_called()
    argv = ["unshare", "--map-root-user", "--net", "sh", "-c", "echo; read _"]
    with (
        subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as guest,
        manager_for() as manager,
    ):
        assert guest.stdout.readline()
        manager.attach(loop, audit_log, InNamespace(guest.pid))
    helper.assert_called_once()


def test_the_sandbox_is_given_neither_the_cas_key_nor_a_secret():
    with manager_for(
        {"TOKEN": SECRET}, network={"allow": ["a.test"]}, secrets={"TOKEN": ["a.test"]}
    ) as manager:
        guest_env = manager.guest_env("/etc")
    assert guest_env.variables["TOKEN"] and b"CERTIFICATE" in guest_env.files["ca.pem"]
    assert SECRET not in repr(guest_env) and "PRIVATE KEY" not in repr(guest_env)


def test_secrets_and_upstream_passwords_are_listed_for_redaction():
    environ = {"TOKEN": SECRET, "HTTPS_PROXY": "http://me:fake-password@proxy.test"}
    with manager_for(environ, network={"allow": ["a.test"]}, secrets={"TOKEN": ["a.test"]}) as manager:
        assert manager.secrets == [SECRET, "fake-password"]


def test_ports_on_the_hosts_loopback_need_a_credential_that_is_still_valid(env, loop, audit_log):
    origin = Origin(env, tls=False)
    with manager_for(network=origin.network) as manager:
        manager.attach(loop, audit_log, OnHostPort(socket.create_server(("127.0.0.1", port := free_port()))))
        sandbox_url = manager.guest_env("/etc").variables["http_proxy"]
        with manager.open_host_endpoint() as endpoint:
            anonymous = [f"http://127.0.0.1:{number}" for number in (port, urlsplit(endpoint.proxy_url).port)]
            found = [status(env, url, origin) for url in (sandbox_url, endpoint.proxy_url, *anonymous)]
        assert [*found, status(env, endpoint.proxy_url, origin)] == ["200", "200", "407", "407", "407"]


def test_a_closed_manager_leaves_nothing_in_the_event_loop(audit_log):
    loop = MagicMock()
    with manager_for() as manager:
        manager.attach(loop, audit_log, OnHostPort(socket.create_server(("127.0.0.1", 0))))
    loop.forget.assert_called_once_with(loop.on_readable.call_args.args[0])


def test_a_proxy_in_a_container_is_told_whether_its_event_was_logged(loop, audit_log):
    event = b'{"op": "log", "type": "network", "fields": {"host": "a.test"}, "id": 1}\n'
    launcher_end, proxy_end = socket.socketpair()
    fd = launcher_end.detach()
    with proxy_end, manager_for() as manager:
        received = []
        (
            reader := threading.Thread(target=lambda: received.extend(proxy_end.makefile("rb")), daemon=True)
        ).start()
        proxy_end.sendall(event + b'{"op": "reply", "serial": 1, "blocked": []}\n')
        manager.attach(
            loop,
            audit_log,
            InContainer(lambda: control_client.ProxyProcess(fd, fd, lambda: None), ProxyPlacement()),
        )
        assert "a.test" in audit_log.path.read_text()
        audit_log.path.unlink()
        proxy_end.sendall(event + b'{"op": "reply", "serial": 2, "blocked": []}\n')
        manager.close()
        reader.join()
    errors = [message["result"] for message in map(json.loads, received) if message["op"] == "result"]
    assert [bool(error) for error in errors] == [False, True]
