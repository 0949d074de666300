"""The owner of an unnamed sandbox: a thread of the calling program, whose messages need no socket.

bubblewrap is killed when the thread that started it exits, so it cannot be started from a caller's thread.
"""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future

from sandbox.runtime.owner.peers import Peer
from sandbox.runtime.owner.service import Owner
from sandbox.runtime.protocol import Message
from sandbox.runtime.run_config import RunConfig
from sandbox.util.eventloop import EventLoop


class OwnerThread:
    """The constructor returns once the sandbox is up. `deliver` gets the owner's messages, in its thread."""

    def __init__(self, run_config: RunConfig, deliver: Callable[[Message], object]) -> None:
        self._loop, self._peer, opened = EventLoop(), Peer(deliver), Future[None]()
        try:
            self._owner = Owner(self._loop, run_config)
        except BaseException:
            self._loop.close()
            raise
        context = contextvars.copy_context()  # It says whether to show progress.
        self._thread = threading.Thread(
            target=context.run,
            args=[self._run, opened],
            name=f"sandbox-{self._owner.session.run}",
            daemon=True,
        )
        self._thread.start()
        try:
            opened.result()
        except BaseException:  # Such as Ctrl-C.
            self.send({"op": "stop"})
            self.close()
            raise

    def send(self, message: Message, descriptor: int | None = None) -> None:
        self._loop.soon(lambda: self._owner.handle(self._peer, message))

    def close(self) -> None:
        """Wait for a sandbox that has been told to stop."""
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self, opened: Future[None]) -> None:
        try:
            self._owner.open()
            self._owner.peers.append(self._peer)
            self._peer.send(self._owner.greeting())
        except BaseException as error:
            self._loop.close()
            opened.set_exception(error)
            return
        opened.set_result(None)
        closed = {"op": "closed", "failure": "the run was stopped by an internal error"}
        try:
            closed = self._owner.serve()
        finally:
            self._loop.close()
            self._owner.leave(closed)
