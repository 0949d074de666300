"""An event loop that copies between pairs of sockets, and the messages between the bridge and the forwarder.

This file runs on both sides of gVisor without `site`, so it imports only modules that load quickly.
"""

import _socket
import _struct  # type: ignore[import-not-found,unused-ignore]
import select

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# Each packet starts with a kind and a number, which its reply repeats. Text or a DNS message follows.
HEADER = _struct.Struct("=cI")
BEGIN = b"B"  # Each step of the start.
CONNECT = b"C"  # From inside: "ADDRESS PORT". The reply has a socket that leads there.
QUERY = b"Q"  # From inside, for the proxy's DNS server.
INBOUND = b"I"  # To the inside, with a socket. The number is a published port.
LISTEN = (
    b"L"  # To the inside: every "ADDRESS PORT" on which the proxy listens. The reply has any that is taken.
)
# From the launcher, which also sends LISTEN, with the published ports:
TERMINATE = b"T"  # Send SIGTERM to every process.
LOOK_UP = b"U"  # A path, for gVisor to notice that it has changed.
MAX_PACKET_BYTES = 1 << 17
_CHUNK_BYTES = 1 << 18

Packet = tuple[bytes, int, bytes, _socket.socket | None]


def send(
    channel: _socket.socket,
    kind: bytes,
    number: int = 0,
    body: bytes = b"",
    sock: _socket.socket | None = None,
) -> None:
    """Sockets can be passed into gVisor, but not out of it."""
    rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, _struct.pack("i", sock.fileno()))] if sock else []
    channel.sendmsg([HEADER.pack(kind, number) + body], rights)


def receive(channel: _socket.socket, *, with_socket: bool = False) -> Packet:
    """Raises EOFError once the other side has gone."""
    try:
        data, rights, _, _ = channel.recvmsg(MAX_PACKET_BYTES, 20 * with_socket, _socket.MSG_CMSG_CLOEXEC)
    except ConnectionError:
        raise EOFError from None
    if len(data) < HEADER.size:
        raise EOFError
    passed = [_socket.socket(fileno=memoryview(packed).cast("i")[0]) for _, _, packed in rights if packed]
    kind, number = HEADER.unpack_from(data)
    return kind, number, data[HEADER.size :], passed[0] if passed else None


def stream_socket(address: str) -> _socket.socket:
    sock = _socket.socket(_socket.AF_INET6 if ":" in address else _socket.AF_INET)
    sock.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
    return sock


def listener(address: str, port: int) -> _socket.socket:
    sock = stream_socket(address)
    sock.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
    if ":" in address:
        sock.setsockopt(_socket.IPPROTO_IPV6, _socket.IPV6_V6ONLY, 1)
    sock.bind((address.encode(), port))  # As text, it would need the IDNA codec.
    sock.listen(1024)
    sock.setblocking(False)
    return sock


def accept(server: _socket.socket) -> _socket.socket:
    sock = _socket.socket(fileno=server._accept()[0])  # type: ignore[attr-defined]
    sock.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
    return sock


class RelayLoop:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._watched: dict[int, tuple[int, Callable[[], object]]] = {}

    def watch(
        self, sock: _socket.socket, handler: "Callable[[], object]", events: int = select.EPOLLIN
    ) -> None:
        earlier = self._watched.pop(descriptor := sock.fileno(), (0,))[0]
        if events:
            self._watched[descriptor] = events, handler
        if earlier and not events:
            self._epoll.unregister(descriptor)
        elif events != earlier:
            (self._epoll.modify if earlier else self._epoll.register)(descriptor, events)

    def close(self, sock: _socket.socket) -> None:
        self.watch(sock, int, 0)
        sock.close()

    def join(self, first: _socket.socket, second: _socket.socket, peer: _socket.socket | None = None) -> None:
        """Copy both ways until both ways have ended or one is reset, and then close both.

        `second` is a unix socket. The bridge gives its `peer`, with which it can pass a reset on.
        """
        first.setblocking(False)
        second.setblocking(False)
        there, back = _Direction(first, second), _Direction(second, first)

        def step() -> None:
            try:
                there.advance(back)
                back.advance(there)
            except OSError:
                there.is_open = back.is_open = False
                there.pending = back.pending = memoryview(b"")
                _reset(first, second, peer)
            for sock, reading, writing in ((first, there, back), (second, back, there)):
                can_read = reading.is_open and not reading.pending
                self.watch(sock, step, select.EPOLLIN * can_read | select.EPOLLOUT * bool(writing.pending))
            if not (there.is_open or back.is_open):
                for sock in filter(None, (first, second, peer)):
                    sock.close()

        step()

    def run(self) -> None:
        """Until a handler raises EOFError. An OSError costs only the connection that met it."""
        while True:
            for descriptor, _ in self._epoll.poll():
                try:
                    if watched := self._watched.get(descriptor):
                        watched[1]()
                except OSError as error:
                    if error.errno in (23, 24):  # No descriptor is left, so a listener stays readable.
                        select.select((), (), (), 0.01)
                except EOFError:
                    return


def _reset(tcp: _socket.socket, unix: _socket.socket, peer: _socket.socket | None) -> None:
    """Make closing them a reset. For a unix socket that takes unread data, which gVisor cannot leave itself."""
    try:
        tcp.setsockopt(_socket.SOL_SOCKET, _socket.SO_LINGER, _struct.pack("ii", 1, 0))
        peer.send(b".", _socket.MSG_DONTWAIT) if peer else unix.shutdown(_socket.SHUT_RDWR)
    except OSError:
        pass


class _Direction:
    """Reads only once all that it has read is written, so a slow reader holds the writer back."""

    def __init__(self, source: _socket.socket, sink: _socket.socket) -> None:
        self._source, self._sink = source, sink
        self.pending, self.is_open = memoryview(b""), True
        self._has_ended = False

    def advance(self, reverse: "_Direction") -> None:
        """Raises OSError if the source was reset, which the sink must not take for the end of the data."""
        if not self.is_open:
            return
        try:
            self.pending = self.pending or memoryview(self._source.recv(_CHUNK_BYTES))
            if not (self.pending or reverse._has_ended):
                self._source.send(b"")  # This fails if the source has not waited for our end.
        except BlockingIOError:
            return
        try:
            if self.pending:
                self.pending = self.pending[self._sink.send(self.pending) :]
                return
            self._has_ended = True
            self._sink.shutdown(_socket.SHUT_WR)
        except BlockingIOError:
            return
        except OSError:  # What the sink has sent is still to be read.
            pass
        self.pending, self.is_open = memoryview(b""), False
