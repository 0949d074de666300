"""Runs a library sandbox's session and event loop in a dedicated thread.

bubblewrap is killed when the thread that started it exits, so it cannot be started from a caller's thread.
"""

import atexit
import contextvars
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
    """The constructor returns once the sandbox is up. Any thread may call `start` and `close`."""

    def __init__(self, run_config: RunConfig) -> None:
        self.session = Session(run_config)
        self._loop = EventLoop()
        self._processes: set[ProcessIO] = set()
        self._lock = threading.Lock()
        self.outcome: dict[str, object] = {}  # Fields for the audit log's `end` event.
        self._starting = 0
        self._closing = False
        self._owner_pid = os.getpid()
        self._error: BaseException | None = None
        self._opened = threading.Event()
        self.session.on_failure = self._stop
        context = contextvars.copy_context()  # It says whether to show progress.
        self._thread = threading.Thread(
            target=context.run, args=[self._run], name=f"sandbox-{self.session.run}", daemon=True
        )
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
        stdin_data: bytes | str | None,
        timeout: float | None,
        max_output: int,
        *,
        record: bool,
    ) -> ProcessIO:
        """Start a command. If `stdin_data` is None, its stdin stays open for the caller to write to."""
        data = stdin_data.encode() if isinstance(stdin_data, str) else stdin_data
        with self._lock:
            if self._closing:
                raise SandboxError(self.session.failure or "this sandbox is closed")
            self._starting += 1
        process_io = None
        try:
            if record:
                self.session.log_command(argv)
            process_io = self._spawn(argv, cwd, env, data != b"", max_output)
            return process_io
        finally:
            self._loop.soon(lambda: self._register(process_io, timeout, data))

    def close(self) -> None:
        if os.getpid() == self._owner_pid:  # A forked child must not close its parent's sandbox.
            atexit.unregister(self.close)
            self._stop()
            if threading.current_thread() is not self._thread:
                self._thread.join()

    def _spawn(
        self, argv: tuple[str, ...], cwd: str, env: Mapping[str, str], pipe_stdin: bool, max_output: int
    ) -> ProcessIO:
        with ExitStack() as guest_ends, ExitStack() as host_ends:

            def pipe(reader: ExitStack, writer: ExitStack) -> tuple[int, int]:
                read_fd, write_fd = os.pipe()
                reader.callback(os.close, read_fd)
                writer.callback(os.close, write_fd)
                return read_fd, write_fd

            stdin = pipe(guest_ends, host_ends) if pipe_stdin else (None, None)
            stdout, stderr = pipe(host_ends, guest_ends), pipe(host_ends, guest_ends)
            handle = self.session.instance.spawn(ExecSpec(argv, (stdin[0], stdout[1], stderr[1]), cwd, env))
            host_ends.pop_all()
        return ProcessIO(self._loop, handle, stdin[1], (stdout[0], stderr[0]), max_output)

    def _register(
        self, process_io: ProcessIO | None, timeout: float | None, stdin_data: bytes | None
    ) -> None:
        with self._lock:
            self._starting -= 1
        if process_io:
            self._processes.add(process_io)
            process_io.on_release = lambda: self._processes.discard(process_io)
            process_io.start(timeout, stdin_data)

    def _stop(self) -> None:
        with self._lock:
            self._closing = True
        self._loop.soon(lambda: None)

    def _run(self) -> None:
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
        except Exception as error:  # Fail closed: without the event loop, nothing monitors the mounts.
            self.session.failure = f"the run was stopped by an internal error: {error!r}"
            self._stop()
        with ExitStack() as cleanup:
            cleanup.callback(self._loop.close)
            for process_io in list(self._processes):
                cleanup.callback(process_io.abandon, self.session.failure)
            self.session.close(**self.outcome)
        for message in (*self.session.notices, *self.session.warnings):
            say(message)


def threaded_ask(ask: Callable[[str, int], Answer]) -> Ask:
    """Wrap a blocking callback so that each question gets a thread of its own. If it raises, the answer is no."""

    def respond(host: str, port: int, reply: Callable[[Answer], None]) -> None:
        answer: Answer = "no"
        try:
            answer = ask(host, port)
        finally:
            reply(answer)

    return lambda *question: threading.Thread(target=respond, args=question, daemon=True).start()
