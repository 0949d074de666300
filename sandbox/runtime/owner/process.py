"""The owner of a named sandbox: a process of its own, started by `lifecycle.start`.

Its arguments are two descriptors: a connection to its starter, whose first message says what to run, and the
starter's stderr, for what there is to say until the sandbox is up.
"""

import gc
import os
import resource
import signal
import socket
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from sandbox.egress.settings import CertificateAuthority
from sandbox.policy.models import Policy
from sandbox.review.store import ChangeStore
from sandbox.runtime import protocol, refusals
from sandbox.runtime.named import NamedSandbox, SandboxState
from sandbox.runtime.owner.listener import ControlListener
from sandbox.runtime.owner.peers import Peer, StreamPeer
from sandbox.runtime.owner.service import Owner
from sandbox.runtime.protocol import Message
from sandbox.util import progress, signals
from sandbox.util.eventloop import EventLoop

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def main() -> NoReturn:
    own(int(sys.argv[1]), int(sys.argv[2]))


def own(connection: int, stderr: int) -> NoReturn:
    if os.fork():  # So that it is no child of its starter, which would have to reap it.
        os._exit(0)
    starter = socket.socket(fileno=connection)
    starter.set_inheritable(False)
    os.dup2(stderr, 2)
    os.close(stderr)
    # Commands would inherit what the starter ignored or blocked, as under `nohup` or `&`.
    for number in (*signals.FORWARDED, signal.SIGCHLD, signal.SIGTTIN, signal.SIGTTOU):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGINT, signal.default_int_handler)  # The starter passes Ctrl-C on.
    frames, requests = protocol.MessageReader(), list[Message]()
    try:
        starter.sendall(protocol.encode({"op": "starting", "pid": os.getpid()}))
        while not requests:
            requests += frames.feed(starter.recv(1 << 16) or os._exit(0))
    except (ConnectionError, KeyboardInterrupt):  # The starter was killed, or the user gave up.
        os._exit(0)
    os.environ.clear()
    os.environ.update(requests[0]["environ"])
    time.tzset()
    try:
        process = OwnerProcess(starter, requests[0])
    except (Exception, KeyboardInterrupt) as error:
        with suppress(OSError):
            starter.setblocking(True)
            starter.sendall(protocol.encode(protocol.error_message(None, error)))
        os._exit(0)
    process.serve()
    os._exit(0)


class OwnerProcess:
    """The constructor starts the sandbox. The starter holds the name's lock until it has the greeting."""

    def __init__(self, starter: socket.socket, request: Message) -> None:
        self._state = state = SandboxState.from_json(request["state"])
        self._named, self._loop = NamedSandbox(state.name), EventLoop()
        self._locks, cleanup_lock = ExitStack(), self._named.take_cleanup_lock()
        self._locks.callback(os.close, cleanup_lock)
        run_config = replace(
            state.run_config(), command=tuple(request["command"]), ca=CertificateAuthority(*request["ca"])
        )
        with refusals.recorded(run_config):
            self._owner = owner = Owner(self._loop, run_config, self._named.home(state))
        owner.on_update, owner.asks_by_default = self._save_policy, state.ask
        owner.fixed_denials = state.config_denials
        ControlListener(self._loop, self._named, self._admit)
        session = owner.session
        try:
            with progress.showing(request["progress"]):
                owner.open(cleanup_lock)
        except BaseException:
            # The held changes may have moved to the run that failed. Its policy is not kept.
            if self._named.exists() and ChangeStore(session.run).exists():
                self._named.save(replace(self._named.load(), run=session.run))
            raise
        try:
            self._stop_on_signals()
            self._state = replace(state, run=session.run, forked_from=None, messages=[], failure=None)
            self._named.save(self._state)
            self._locks.callback(os.close, self._named.take_running_lock())
            log = os.open(self._named.folder / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        except BaseException as error:
            session.close(error=str(error))
            raise
        os.dup2(log, 2)
        os.close(log)
        self._early_notices = session.notices.copy()
        self._starter = self._admit(starter, "", warnings=owner.take_warnings(), notices=self._early_notices)
        self._is_tied = request["tied_to"] is not None
        if self._is_tied and sys.platform == "linux":
            self._stop_with(request["tied_to"])
        gc.collect()
        # Each command and each client takes descriptors. The sandbox has the starter's limit already.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if sys.platform == "linux":
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 20000)), hard))

    def serve(self) -> None:
        closed = self._owner.serve()
        with suppress(OSError):
            messages = [*closed["notices"][len(self._early_notices) :], *closed["warnings"]]
            self._named.save(replace(self._state, messages=messages, failure=closed["failure"]))
            Path(self._named.folder, "socket").unlink()
        self._locks.close()
        self._owner.leave(closed)

    def _admit(self, connection: socket.socket, nonce: str, **more: object) -> StreamPeer:
        owner = self._owner
        peer = StreamPeer(self._loop, connection, owner.handle, owner.jobs.pump, self._on_left)
        owner.peers.append(peer)
        peer.send(owner.greeting() | {"nonce": nonce, **more})
        return peer

    def _on_left(self, peer: Peer) -> None:
        self._owner.forget(peer)
        if peer is self._starter and self._is_tied:
            self._owner.stop()

    def _stop_with(self, pid: int) -> None:
        """A forked child of the starter may keep its connection open."""
        from sandbox.util.processes import PidFd

        try:
            descriptor = PidFd(pid).descriptor
        except OSError:
            self._owner.stop()
        else:
            self._loop.on_readable(descriptor, self._owner.stop)

    def _stop_on_signals(self) -> None:
        read_fd, write_fd = os.pipe()
        os.set_blocking(write_fd, False)
        signal.set_wakeup_fd(write_fd, warn_on_full_buffer=False)
        for number in _STOP_SIGNALS:
            signal.signal(number, lambda *_: None)

        def stop() -> None:
            os.read(read_fd, 64)
            self._owner.stop(gently=True)

        self._loop.on_readable(read_fd, stop)

    def _save_policy(self, policy: Policy) -> None:
        state = replace(self._state, saved=self._state.saved.with_policy(policy))
        self._named.save(state)
        self._state = state
