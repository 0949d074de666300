"""The thread that a live sandbox belongs to. bubblewrap dies with the thread that started it, so it is our own."""

import atexit
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack

from sandbox.backends.base import ExecSpec
from sandbox.egress.approvals import Answer, Ask
from sandbox.runtime.process import ProcessIO
from sandbox.runtime.session import RunConfig, Session
from sandbox.util.errors import SandboxError
from sandbox.util.eventloop import EventLoop
from sandbox.util.text import say


class SandboxThread:
    def __init__(self, run_config: RunConfig) -> None:
        self.session = Session(run_config)
        self._loop = EventLoop()
        self._attachments: set[ProcessIO] = set()
        self._lock = threading.Lock()
        self.outcome: dict[str, object] = {}  # For the record's last event.
        self._starting = 0
        self._closing = False
        self._owner = os.getpid()
        self._error: BaseException | None = None
        self._opened = threading.Event()
        self.session.on_failure = self._stop
        self._thread = threading.Thread(target=self._live, name=f"sandbox-{self.session.run}", daemon=True)
        self._thread.start()
        try:
            self._opened.wait()
        except BaseException:
            self.close()
            raise
        if self._error:
            raise self._error
        atexit.register(self.close)

    def start(
        self,
        argv: tuple[str, ...],
        cwd: str,
        env: Mapping[str, str],
        feed: bytes | str | None,
        timeout: float | None,
        most: int,
        *,
        record: bool,
    ) -> ProcessIO:
        """With no `feed`, stdin stays open for the caller."""
        data = feed.encode() if isinstance(feed, str) else feed
        with self._lock:
            if self._closing:
                raise SandboxError(self.session.failure or "this sandbox is closed")
            self._starting += 1
        attachment = None
        try:
            if record:
                self.session.run_log.audit_log.write("command", argv=argv)
            attachment = self._spawn(argv, cwd, env, data != b"", most)
            return attachment
        finally:
            self._loop.soon(lambda: self._started(attachment, timeout, data))

    def close(self) -> None:
        if os.getpid() == self._owner:  # A fork of our process has no say.
            atexit.unregister(self.close)
            self._stop()
            if threading.current_thread() is not self._thread:
                self._thread.join()

    def _spawn(
        self, argv: tuple[str, ...], cwd: str, env: Mapping[str, str], piped: bool, most: int
    ) -> ProcessIO:
        with ExitStack() as theirs, ExitStack() as ours:

            def pipe(reader: ExitStack, writer: ExitStack) -> tuple[int, int]:
                reading, writing = os.pipe()
                reader.callback(os.close, reading)
                writer.callback(os.close, writing)
                return reading, writing

            stdin = pipe(theirs, ours) if piped else (None, None)
            stdout, stderr = pipe(ours, theirs), pipe(ours, theirs)
            child = self.session.instance.spawn(ExecSpec(argv, (stdin[0], stdout[1], stderr[1]), cwd, env))
            ours.pop_all()
        return ProcessIO(self._loop, child, stdin[1], (stdout[0], stderr[0]), most)

    def _started(self, attachment: ProcessIO | None, timeout: float | None, feed: bytes | None) -> None:
        with self._lock:
            self._starting -= 1
        if attachment:
            self._attachments.add(attachment)
            attachment.on_release = lambda: self._attachments.discard(attachment)
            attachment.start(timeout, feed)

    def _stop(self) -> None:
        with self._lock:
            self._closing = True
        self._loop.soon(lambda: None)

    def _live(self) -> None:
        try:
            self.session.open(self._loop)
        except BaseException as error:
            self._error = error
            self._loop.close()
            return
        finally:
            self._opened.set()
        try:
            self._loop.run_until(lambda: self._closing and not self._starting)
        except Exception as error:  # The guards are no longer being watched.
            self.session.failure = f"the run was stopped by an internal error: {error!r}"
            self._stop()
        with ExitStack() as afterwards:
            afterwards.callback(self._loop.close)
            for attachment in list(self._attachments):
                afterwards.callback(attachment.abandon, self.session.failure)
            self.session.close(**self.outcome)
        for warning in self.session.warnings:
            say(warning)


def in_a_thread(ask: Callable[[str, int], Answer]) -> Ask:
    """Let a callback take its time. If it raises, the answer is no."""

    def answer(host: str, port: int, reply: Callable[[Answer], None]) -> None:
        given: Answer = "no"
        try:
            given = ask(host, port)
        finally:
            reply(given)

    return lambda *question: threading.Thread(target=answer, args=question, daemon=True).start()
