"""Runs the command of `exec` or `shell` with the user's standard streams, terminal, signals and job control."""

import errno
import os
import signal
import stat
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Protocol

from sandbox.backends.base import ExecSpec, Instance, ProcessHandle
from sandbox.egress.approvals import Ask
from sandbox.runtime import inner_sandboxes
from sandbox.runtime.job_control import JobControl
from sandbox.runtime.prompt import HostPrompt
from sandbox.runtime.stdio import InputPipe, OutputPipe, is_null
from sandbox.runtime.terminal import TerminalRelay
from sandbox.util.errors import FAILED, SandboxError, exit_status
from sandbox.util.eventloop import EventLoop

_GRACE_SECONDS = 1.0  # Between SIGTERM and SIGKILL at the timeout.
_HEAD_BYTES, _TAIL_BYTES = 256 << 10, 8192
_GROUP_SIGNALS = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)  # A terminal sends these to a whole group.


class CommandOutcome(NamedTuple):
    exit_code: int | None  # The command's own; None if a signal ended it.
    signal: int | None
    timed_out: bool
    error: str | None

    @property
    def status(self) -> int:
        """The exit status of the `sandbox` command."""
        code = -self.signal if self.signal else self.exit_code or 0
        return FAILED if self.error else exit_status(code, self.timed_out)


class CommandHost(Protocol):
    """Where the command runs: in a `Session` of its own, or in a named sandbox by a `JoinedRun`."""

    cwd: Path
    instance: Instance
    failure: str | None
    on_failure: Callable[[], object]

    @property
    def timeout(self) -> float | None: ...

    def open(self, loop: EventLoop, single_command: ExecSpec | None = None) -> None: ...

    def close(self, **outcome: object) -> None: ...


