import pytest
from support.origins import Origin


@pytest.fixture
def origin(env):
    return Origin(env)


@pytest.fixture
def plain(env):
    return Origin(env, tls=False)


@pytest.fixture
def raw(env):
    """Sends each of some byte strings to the proxy on a connection of its own, and gives the answers."""

    def send(messages, flags):
        source = """import os, socket, sys, urllib.parse
port = urllib.parse.urlsplit(os.environ["http_proxy"]).port
answers = []
for message in eval(sys.stdin.read()):
    with socket.create_connection(("127.0.0.1", port), timeout=20) as s:
        s.sendall(message)
        s.shutdown(socket.SHUT_WR)
        try: answers.append(s.makefile("rb").read())
        except ConnectionError: answers.append(b"")
print(answers)"""
        result = env.python(source, flags, input=repr(messages))
        assert result.returncode == 0, result.stderr
        return eval(result.stdout)

    return send
