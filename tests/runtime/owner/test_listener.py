import os
import socket
import subprocess
import sys

from support.env import ok
from support.named import Named

from sandbox.runtime import protocol
from sandbox.runtime.named import NamedSandbox

# Prints whether the socket at that path greets its client.
KNOCK = """
import os, socket, sys
os.chdir(sys.argv[1])
client = socket.socket(socket.AF_UNIX)
client.connect("socket")
print(b"hello" in client.recv(999))
"""


def greeted():
    connection = NamedSandbox("dev").connect()
    [greeting] = protocol.MessageReader().feed(connection.recv(1 << 16))
    return connection, greeting["nonce"]


def is_served(connection, nonce):
    with connection:
        connection.sendall(
            protocol.encode({"op": "hello", "nonce": nonce}) + protocol.encode({"op": "blocked", "id": 1})
        )
        return b"reply" in connection.recv(999)


def test_a_sandbox_that_can_see_the_socket_is_still_turned_away(env):
    """Its launcher has another state folder, and so does not know to hide this one."""
    env.environ["XDG_STATE_HOME"] = str(env.root / "first")
    env.cleanup.callback(env.cli, "rm", "dev", env=dict(env.environ))
    Named(env).up()
    folder = env.root / "first/sandbox/named/dev"
    assert ok(subprocess.run([sys.executable, "-c", KNOCK, folder], capture_output=True)) == b"True\n"
    assert "never granted" in env.run("true", flags=["--socket", folder / "socket"]).stderr
    del env.environ["XDG_STATE_HOME"]
    flags = ["--read", folder, "--socket", folder / "socket"]
    assert ok(env.run("python3", "-c", KNOCK, folder, flags=flags)) == "False\n"


def test_another_user_is_turned_away_even_if_the_modes_allow_it(env):
    box = Named(env).up()
    box.folder.chmod(0o755), (box.folder / "socket").chmod(0o666)
    source = KNOCK.replace("client = ", "os.setuid(int(sys.argv[2])); client = ")
    for user, answer in ((os.getuid(), b"True\n"), (65534, b"False\n")):
        assert (
            ok(subprocess.run([sys.executable, "-c", source, box.folder, str(user)], capture_output=True))
            == answer
        )


def test_only_the_process_that_was_checked_is_served(env):
    Named(env).up()
    assert is_served(*greeted()) and not is_served(greeted()[0], "guessed")
    connection, nonce = greeted()
    if not (pid := os.fork()):
        os._exit(is_served(connection, nonce))
    connection.close()
    assert os.waitpid(pid, 0)[1] == 0


def test_garbage_and_silent_clients_harm_no_other(env):
    box = Named(env).up()
    silent, garbled = greeted()[0], greeted()[0]
    with silent, garbled:
        garbled.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert garbled.recv(1, socket.MSG_WAITALL) == b""
        ok(box.sh("true"))
