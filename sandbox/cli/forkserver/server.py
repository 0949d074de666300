"""The fork server's main process: it imports everything once, and keeps a forked worker ready for the next client.
It also forks the proxies of its workers' runs.

It is only an accelerator. It never sees a request, and runs continue if it is killed.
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
from pathlib import Path

from sandbox.cli.forkserver import protocol
from sandbox.policy import light_models
from sandbox.util import paths, regex, signals

_IDLE_SECONDS, _UNUSED_IDLE_SECONDS = 600, 120
_FORK_DELAY_SECONDS = 0.1  # Forking at once would take CPU time from the run that has just begun.
_PRELOADED = (
    *("sandbox.backends.bubblewrap.backend", "sandbox.egress.ca", "sandbox.review.staged_workspace"),
    *("sandbox.backends.docker.backend", "sandbox.backends.gvisor.backend"),
    *("sandbox.backends.bubblewrap.image_root",),
    *("sandbox.cli.held", "psutil", "wcmatch.glob"),
    *("sandbox.cli.join", "sandbox.runtime.forking", "sandbox.backends.oci.cache", "sandbox.review.resume"),
    *(f"sandbox.discovery.{step}" for step in ("programs", "registries", "remotes")),
)


def main() -> None:
    """The client that starts the server passes the bound socket as stdin."""
    listener = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    for number in signals.FORWARDED:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    if slot := _take_slot():
        start_ns = time.time_ns()
        light_models.in_use = True
        _preload()
        code = CodeSnapshot()
        if code.newest_ctime < start_ns:  # Otherwise an upgrade was under way during the imports.
            _serve(listener, slot, code)


class CodeSnapshot:
    """Detects changes to the installation, so that a server never runs outdated code.

    It compares the ctimes of the interpreter, our loaded modules and the site-packages folders, which every
    install or removal of a package touches.
    """

    def __init__(self) -> None:
        modules = [
            module
            for name, module in sys.modules.items()
            if name.partition(".")[0] in ("sandbox", paths.PROXY_PACKAGE)
        ]
        folders = [path for path in sys.path if path.endswith("-packages") and os.path.isdir(path)]
        self._paths = [sys.executable, *folders, *(module.__file__ for module in modules if module.__file__)]
        self._ctimes = self._read_ctimes()
        self.newest_ctime = max(self._ctimes)

    def is_current(self) -> bool:
        try:
            return self._read_ctimes() == self._ctimes
        except OSError:
            return False

    def _read_ctimes(self) -> list[int]:
        return [os.stat(path).st_ctime_ns for path in self._paths]


def _take_slot() -> socket.socket | None:
    """Bind a free slot name, if any. Each client identity needs its own server, and the slots limit their number."""
    for number in range(protocol.MAX_SERVERS):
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

    from sandbox.audit import credentials
    from sandbox.backends import seccomp
    from sandbox.cli import commands
    from sandbox.cli.forkserver import worker
    from sandbox.filesystem import caches, package_managers, tool_settings, toolchains, user_git
    from sandbox.policy import files, layers, trust

    for name in _PRELOADED:
        import_module(name)
    import_module(f"{paths.PROXY_PACKAGE}.preload").preload()
    for module in (toolchains, caches, tool_settings, package_managers, user_git):
        module.preload()
    # The dry runs below have no config, so they do not fill the caches that reading one needs.
    layer = files.parse_layer(Path(), b'network.deny = ["example.com"]')
    trust.widenings(layer, layers.merged([layer]))
    with suppress(Exception):  # A run will report the error.
        seccomp.program(fakes_chown=False)
    worker.warm_up("--allow", "example.com")
    worker.warm_up()
    commands.commands(), commands.load("exec")  # For the command lines that are not plain.
    list(credentials.find("curl -H 'A-Token: Bearer a1b2c3' https://a:b@example.com/?a=b"))  # To compile.
    Ed25519PrivateKey.generate().sign(b"")
    regex.compile_all()
    gc.collect()
    gc.freeze()  # A collection in a fork would copy every page.


def _serve(listener: socket.socket, slot: socket.socket, code: CodeSnapshot) -> None:
    from sandbox.cli.forkserver import worker
    from sandbox.egress import control_client

    serve_proxy = import_module(f"{paths.PROXY_PACKAGE}.main").serve_on_host
    proxy_requests, control_client.fork_server = socket.socketpair(type=socket.SOCK_SEQPACKET)
    identity = protocol.identity(os.getpid())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener.listen(1024)
    listener.setblocking(False)
    start_time = last_used = time.monotonic()
    served = 0

    def wait(sockets: list[socket.socket], seconds: float) -> bool:
        """Wait for one of `sockets` to be readable, and meanwhile fork proxies and answer status queries."""
        deadline = time.monotonic() + seconds
        while True:
            timeout = max(0, deadline - time.monotonic())
            ready = select.select([*sockets, slot, proxy_requests], [], [], timeout)[0]
            if proxy_requests in ready:
                control_client.fork_on_request(proxy_requests, serve_proxy)
            elif ready != [slot]:
                return bool(ready)
            else:
                with suppress(OSError), slot.accept()[0] as connection:
                    protocol.peer_pid(connection)
                    connection.send(json.dumps([time.monotonic() - start_time, served]).encode())

    while True:
        server_end, worker_end = socket.socketpair()
        if not os.fork():
            try:
                server_end.close()
                slot.close()
                proxy_requests.close()
                worker.serve(listener, worker_end, identity, code.is_current)
            finally:
                os._exit(0)
        worker_end.close()
        with server_end:
            idle = (_IDLE_SECONDS if served else _UNUSED_IDLE_SECONDS) - (time.monotonic() - last_used)
            if not wait([server_end], idle) or server_end.recv(1) != protocol.STARTED:
                listener.close()
                os._exit(0)
            served, last_used = served + 1, time.monotonic()
            wait([server_end, listener], _FORK_DELAY_SECONDS)
