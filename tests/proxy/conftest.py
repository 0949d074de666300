import asyncio
import json
import os
import socket
import ssl
import threading
from contextlib import closing, suppress

import pytest
from sandbox_first_proxy.enforcer import Enforcer
from sandbox_first_proxy.event_loop import new_event_loop
from sandbox_first_proxy.server import ProxyServer
from support.origins import NAME, Origin, signer

from sandbox.audit.writer import AuditLog
from sandbox.egress import ca
from sandbox.egress.proxy_requests import ProxyRequests
from sandbox.egress.settings import ProxySettings


@pytest.fixture
def origin(env):
    return Origin(env)


@pytest.fixture
def plain(env):
    return Origin(env, tls=False)


@pytest.fixture
def raw(env):
    """From a real sandbox, sends each message to the proxy on a connection of its own. Returns the answers."""

    def send(messages, flags):
        source = """import os, socket, sys, urllib.parse
port = urllib.parse.urlsplit(os.environ["http_proxy"]).port
answers = []
for message in eval(sys.stdin.read()):
    with socket.create_connection(("127.0.0.1", port), timeout=20) as s:
        s.sendall(message)
        try: s.shutdown(socket.SHUT_WR)
        except OSError: pass
        try: answers.append(s.makefile("rb").read())
        except ConnectionError: answers.append(b"")
print(answers)"""
        result = env.python(source, flags, input=repr(messages))
        assert result.returncode == 0, result.stderr
        return eval(result.stdout)

    return send


@pytest.fixture
def statuses(env):
    """Runs curl once for each string of arguments, all in one sandbox. Returns the HTTP statuses."""

    def run(flags, *requests):
        curl = "curl -s -o /dev/null -w '%{http_code} ' --path-as-is"
        return env.sh("; ".join(f"{curl} {request}" for request in requests), flags).stdout.split()

    return run


@pytest.fixture
def log_path(tmp_path):
    AuditLog(path := tmp_path / "run.jsonl", create=True).close()
    return path


@pytest.fixture
def logged(log_path):
    """Returns the network events in `log_path` that have the given fields."""

    def read(**wanted):
        found = map(json.loads, log_path.read_text().splitlines())
        return [event for event in found if ({"type": "network"} | wanted).items() <= event.items()]

    return read


@pytest.fixture
def make_enforcer(log_path):
    def make(channel=None, **settings):
        channel = channel or DirectChannel(log_path)
        enforcer = Enforcer(ProxySettings(audit_log_path=str(log_path), **settings), channel, None)
        channel.enforcer = enforcer
        return enforcer

    return make


class DirectChannel:
    """Passes the proxy's requests to the launcher's own handler, in the same process."""

    def __init__(self, log_path):
        self.requests, self.warnings = ProxyRequests(AuditLog(log_path), []), []
        self.requests.warn = self.warnings.append

    def send(self, op, **fields):
        def respond(result):
            if loop:
                loop.call_soon_threadsafe(self.enforcer.launcher.on_result, fields["id"], result)

        loop = "id" in fields and asyncio.get_running_loop()
        if op != "refused":
            self.requests.handle({"op": op, **fields}, respond)


class InProcessProxy:
    """The proxy's server on a thread of the test's process, with no sandbox. Faults can be patched into it."""

    def __init__(self, make_enforcer, role="proxy", **settings):
        listener = socket.create_server(("127.0.0.1", 0))
        self.address, self._listener = listener.getsockname(), listener
        self.enforcer = make_enforcer(
            sockets=[(role, os.dup(listener.fileno()))],
            resolve=dict.fromkeys((NAME, "other.test"), "127.0.0.1"),
            ca=ca.create("of the test"),
            upstream_ca_pem=signer().certificate,
            **settings,
        )
        self._loop, self._stopped = new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def connect(self):
        return socket.create_connection(self.address, timeout=10)

    def send(self, message):
        """Send on a new connection, and return all that comes back."""
        with self.connect() as client:
            client.sendall(message)
            with suppress(OSError):  # A refusal may already have reset the connection.
                client.shutdown(socket.SHUT_WR)
            answer = b""
            with suppress(ConnectionError):
                while data := client.recv(65536):
                    answer += data
            return answer

    def tunnel(self, port, alpn=None):
        """A socket to the test origin's port after CONNECT, and with `alpn` after a TLS handshake too."""
        client = self.connect()
        client.sendall(f"CONNECT {NAME}:{port} HTTP/1.1\r\n\r\n".encode())
        assert client.recv(99).startswith(b"HTTP/1.1 200")
        if alpn is None:
            return client
        context = ssl.create_default_context(cadata=self.enforcer.settings.ca.certificate)
        context.set_alpn_protocols(alpn)
        return context.wrap_socket(client, server_hostname=NAME)

    def close(self):
        self._loop.call_soon_threadsafe(self._stopped.set)
        self._thread.join(10)
        self._listener.close()

    def _run(self):
        async def serve():
            server = ProxyServer(self.enforcer)
            server.start()
            await self._stopped.wait()
            await server.drain(2)

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve())


@pytest.fixture
def start_proxy(env, make_enforcer):
    return lambda **settings: env.cleanup.enter_context(closing(InProcessProxy(make_enforcer, **settings)))
