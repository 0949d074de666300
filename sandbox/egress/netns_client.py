"""A sandbox's network as seen from outside: the sockets that we hold in it."""

import os
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from sandbox.egress import netns_helper
from sandbox.policy import hostnames
from sandbox.policy.rules import parse_rule
from sandbox.util import fork
from sandbox.util.errors import SandboxError

PROXY_PORT = 13128
# A socket's role: `proxy`, `guarded` (a proxy that wants a credential), `dns`, `resets`, `direct`
# (stands in for the address that it is bound to) or `published`.
Sockets = list[tuple[str, socket.socket]]
_TIMEOUT_SECONDS = 30
spares: list["NetnsClient"] = []  # Started ahead of need, by a process that has time to spare.


class NetnsClient:
    """The client of a socket factory."""

    def __init__(self, connection: socket.socket, end: Callable[[], None] = lambda: None) -> None:
        connection.settimeout(_TIMEOUT_SECONDS)
        self._connection, self._end = connection, end

    @classmethod
    def start(cls) -> "NetnsClient":
        """A factory of our own. It is of no use until it has entered a namespace."""
        if spares:
            return spares.pop()
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            keep = (theirs.fileno(),)
            arguments = ["-S", netns_helper.__file__, *map(str, keep)]
            return cls(ours, fork.start(lambda: netns_helper.serve(theirs), arguments, keep))

    @classmethod
    def at_path(cls, path: str) -> "NetnsClient":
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

    def make(self, *words: object) -> socket.socket:
        return socket.socket(fileno=self._request(*words)[0])

    def prepare(self, allow: Iterable[str]) -> Sockets:
        """Set the network up, and bind all that must be there before the first command runs."""
        self._request("address")
        self._request("route")
        sockets = [("proxy", self.make("listener", "127.0.0.1", PROXY_PORT))]
        sockets += [("dns", self.make("dns")), ("resets", self.make("resets"))]
        for address, port in _direct_places(allow):
            if ":" not in address:
                sockets.append(("direct", self.make("listener", address, port)))
                continue
            with suppress(OSError):  # Without IPv6, the address is still reached by way of the proxy.
                if address != "::1":
                    self._request("address", address)
                sockets.append(("direct", self.make("listener", address, port)))
        return sockets

    def close(self) -> None:
        self._connection.close()
        self._end()

    def _request(self, *words: object, descriptors: list[int] | None = None) -> list[int]:
        socket.send_fds(self._connection, [" ".join(map(str, words)).encode()], descriptors or [])
        answer, descriptors, _, _ = socket.recv_fds(self._connection, 16, 1)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        if answer != b"0":
            failure = int(answer or 32)
            raise OSError(failure, f"{os.strerror(failure)} ({' '.join(map(str, words))})")
        return descriptors


def publish(ports: Iterable[int], address: str = "127.0.0.1") -> Sockets:
    sockets: Sockets = []
    for port in dict.fromkeys(ports):
        try:
            sockets.append(("published", socket.create_server((address, port), backlog=1024)))
        except OSError as error:
            for _, made in sockets:
                made.close()
            raise SandboxError(f"cannot publish port {port}: {os.strerror(error.errno or 0)}") from None
    return sockets


def _direct_places(allow: Iterable[str]) -> list[tuple[str, int]]:
    """The places that rules name by address, which a client dials with no lookup."""
    places: dict[tuple[str, int], None] = {}
    for rule in map(parse_rule, allow):
        if hostnames.canonical(rule.host) == "localhost":
            addresses = ["127.0.0.1", "::1"]
        else:
            addresses = [rule.host] if hostnames.is_address(rule.host) and rule.host != "0.0.0.0" else []
        places |= dict.fromkeys((address, port) for address in addresses for port in rule.allowed_ports)
    places.pop(("127.0.0.1", PROXY_PORT), None)
    return list(places)
