"""The client, against a mock server in the test's own process."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest
from support.env import SECRET, TIMEOUT_SECONDS, ok

from sandbox.cli.forkserver import client, protocol

CLIENT = """
import os, sys
from sandbox.cli.forkserver import client
client._socket_name = lambda identity: b"\\0" + sys.argv[1].encode()
client._TIMEOUT_SECONDS = 60
exec(sys.argv[2])
print(client._run_warm())
"""
NONCE = b"n" * protocol.NONCE_BYTES


@pytest.fixture
def connect():
    """Start a client that first runs `setup`. Returns its process, which prints its result, and its connection."""
    with ExitStack() as cleanup:

        def connect(setup=""):
            name = f"sandbox-test-{os.urandom(8).hex()}"
            listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(f"\0{name}")
            listener.listen()
            listener.settimeout(TIMEOUT_SECONDS)
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            argv = [sys.executable, "-c", CLIENT, name, setup]
            process = cleanup.enter_context(subprocess.Popen(argv, env={"TOKEN": SECRET}, text=True, **pipes))
            cleanup.callback(process.kill)
            return process, cleanup.enter_context(listener.accept()[0])

        yield connect


def receive_request(connection):
    """The client's request, or nothing if it hangs up."""
    with suppress(ConnectionError):
        connection.send(NONCE)
        header = connection.recv(len(NONCE) + 4)
        return header and connection.recv(int.from_bytes(header[len(NONCE) :]), socket.MSG_WAITALL)
    return b""


@pytest.mark.parametrize(("setup", "trusted"), [("", True), ("os.nice(1)", False)], ids=["same", "different"])
def test_only_a_server_with_the_clients_identity_gets_its_environment(connect, setup, trusted):
    process, connection = connect(setup)
    assert (SECRET.encode() in receive_request(connection)) == trusted
    connection.close()
    assert process.stdout.read() == "None\n"


@pytest.mark.parametrize(
    ("reply", "result"),
    [(b"", None), (protocol.STARTED, 125), (protocol.STARTED + protocol.EXITED + b"\7", 7)],
    ids=["never started", "killed", "exited"],
)
def test_the_client_falls_back_to_a_cold_start_only_if_nothing_has_run(connect, reply, result):
    process, connection = connect()
    assert receive_request(connection)
    connection.sendall(reply)
    connection.close()
    assert process.stdout.read() == f"{result}\n"


def test_a_silent_server_leads_to_a_cold_start(connect):
    process, _ = connect("client._TIMEOUT_SECONDS = 0.05")
    assert process.communicate(timeout=20)[0] == "None\n"


@pytest.mark.parametrize(
    ("line", "variable", "warm"),
    [
        ("exec -- cat /dev/fd/3", b"", True),
        ("shell", b"1", True),
        ("exec true", b" Off ", False),
        ("exec --config /dev/fd/3 -- true", b"", False),
        ("exec --config=/proc/self/fd/3 true", b"", False),
        ("logs", b"", False),
    ],
)
def test_which_command_lines_may_start_warm(monkeypatch, line, variable, warm):
    monkeypatch.setattr(client, "_environ", lambda: {b"SANDBOX_WARM": variable})
    assert client._may_be_warm(line.split()) == warm


def test_the_client_imports_only_built_in_modules():
    source = """
import sys
sys.path += sys.argv[1:]
before = set(sys.modules)
import sandbox.cli.forkserver.client
print(*{name.partition(".")[0] for name in set(sys.modules) - before})
"""
    result = subprocess.run([sys.executable, "-ISc", source, *sys.path], capture_output=True, text=True)
    # Some builds of Python have _socket as an extension module.
    assert set(ok(result).split()) - {*sys.builtin_module_names, "_socket"} == {"sandbox"}
