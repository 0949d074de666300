"""Running one command as if it were the user's own: with their streams, terminal, signals and job control."""

import errno
import os
import signal
import stat
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace

from sandbox.backends.base import ExecSpec, ProcessHandle
from sandbox.runtime.job_control import JobControl
from sandbox.runtime.process import exit_status
from sandbox.runtime.prompt import HostPrompt
from sandbox.runtime.session import RunConfig, Session
from sandbox.runtime.stdio import InputPipe, OutputPipe, is_null
from sandbox.runtime.terminal import Terminal
from sandbox.util.errors import FAILED
from sandbox.util.eventloop import EventLoop

_GRACE = 1.0  # Seconds between SIGTERM and SIGKILL at the timeout.
_TAIL = 8192
_FOR_THE_GROUP = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)  # As a terminal sends them.


@dataclass(frozen=True)
class CommandOutcome:
    exit_code: int | None  # The command's own; None if a signal ended it.
    signal: int | None
    timed_out: bool
    error: str | None

    @property
    def status(self) -> int:
        code = -self.signal if self.signal else self.exit_code or 0
        return FAILED if self.error else exit_status(code, self.timed_out)


class Foreground:
    def __init__(self, run_config: RunConfig, caller: JobControl, *, ask: bool) -> None:
        self._loop, self._caller = EventLoop(), caller
        self._asker = HostPrompt(self._loop, caller) if ask else None
        self.session = Session(replace(run_config, ask=self._asker.ask) if self._asker else run_config)
        self.tail = b""  # The end of the command's error output.
        self._terminal: Terminal | None = None
        self._outputs: list[OutputPipe] = []
        self._code: int | None = None
        self._timed_out = False
        self._thaw: Callable[[], object] | None = None

    def run(self, argv: tuple[str, ...], *, exact: bool) -> CommandOutcome:
        """`exact` tells a signal from an exit status above 128, at some cost in start-up."""
        session, loop = self.session, self._loop
        with ExitStack() as streams:
            streams.callback(loop.close)
            if self._asker:
                streams.callback(self._asker.close)
            feed, stdio = self._streams(streams)
            job = ExecSpec(argv, stdio, str(session.workspace))
            on_terminal = [os.isatty(each) for each in range(3)]
            # These are let go of first, so that Ctrl-C ends a wait for a slow reader.
            signals = streams.enter_context(ExitStack())
            received = signals.enter_context(self._caller.signals())
            session.open(loop, None if exact or any(on_terminal) else job)
            try:
                if any(on_terminal):
                    job = self._with_terminal(job, on_terminal, streams)
                self._child: ProcessHandle = session.instance.spawn(job)
                streams.callback(self._child.close)
                for output in self._outputs:
                    output.start()
                if feed:
                    feed.start()
                self._wait(received)
            except BaseException as error:
                session.close(error=str(error) or type(error).__name__)
                raise
            code = self._code or 0
            outcome = CommandOutcome(
                code if code >= 0 else None, -code if code < 0 else None, self._timed_out, session.failure
            )
            session.close(**vars(outcome))
            signals.close()
        for failure in (output.relay.error for output in self._outputs):
            if failure and failure.errno not in (errno.EPIPE, errno.ECONNRESET):
                return replace(outcome, error=f"cannot write the command's output: {failure.strerror}")
        return outcome

    def _streams(
        self, cleanup: ExitStack
    ) -> tuple[InputPipe | None, tuple[int | None, int | None, int | None]]:
        def output(sink: int, tap: Callable[[bytes], object]) -> int:
            self._outputs.append(OutputPipe(self._loop, sink, tap))
            cleanup.callback(self._outputs[-1].close)
            return self._outputs[-1].theirs

        wanted = [not os.isatty(each) and not is_null(each) for each in range(3)]
        feed = InputPipe(self._loop) if wanted[0] else None
        if feed:
            cleanup.callback(feed.close)
        stderr = output(2, self._remember) if wanted[2] else None
        if not wanted[1]:
            stdout = None
        elif os.path.sameopenfile(1, 2):  # One pipe keeps their order.
            stdout = stderr
        else:
            stdout = 1 if stat.S_ISFIFO(os.fstat(1).st_mode) else output(1, len)
        return feed, (feed.theirs if feed else None, stdout, stderr)

    def _with_terminal(self, job: ExecSpec, on_terminal: list[bool], cleanup: ExitStack) -> ExecSpec:
        terminal = Terminal(self._loop, self._caller, self.session.instance.open_terminal(), self._remember)
        cleanup.callback(terminal.close)
        self._terminal = terminal
        terminal.take()
        stdin, stdout, stderr = (
            terminal.slave if on else each for on, each in zip(on_terminal, job.stdio, strict=True)
        )
        return replace(job, stdio=(stdin, stdout, stderr), terminal=terminal.slave)

    def _wait(self, signals: int) -> None:
        self.session.on_failure = self._child.kill
        if self._asker:
            self._asker.hush = self._hush
        if timeout := self.session.policy.limits.timeout:
            self._loop.later(timeout, self._time_out)
        self._loop.on_readable(signals, lambda: self._signalled(signals))
        self._loop.on_readable(self._child.fileno(), self._heard)
        self._loop.run_until(lambda: self._code is not None)
        self._loop.forget(self._child.fileno())

    def _heard(self) -> None:
        self._code = self._child.poll()
        if self._child.stopped:
            self._child.stopped = False
            # Only a key can stop the user's job, or the command could put off its timeout by stopping itself.
            if self._terminal and time.monotonic() - self._terminal.last_key < 2:
                os.killpg(self._caller.group, signal.SIGTSTP)

    def _signalled(self, signals: int) -> None:
        try:
            numbers = os.read(signals, 64)
        except OSError:
            numbers = b""
        if not numbers:
            self._loop.forget(signals)
            self.session.failure = "the launcher was killed"
            self._child.kill()
        for number in numbers:
            if number == signal.SIGTSTP:
                self._suspend()
            elif number == signal.SIGCONT:
                self._resume()
            elif number != signal.SIGWINCH:
                self._child.signal(number, group=number in _FOR_THE_GROUP)
            elif self._terminal:
                self._terminal.resize()
                self._child.resized()

    def _suspend(self) -> None:
        if not self._thaw:
            self._thaw = self.session.instance.freeze()
            if self._terminal:
                self._terminal.flush()
                self._terminal.release()
        self._caller.suspend()

    def _resume(self) -> None:
        if self._terminal and not (self._asker and self._asker.busy):
            self._terminal.take()
        if self._thaw:
            self._thaw()
            self._thaw = None
        self._child.signal(signal.SIGCONT, group=True)

    def _time_out(self) -> None:
        self._timed_out = True
        self._child.signal(signal.SIGTERM, group=True)
        self._loop.later(_GRACE, self._child.kill)

    def _hush(self, quiet: bool) -> None:
        if self._terminal:
            (self._terminal.release if quiet else self._terminal.take)()

    def _remember(self, data: bytes) -> None:
        self.tail = (self.tail + data[-_TAIL:])[-_TAIL:]