class Foreground:
    """Runs a single command, driven by an event loop in the calling thread."""

    session: CommandHost

    def __init__(self, job_control: JobControl, *, ask: bool) -> None:
        self._loop, self._job_control = EventLoop(), job_control
        self._prompt = HostPrompt(self._loop, job_control) if ask else None
        self.ask: Ask | None = self._prompt.ask if self._prompt else None  # Call it in the loop's thread.
        self.stderr_tail = b""  # The end of the command's error output, which is searched for hints.
        self.output_head = bytearray()  # Likewise the start of all its output that passes through us.
        self._terminal: TerminalRelay | None = None
        self._outputs: list[OutputPipe] = []
        self._exit_code: int | None = None
        self._timed_out = False
        self._thaw: Callable[[], object] | None = None

    def run(self, session: CommandHost, argv: tuple[str, ...], *, exact_status: bool) -> CommandOutcome:
        """`exact_status` distinguishes death by a signal from an exit status above 128, at some cost in start-up."""
        self.session, loop = session, self._loop
        with ExitStack() as streams:
            streams.callback(loop.close)
            if self._prompt:
                streams.callback(self._prompt.close)
            stdin_pipe, stdio = self._open_stdio(streams, bool(inner_sandboxes.named_in(argv)))
            spec = ExecSpec(argv, stdio, str(session.cwd))
            on_terminal = [os.isatty(fd) for fd in range(3)]
            # Signal handlers are restored before the output is drained, so that Ctrl-C ends a wait for a slow reader.
            signals = streams.enter_context(ExitStack())
            signal_fd = signals.enter_context(self._job_control.signals())
            session.open(loop, None if exact_status or any(on_terminal) else spec)
            try:
                if any(on_terminal):
                    spec = self._with_terminal(spec, on_terminal, streams)
                self._process: ProcessHandle = session.instance.spawn(spec)
                streams.callback(self._process.close)
                for output in self._outputs:
                    output.start()
                if stdin_pipe:
                    stdin_pipe.start()
                self._wait(signal_fd)
            except BaseException as error:
                cause = session.failure
                session.close(error=cause or str(error) or type(error).__name__)
                if cause and isinstance(error, SandboxError):
                    raise SandboxError(cause) from None
                raise
            code = self._exit_code or 0
            timed_out = self._timed_out or self._process.timed_out
            outcome = CommandOutcome(
                code if code >= 0 else None, -code if code < 0 else None, timed_out, session.failure
            )
            session.close(**outcome._asdict())
            outcome = outcome._replace(
                error=session.failure
            )  # The last events of a trace may have been lost.
            signals.close()
        for failure in (output.relay.error for output in self._outputs):
            if failure and failure.errno not in (errno.EPIPE, errno.ECONNRESET):
                return outcome._replace(error=f"cannot write the command's output: {failure.strerror}")
        return outcome

    def _open_stdio(
        self, cleanup: ExitStack, is_agent: bool
    ) -> tuple[InputPipe | None, tuple[int | None, int | None, int | None]]:
        """Return the pipe that relays stdin, if any, and the command's descriptors. None means /dev/null."""

        def output(sink: int, on_data: Callable[[bytes], object]) -> int:
            self._outputs.append(OutputPipe(self._loop, sink, on_data))
            cleanup.callback(self._outputs[-1].close)
            return self._outputs[-1].guest_fd

        needs_pipe = [not os.isatty(fd) and not is_null(fd) for fd in range(3)]
        stdin_pipe = InputPipe(self._loop) if needs_pipe[0] else None
        if stdin_pipe:
            cleanup.callback(stdin_pipe.close)
        stderr = output(2, self._keep_tail) if needs_pipe[2] else None
        if not needs_pipe[1]:
            stdout = None
        elif os.path.sameopenfile(1, 2):  # One pipe keeps their order.
            stdout = stderr
        else:
            # A pipe is passed on as it is, which saves a copy, unless an agent may report its errors there.
            is_passed_on = stat.S_ISFIFO(os.fstat(1).st_mode) and not is_agent
            stdout = 1 if is_passed_on else output(1, self._keep_head)
        return stdin_pipe, (stdin_pipe.guest_fd if stdin_pipe else None, stdout, stderr)

    def _with_terminal(self, spec: ExecSpec, on_terminal: list[bool], cleanup: ExitStack) -> ExecSpec:
        terminal = TerminalRelay(
            self._loop, self._job_control, self.session.instance.open_terminal(), self._keep_tail
        )
        cleanup.callback(terminal.close)
        self._terminal = terminal
        terminal.attach()
        stdin, stdout, stderr = (
            terminal.slave if is_tty else fd for is_tty, fd in zip(on_terminal, spec.stdio, strict=True)
        )
        return spec._replace(stdio=(stdin, stdout, stderr), terminal=terminal.slave)

    def _wait(self, signal_fd: int) -> None:
        self.session.on_failure = self._process.kill
        if self.session.failure:
            self._process.kill()
        if self._prompt:
            self._prompt.pause_command_io = self._pause_terminal
        if timeout := self.session.timeout:
            self._loop.later(timeout, self._time_out)
        self._loop.on_readable(signal_fd, lambda: self._on_signals(signal_fd))
        self._loop.on_readable(self._process.fileno(), self._on_process_event)
        self._loop.run_until(lambda: self._exit_code is not None)
        self._loop.forget(self._process.fileno())

    def _on_process_event(self) -> None:
        self._exit_code = self._process.poll()
        if self._process.stopped:
            self._process.stopped = False
            # Suspend the user's job only after a recent key press, such as Ctrl-Z. Otherwise a command could
            # stop itself, and the launcher with it, to postpone its timeout.
            if self._terminal and time.monotonic() - self._terminal.last_key_time < 2:
                os.killpg(self._job_control.process_group, signal.SIGTSTP)

    def _on_signals(self, signal_fd: int) -> None:
        try:
            numbers = os.read(signal_fd, 64)
        except OSError:
            numbers = b""
        if not numbers:  # The fork server's client is gone.
            self._loop.forget(signal_fd)
            self.session.failure = "the launcher was killed"
            self._process.kill()
        for number in numbers:
            if number == signal.SIGTSTP:
                self._suspend()
            elif number == signal.SIGCONT:
                self._resume()
            elif number != signal.SIGWINCH:
                self._process.signal(number, group=number in _GROUP_SIGNALS)
            elif self._terminal:
                self._terminal.resize()
                self._process.resized()

    def _suspend(self) -> None:
        if not self._thaw:
            self._thaw = self.session.instance.freeze()
            if self._terminal:
                self._terminal.flush()
                self._terminal.detach()
        self._job_control.suspend()

    def _resume(self) -> None:
        if self._terminal and not (self._prompt and self._prompt.busy):
            self._terminal.attach()
        if self._thaw:
            self._thaw()
            self._thaw = None
        self._process.signal(signal.SIGCONT, group=True)

    def _time_out(self) -> None:
        self._timed_out = True
        self._process.signal(signal.SIGTERM, group=True)
        self._loop.later(_GRACE_SECONDS, self._process.kill)

    def _pause_terminal(self, paused: bool) -> None:
        if self._terminal:
            (self._terminal.detach if paused else self._terminal.attach)()

    def _keep_head(self, data: bytes) -> None:
        self.output_head += data[: _HEAD_BYTES - len(self.output_head)]

    def _keep_tail(self, data: bytes) -> None:
        self._keep_head(data)
        self.stderr_tail = (self.stderr_tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
