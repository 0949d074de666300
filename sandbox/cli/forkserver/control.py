"""Lists and stops this user's fork servers, for `sandbox doctor`."""

import json
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from sandbox.cli.forkserver import protocol


@dataclass(frozen=True)
class ServerInfo:
    pid: int
    age_seconds: float
    served: int


def _connections() -> Iterator[tuple[int, socket.socket]]:
    for number in range(protocol.MAX_SERVERS if sys.platform == "linux" else 0):
        with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(10)
            connection.connect(protocol.slot_name(number))
            yield protocol.peer_pid(connection), connection


def servers() -> list[ServerInfo]:
    found = []
    for pid, connection in _connections():
        with suppress(OSError, ValueError, TypeError):
            age, served = json.loads(connection.recv(256))
            found.append(ServerInfo(pid, float(age), int(served)))
    return found


def stop() -> int:
    """Stop every server and return how many there were. Runs that are under way continue."""
    stopped = 0
    for pid, _ in _connections():
        from sandbox.util.processes import PidFd

        with suppress(OSError):
            server = PidFd(pid)
            stopped += server.signal(signal.SIGTERM)
            server.kill_and_wait()
    return stopped
