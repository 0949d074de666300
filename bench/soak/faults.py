"""What goes wrong in the soak: servers that misbehave, and kills.

Every process that the soak starts inherits a resource limit with an unusual value, which marks it as safe to kill.
"""

import os
import random
import resource
import socket
import socketserver
import struct
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from sandbox.backends import cleanup

_MARK = 700_000 + os.getpid() % 100_000
MARKED = ("prlimit", f"--msgqueue={_MARK}")


class SoakOrigin(socketserver.ThreadingTCPServer):
    """Notes each request's path, whose end says how to answer."""

    daemon_threads, request_queue_size = True, 512

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.port, self.paths = self.server_address[1], list[str]()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, request: object, client_address: object) -> None:
        assert isinstance(request, socket.socket)
        with suppress(OSError, IndexError):
            self.paths.append(path := request.recv(1 << 20).split()[1].decode())
            if path.endswith("stall"):
                request.recv(1)
            elif path.endswith("reset"):
                request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                request.close()
            else:  # For a model, this is a stream that ends too soon.
                request.sendall(b"HTTP/1.0 200 OK\r\n\r\n")


def marked_processes() -> Iterator[psutil.Process]:
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            is_marked = resource.prlimit(pid, resource.RLIMIT_MSGQUEUE)[0] == _MARK
            if is_marked and (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                yield process


def kill_one(folder: Path | None = None) -> bool:
    """Kill a marked process, or one that works in `folder`.

    It spares the shells that mount a small disk, and cleanup watchdogs, since nothing cleans up after those.
    """
    candidates = list(marked_processes())
    for victim in random.sample(candidates, len(candidates)):
        with suppress(psutil.Error):
            if folder and victim.cwd() != str(folder):
                continue
            argv = " ".join(victim.cmdline())
            if argv and cleanup.__name__ not in argv and "mount -t" not in argv:
                victim.kill()
                return True
    return False
