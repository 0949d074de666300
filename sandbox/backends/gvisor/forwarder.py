"""Inside gVisor: listens where the proxy listens outside, and hands each connection and DNS query to the bridge.

gVisor's network stack has only loopback, so this is the only way out. It enforces nothing: the proxy does.
"""

import _socket
import os
import select

from sandbox.backends.gvisor.relay import (
    CONNECT,
    INBOUND,
    LISTEN,
    LOOK_UP,
    QUERY,
    TERMINATE,
    RelayLoop,
    accept,
    listener,
    receive,
    send,
    stream_socket,
)

_EADDRINUSE, _EINPROGRESS, _SIGTERM = 98, 115, 15
_MAX_QUERIES = 256
_MAX_QUERY_BYTES = 1232
_MAX_UNANSWERED = 32  # With more on their way, each side could be waiting for the other to read.


class Forwarder:
    def __init__(self, bridge: _socket.socket, resolver: str) -> None:
        self.loop, self._bridge = RelayLoop(), bridge
        self._listeners: dict[str, _socket.socket] = {}
        self._waiting: dict[int, _socket.socket] = {}
        self._askers: dict[int, object] = {}
        self._queries = 0
        self._dns = _socket.socket(type=_socket.SOCK_DGRAM)
        self._dns.bind((resolver.encode(), 53))
        self.loop.watch(self._dns, self._on_query)
        self.loop.watch(bridge, self.on_packet)

    def on_packet(self) -> None:
        kind, number, body, sock = receive(self._bridge, with_socket=True)
        if kind == CONNECT:
            client = self._waiting.pop(number)
            if len(self._waiting) == _MAX_UNANSWERED - 1:
                self._watch_listeners()
            if sock:
                self.loop.join(client, sock)
        elif kind == QUERY and number in self._askers:
            self._dns.sendto(body, self._askers.pop(number))  # type: ignore[call-overload]
        elif kind == INBOUND and sock:
            self._connect_inbound(number, sock)
        elif kind == LISTEN:
            taken = self._listen(body.decode().splitlines())
            send(self._bridge, kind, number, "\n".join(taken).encode())
        elif kind == LOOK_UP:
            send(self._bridge, kind, number, b"found" * os.path.lexists(body))
        elif kind == TERMINATE:
            send(self._bridge, kind, number)
            os.kill(-1, _SIGTERM)

    def _listen(self, wanted: list[str]) -> list[str]:
        """Returns those that a server in the sandbox has."""
        for target in self._listeners.keys() - wanted:
            self.loop.close(self._listeners.pop(target))
        taken = []
        for target in wanted - self._listeners.keys():
            address, _, port = target.partition(" ")  # The last of very many may be cut short.
            try:
                self._listeners[target] = listener(address, int(port or 0))
            except OSError as error:
                taken += [target] * (error.errno == _EADDRINUSE)
        self._watch_listeners()
        return taken

    def _watch_listeners(self) -> None:
        for server in self._listeners.values():
            has_room = len(self._waiting) < _MAX_UNANSWERED
            self.loop.watch(server, lambda server=server: self._accept(server), has_room)  # type: ignore[misc]

    def _accept(self, server: _socket.socket) -> None:
        client = accept(server)
        address, port = client.getsockname()[:2]
        send(self._bridge, CONNECT, client.fileno(), f"{address} {port}".encode())
        self._waiting[client.fileno()] = client
        if len(self._waiting) == _MAX_UNANSWERED:
            self._watch_listeners()

    def _on_query(self) -> None:
        query, (address, port) = self._dns.recvfrom(_MAX_QUERY_BYTES, _socket.MSG_DONTWAIT)
        self._queries = (self._queries + 1) % (1 << 32)
        self._askers.pop(self._queries - _MAX_QUERIES, None)
        self._askers[self._queries] = address.encode(), port
        send(self._bridge, QUERY, self._queries, query)

    def _connect_inbound(self, port: int, outside: _socket.socket) -> None:
        """Without waiting, since a server with a full queue would hold up every other connection."""

        def attempt(addresses: tuple[str, ...]) -> None:
            server = stream_socket(addresses[0])
            server.setblocking(False)
            error = server.connect_ex((addresses[0].encode(), port))

            def on_result() -> None:
                if error in (0, _EINPROGRESS) and not server.getsockopt(_socket.SOL_SOCKET, _socket.SO_ERROR):
                    return self.loop.join(server, outside)
                self.loop.close(server)
                if addresses[1:]:
                    return attempt(addresses[1:])
                outside.shutdown(_socket.SHUT_RDWR)  # The bridge has a copy.
                return outside.close()

            if error == _EINPROGRESS:
                self.loop.watch(server, on_result, select.EPOLLOUT)
            else:
                on_result()

        attempt(("127.0.0.1", "::1"))
