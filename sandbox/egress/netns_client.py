"""Sets up a sandbox's network namespace, and gets listening sockets in it from the netns helper."""

import errno
import os
import socket
import time
from collections.abc import Callable, Iterable
from functools import partial

from sandbox.egress import netns_helper
from sandbox.policy import addresses, hostnames
from sandbox.policy.rules import parse_rule
from sandbox.util import fork
from sandbox.util.errors import SandboxError

PROXY_PORT = 13128
# Each socket has a role: `proxy`, `authenticated` (a proxy port that needs a credential), `dns`, `attempts`
# (sees UDP and refused connections), `direct` (for clients that ignore the proxy variables), `published`, or
# `diag` (asks the kernel about the sandbox's sockets).
Sockets = list[tuple[str, socket.socket]]
# The role of the sockets that each makes, and whether a run needs them.
_FIRST_REQUESTS = (
    ("", "address", True),
    ("proxy", f"listener 127.0.0.1 {PROXY_PORT}", True),
    ("dns", "dns", True),
    ("attempts", "attempts", True),
    ("attempts", "attempts ::", False),  # Without IPv6, there is no such attempt to see.
    ("diag", "diag", False),  # Without it, the launcher reads the kernel's tables.
)
_TIMEOUT_SECONDS = 30
spares: list["NetnsClient"] = []  # Started in advance by an idle fork server worker.


class NetnsClient:
    """A connection to a netns helper."""

    def __init__(self, connection: socket.socket, stop: Callable[[], None] = lambda: None) -> None:
        connection.settimeout(_TIMEOUT_SECONDS)
        self.connection, self._stop = connection, stop

    @classmethod
    def start(cls, *, may_fork: bool = True) -> "NetnsClient":
        """Start a helper as a child process. Call `enter` before anything else.

        A fork starts sooner, but in time takes as much memory as its parent.
        """
        if spares:
            return spares.pop()
        client_end, helper_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with helper_end:
            keep = (helper_end.fileno(),)
            arguments = ["-S", netns_helper.__file__, *map(str, keep)]
            forked = partial(netns_helper.serve, helper_end) if may_fork else None
            return cls(client_end, fork.start(forked, arguments, keep))

    @classmethod
    def connect(cls, path: str) -> "NetnsClient":
        """Connect to a helper that already runs in the sandbox's network namespace."""
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while connection.connect_ex(path):  # It is in a container that may still be starting.
            if time.monotonic() > deadline:
                raise TimeoutError("the helper that makes its sockets did not start")
            time.sleep(0.01)
        return cls(connection)

    def enter(self, namespace: int) -> "NetnsClient":
        self._request("enter", descriptors=[namespace])
        return self

    def make_socket(self, *words: object) -> socket.socket:
        return socket.socket(fileno=self._request(*words)[0])

    def prepare(self, allow: Iterable[str]) -> Sockets:
        """Set the network up, and bind all that must be there before the first command runs."""
        for _, request, _ in _FIRST_REQUESTS:  # All at once, since waking the helper takes longer than each.
            self.connection.send(request.encode())
        sockets: Sockets = []
        for role, request, is_needed in _FIRST_REQUESTS:
            try:
                sockets += ((role, socket.socket(fileno=descriptor)) for descriptor in self._reply(request))
            except OSError:
                if is_needed:
                    raise
        for address, port in literal_targets(allow):
            sockets += self.listen_directly(address, port)
        return sockets

    def listen_directly(self, address: str, port: int) -> Sockets:
        try:
            if ":" in address and address not in ("::1", "::"):
                self._request("address", address)
            return [("direct", self.make_socket("listener", address, port))]
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise port_taken(address, port) from None
            if ":" not in address:
                raise
            return []  # Without IPv6, the address is still reached by way of the proxy.

    def is_held(self, connection: socket.socket) -> bool:
        """Whether a process in the sandbox still has the other end of an accepted connection open."""
        try:
            self._request("held", "::", connection.getpeername()[1], connection.getsockname()[1])
        except OSError:
            return False
        return True

    def close(self) -> None:
        self.connection.close()
        self._stop()

    def _request(self, *words: object, descriptors: list[int] | None = None) -> list[int]:
        request = " ".join(map(str, words))
        socket.send_fds(self.connection, [request.encode()], descriptors or [])
        return self._reply(request)

    def _reply(self, request: str) -> list[int]:
        answer, descriptors, _, _ = socket.recv_fds(self.connection, 16, 2)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        if answer != b"0":
            failure = int(answer or errno.EPIPE)
            raise OSError(failure, f"{os.strerror(failure)} ({request})")
        return descriptors


def port_taken(address: str, port: int) -> SandboxError:
    return SandboxError(
        f"a server in the sandbox has port {port}, so that cannot lead to {address} outside it"
    )


def publish(ports: Iterable[int], address: str = "127.0.0.1") -> Sockets:
    """Listen on the host for each published port."""
    sockets: Sockets = []
    for port in dict.fromkeys(ports):
        try:
            sockets.append(("published", socket.create_server((address, port), backlog=1024)))
        except OSError as error:
            for _, listener in sockets:
                listener.close()
            raise SandboxError(f"cannot publish port {port}: {os.strerror(error.errno or 0)}") from None
    return sockets


def literal_targets(allow: Iterable[str]) -> list[tuple[str, int]]:
    """The addresses and ports that rules name literally, which a client connects to with no lookup."""
    targets: dict[tuple[str, int], None] = {}
    for rule in map(parse_rule, allow):
        if rule.is_range:  # One listener takes the port on every address.
            found = ["::" if addresses.network(rule.host).version == 6 else "0.0.0.0"]
        elif hostnames.canonical(rule.host) == "localhost":
            found = ["127.0.0.1", "::1"]
        else:
            found = (
                [rule.host] if hostnames.is_address(rule.host) and rule.host not in ("0.0.0.0", "::") else []
            )
        targets |= dict.fromkeys((address, port) for address in found for port in rule.allowed_ports)
    for address in ("127.0.0.1", "0.0.0.0"):
        targets.pop((address, PROXY_PORT), None)
    return [
        (address, port)
        for address, port in targets
        if address == (every := "::" if ":" in address else "0.0.0.0") or (every, port) not in targets
    ]
