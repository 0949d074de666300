"""The warm parent: it imports everything once, and keeps a fork ready for the next client.

It is only an accelerator. It never sees a request, and a run goes on if it is killed.
"""

import gc
import json
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from importlib import import_module

from sandbox.cli.forkserver import protocol
from sandbox.util import paths, signals

_IDLE, _IDLE_IF_UNUSED = 600, 120  # Seconds.
_FORK_DELAY = 0.1  # A fork at once would take a processor from the run that has just begun.
_PRELOADED = (
    *("sandbox.backends.bubblewrap.backend", "sandbox.egress.ca", "sandbox.review.staged_workspace"),
    *("sandbox.backends.docker.backend", "sandbox.cli.held", "psutil", "wcmatch.glob"),
)


def main() -> None:
    listener = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    for number in signals.FORWARDED:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    if slot := _take_slot():
        began = time.time_ns()
        _preload()
        code = Code()
        if code.newest < began:  # Or an upgrade was under way as we read it.
            _serve(listener, slot, code)


class Code:
    """Tells whether the installation has changed. Any install or removal touches a folder on the path."""

    def __init__(self) -> None:
        ours = [
            module
            for name, module in sys.modules.items()
            if name.partition(".")[0] in ("sandbox", paths.PROXY_PACKAGE)
        ]
        folders = [path for path in sys.path if path.endswith("-packages") and os.path.isdir(path)]
        self._paths = [sys.executable, *folders, *(module.__file__ for module in ours if module.__file__)]
        self._stamps = self._read()
        self.newest = max(self._stamps)

    def is_current(self) -> bool:
        try:
            return self._read() == self._stamps
        except OSError:
            return False

    def _read(self) -> list[int]:
        return [os.stat(path).st_ctime_ns for path in self._paths]


def _take_slot() -> socket.socket | None:
    """Each cgroup or set of limits needs a parent of its own. This bounds how many one user has."""
    for number in range(protocol.SLOTS):
        slot = socket.socket(socket.AF_UNIX)
        try:
            slot.bind(protocol.slot_name(number))
        except OSError:
            slot.close()
        else:
            slot.listen()
            return slot
    return None


def _preload() -> None:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    from sandbox.backends import seccomp
    from sandbox.cli.forkserver import worker

    for name in _PRELOADED:
        import_module(name)
    import_module(f"{paths.PROXY_PACKAGE}.preload").preload()
    with suppress(Exception):  # A run will say what is wrong.
        seccomp.program()
    worker.warm_up("--allow", "example.com")
    worker.warm_up()
    Ed25519PrivateKey.generate().sign(b"")
    gc.collect()
    gc.freeze()  # A collection in a fork would copy every page.


def _serve(listener: socket.socket, slot: socket.socket, code: Code) -> None:
    from sandbox.cli.forkserver import worker

    identity = protocol.identity(os.getpid())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener.listen(1024)
    listener.setblocking(False)
    born = used = time.monotonic()
    served = 0

    def wait(sockets: list[socket.socket], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while (ready := select.select([*sockets, slot], [], [], max(0, deadline - time.monotonic()))[0]) == [
            slot
        ]:
            with suppress(OSError), slot.accept()[0] as asker:
                protocol.peer(asker)
                asker.send(json.dumps([time.monotonic() - born, served]).encode())
        return bool(ready)

    while True:
        ours, theirs = socket.socketpair()
        if not os.fork():
            try:
                ours.close()
                slot.close()
                worker.serve(listener, theirs, identity, code.is_current)
            finally:
                os._exit(0)
        theirs.close()
        with ours:
            idle = (_IDLE if served else _IDLE_IF_UNUSED) - (time.monotonic() - used)
            if not wait([ours], idle) or ours.recv(1) != protocol.STARTED:
                listener.close()
                os._exit(0)
            served, used = served + 1, time.monotonic()
            wait([ours, listener], _FORK_DELAY)
