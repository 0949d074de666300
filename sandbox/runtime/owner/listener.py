"""A named sandbox's control socket. It admits only this user, from outside every sandbox.

The socket is in the state folder, which no sandbox of that state folder can see. One that was started with another
XDG_STATE_HOME might, so each client is checked too. On macOS there is only the folder's mode, and the profile, which
denies every socket that is not granted.
"""

import os
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sandbox.runtime.named import NamedSandbox
from sandbox.runtime.owner.peers import Peer, StreamPeer
from sandbox.runtime.protocol import Message
from sandbox.util.eventloop import EventLoop

# Makes a peer of a connection, and greets it with a nonce.
Admit = Callable[[socket.socket, str], StreamPeer]


class ControlListener:
    _depth: int

    def __init__(self, loop: EventLoop, named: NamedSandbox, admit: Admit) -> None:
        self._loop, self._admit = loop, admit
        self._socket = socket.socket(socket.AF_UNIX)
        with named.socket_address() as address:
            Path(address).unlink(missing_ok=True)
            self._socket.bind(address)
            os.chmod(address, 0o600)
        if sys.platform == "linux":
            self._depth = _namespace_depth(os.getpid())
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._socket.listen(1024)
        self._socket.setblocking(False)
        self._watch()

    def _watch(self) -> None:
        self._loop.on_readable(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            connection = self._socket.accept()[0]
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # Out of descriptors. Clients wait in the kernel's queue.
            self._loop.forget(self._socket.fileno())
            self._loop.later(0.1, self._watch)
            return
        with suppress(OSError):
            self._check(connection) if sys.platform == "linux" else self._admit(connection, "")
            return
        connection.close()

    def _check(self, connection: socket.socket) -> None:
        """A check by pid is open to PID reuse. So the first message must echo a nonce that is sent after the check,
        and come from that very process.
        """
        from sandbox.util.processes import start_time

        pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        started = start_time(pid)
        if uid != os.getuid() or _namespace_depth(pid) != self._depth:
            raise PermissionError
        nonce = os.urandom(8).hex()
        peer = self._admit(connection, nonce)
        serve = peer.on_message

        def check_first(_: Peer, message: Message) -> None:
            with suppress(OSError):
                if message.get("nonce") == nonce and peer.sender == pid and start_time(pid) == started:
                    peer.on_message = serve
                    return
            peer.drop()

        peer.on_message = check_first


def _namespace_depth(pid: int) -> int:
    """Every sandbox has a pid namespace of its own. A process in one that is not ours or below it has no pid here."""
    with open(f"/proc/{pid}/status", "rb") as status:
        return sum(len(line.split()) for line in status if line.startswith(b"NSpid:"))
