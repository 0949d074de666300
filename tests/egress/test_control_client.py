import json
import os
import socket

import pytest

from sandbox.egress import control_client
from sandbox.egress.control_client import ControlClient, ProxyProcess


def test_a_proxy_that_stops_answering_is_stopped(monkeypatch):
    launcher_end, proxy_end = socket.socketpair()
    with launcher_end, proxy_end:
        stopped, messages, fd = [], [], os.dup(launcher_end.fileno())
        client = ControlClient(ProxyProcess(fd, fd, lambda: stopped.append(True)), messages.append)
        proxy_end.sendall(b'{"op": "reply", "serial": 1}\n')
        assert client.call("sync") and not stopped
        monkeypatch.setattr(control_client, "_TIMEOUT_SECONDS", 0.01)
        assert client.call("sync") is None and stopped
        assert messages[-1] == {"op": "failed", "error": "it stopped answering"}
        client.close()


@pytest.mark.timeout(20)
def test_the_launcher_never_waits_for_a_proxy_that_is_not_reading():
    launcher_end, proxy_end = socket.socketpair()
    with launcher_end, proxy_end:
        fd = os.dup(launcher_end.fileno())
        client = ControlClient(ProxyProcess(fd, fd, lambda: None), print)
        for number in range(3):
            client.send("result", result=str(number) * 1_000_000)
        reader = proxy_end.makefile("rb")
        assert [json.loads(reader.readline())["result"] for _ in range(3)] == [
            digit * 1_000_000 for digit in "012"
        ]
        client.alive = False
        client.close()
