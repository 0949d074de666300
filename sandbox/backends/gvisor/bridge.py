"""The first process of the bubblewrap sandbox around gVisor: starts runsc, and leads its traffic to the proxy.

The proxy listens in this network namespace, as for any bubblewrap sandbox. What comes from inside gVisor is
untrusted, and can reach only those listeners.
"""

import _socket
import os
import select
import sys

from sandbox.backends.gvisor import privileges
from sandbox.backends.gvisor.privileges import READ_ONLY, RECURSIVE_BIND, call, mount
from sandbox.backends.gvisor.relay import (
    BEGIN,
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

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandbox.backends.gvisor.bundle import Settings

CONTROL_FD, LAUNCHER_FD = 3, 4
_NET_BIND_SERVICE = 1 << 10
_DETACH = 2
_MAX_QUERIES = 256
_LISTENING = b"0A"


def main(settings: "Settings") -> None:
    launcher = _socket.socket(fileno=LAUNCHER_FD)
    os.write(CONTROL_FD, b"\n")
    published = receive(launcher)[2]  # This is "go": every guard is in place.
    errors, errors_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    try:
        _enter_own_root(settings["folder"])
        inside, guest_end = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        _start_runsc(settings["argv"], [errors_end, errors_end, errors_end, CONTROL_FD, guest_end.fileno()])
        guest_end.close()
        os.close(CONTROL_FD)
        bridge = _Bridge(launcher, inside, settings["resolver"])
        bridge.mirror(0, published)
        receive(inside)
        _join_gofer(settings["tree"])
        privileges.confine(_NET_BIND_SERVICE, settings["filter"])
    except Exception as error:  # Nobody reads stderr any more.
        said = os.read(errors, 4000) if select.select([errors], [], [], 0)[0] else b""
        send(launcher, BEGIN, 1, said or (str(error) or "runsc ended without a word").encode())
        return
    sys.meta_path.clear()  # The root may be an image now.
    send(launcher, BEGIN)
    bridge.loop.run()


def _enter_own_root(folder: str) -> None:
    """runsc reads files such as /etc/localtime with all its rights, so its root must not be an image.

    The sandbox's tree goes to /tree, without the /proc and /dev through which gVisor could reach the host's kernel.
    """
    mount("/", f"{folder}/tree", RECURSIVE_BIND)
    mount("proc", f"{folder}/proc", 0, "proc")
    for name in ("proc", "dev"):
        mount("tmpfs", f"{folder}/tree/{name}", READ_ONLY, "tmpfs")
    os.chdir(folder)
    call("pivot_root", b".", b".")
    call("umount2", b".", _DETACH)
    os.chdir("/")


def _start_runsc(argv: list[str], descriptors: list[int]) -> None:
    if not os.fork():
        try:
            for target, source in enumerate(descriptors):
                os.set_inheritable(os.dup2(source, target), True)
            if os.getuid() or os.getgid():
                os.setgid(0)
                os.setuid(0)
            os.execve(argv[0], argv, {})
        except OSError as error:
            os.write(2, f"runsc: {error.strerror}".encode())
        finally:
            os._exit(1)


def _join_gofer(tree: str) -> None:
    """The gofer does gVisor's file accesses, in a copy of our mounts. The launcher guards those that we see."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/cmdline", "rb") as file:
                if not file.read().startswith(b"runsc-gofer\0"):
                    continue
        except (FileNotFoundError, ProcessLookupError):
            continue
        root = os.open(f"/proc/{pid}/root{tree}", os.O_PATH)
        namespace = os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)
        call("setns", namespace, 0)
        os.fchdir(root)
        os.chroot(".")
        return
    raise OSError("its gofer process was not found")


class _Bridge:
    def __init__(self, launcher: _socket.socket, inside: _socket.socket, resolver: str) -> None:
        self.loop, self._launcher, self._inside, self._resolver = (
            RelayLoop(),
            launcher,
            inside,
            resolver.encode(),
        )
        tables = filter(os.path.exists, ("/proc/self/net/tcp", "/proc/self/net/tcp6"))
        self._tables = [open(path, "rb") for path in tables]  # noqa: SIM115
        self._published: dict[int, _socket.socket] = {}
        self._queries: dict[_socket.socket, None] = {}
        self.loop.watch(launcher, self._on_request)
        self.loop.watch(inside, self._on_packet)

    def mirror(self, number: int, published: bytes | None = None) -> None:
        """Have gVisor listen wherever the proxy does, and listen here where the proxy looks for published ports."""
        if published is not None:
            self._publish(set(map(int, published.split())))
        own = {f"127.0.0.1 {port}" for port in self._published}
        send(self._inside, LISTEN, number, "\n".join(self._listeners() - own).encode())

    def _publish(self, ports: set[int]) -> None:
        for port in self._published.keys() - ports:
            self.loop.close(self._published.pop(port))
        for port in ports - self._published.keys():
            try:
                self._published[port] = server = listener("127.0.0.1", port)
            except OSError:  # A rule leads that port to the host, so no server inside can have it.
                continue
            self.loop.watch(server, lambda s=server, p=port: self._pass_in(INBOUND, p, accept(s)))  # type: ignore[misc]

    def _listeners(self) -> set[str]:
        found = set()
        for table in self._tables:
            table.seek(0)
            for row in map(bytes.split, table.read().splitlines()[1:]):
                if row[3] == _LISTENING:
                    address, port = row[1].split(b":")
                    words = (int(address[at : at + 8], 16) for at in range(0, len(address), 8))
                    packed = b"".join(word.to_bytes(4, sys.byteorder) for word in words)
                    family = _socket.AF_INET if len(packed) == 4 else _socket.AF_INET6
                    found.add(f"{_socket.inet_ntop(family, packed)} {int(port, 16)}")
        return found

    def _on_request(self) -> None:
        kind, number, body, _ = receive(self._launcher)
        if kind == LISTEN:
            self.mirror(number, body)
        else:
            send(self._inside, kind, number, body)

    def _on_packet(self) -> None:
        kind, number, body, _ = receive(self._inside)
        if kind == CONNECT:
            try:
                address, port = body.split()
                server = stream_socket(address.decode())
                server.setblocking(False)
                server.connect_ex((address, int(port)))
                self._pass_in(CONNECT, number, server)
            except (OSError, ValueError, TypeError, OverflowError):
                send(self._inside, CONNECT, number)
        elif kind == QUERY:
            self._ask(number, body)
        elif kind in (LISTEN, TERMINATE, LOOK_UP) and number:
            send(self._launcher, kind, number, body)

    def _pass_in(self, kind: bytes, number: int, connection: _socket.socket) -> None:
        """gVisor takes only unix sockets from the host."""
        ours, theirs = _socket.socketpair()
        send(self._inside, kind, number, b"", theirs)
        self.loop.join(connection, ours, theirs)

    def _ask(self, number: int, query: bytes) -> None:
        def forget(sock: _socket.socket) -> None:
            del self._queries[sock]
            self.loop.close(sock)

        def on_answer() -> None:
            answer = server.recv(4096, _socket.MSG_DONTWAIT)
            forget(server)
            self.mirror(0)  # The proxy now listens on the address in its answer.
            send(self._inside, QUERY, number, answer)

        if len(self._queries) >= _MAX_QUERIES:
            forget(next(iter(self._queries)))
        server = _socket.socket(type=_socket.SOCK_DGRAM)
        server.connect((self._resolver, 53))
        server.send(query)
        self._queries[server] = None
        self.loop.watch(server, on_answer)
