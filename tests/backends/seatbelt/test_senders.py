"""With a fake sandbox-exec that confines nothing."""

import socket

import psutil
from support import seatbelt as fake
from support.origins import Origin, network_events

from sandbox import Policy, Sandbox
from sandbox.backends.seatbelt import selfcheck
from sandbox.backends.seatbelt.senders import MemberFinder
from sandbox.egress.senders import SocketId


def test_a_request_names_a_process_of_the_sandbox(env, monkeypatch):
    fake.install(env, monkeypatch)
    monkeypatch.setattr(selfcheck, "require", lambda _: None)
    origin = Origin(env, tls=False)
    with Sandbox(Policy(backend="seatbelt", network=origin.network)) as box:
        box.run(["bash", "-c", f"curl -s {origin.url}; setsid -w curl -s {origin.url}; true"])
    process, in_another_session = (event["process"] for event in network_events(env))
    assert in_another_session["exe"] == "/usr/bin/curl"
    assert (process["exe"], process["parents"]) == ("/usr/bin/curl", ["/usr/bin/bash"])


def test_a_sender_has_its_commands_marker_and_psutils_system_error_only_loses_the_name(monkeypatch):
    def withheld(process):
        raise SystemError

    finder = MemberFinder(list, lambda: [psutil.Process()], lambda pid: f"job of {pid}")
    monkeypatch.setattr(finder, "_check_time", int)
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
    ):
        wanted = SocketId("tcp", client.getsockname(), server.getsockname())
        assert finder._search(wanted, "JOB").marker == f"job of {psutil.Process().pid}"
        monkeypatch.setattr(psutil.Process, "name", withheld)
        assert finder._search(wanted, "JOB") is None
