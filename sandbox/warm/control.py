"""Finding and stopping this user's warm parents."""

import json
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from sandbox.warm import wire


@dataclass(frozen=True)
class Parent:
    pid: int
    age_seconds: float
    served: int


def _connections() -> Iterator[tuple[int, socket.socket]]:
    for number in range(wire.SLOTS if sys.platform == "linux" else 0):
        with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(10)
            connection.connect(wire.slot_name(number))
            yield wire.peer(connection), connection


def parents() -> list[Parent]:
    found = []
    for pid, connection in _connections():
        with suppress(OSError, ValueError, TypeError):
            age, served = json.loads(connection.recv(256))
            found.append(Parent(pid, float(age), int(served)))
    return found


def stop() -> int:
    """Runs that are under way go on. Gives the number of parents stopped."""
    stopped = 0
    for pid, _ in _connections():
        from sandbox.backends.processes import Held

        with suppress(OSError):
            held = Held(pid)
            stopped += held.signal(signal.SIGTERM)
            held.end()
    return stopped
