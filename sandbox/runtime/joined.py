"""Lets `Foreground` run its command in a named sandbox, or attach to a job there, as if that were a local process."""

import os
import select
import signal
import termios
import threading
import tty
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from sandbox.backends.base import ExecSpec, Instance, ProcessHandle
from sandbox.egress.approvals import Ask
from sandbox.runtime import protocol
from sandbox.runtime.capture import cut_mark
from sandbox.runtime.client import Connection
from sandbox.runtime.protocol import NOTICE, STDOUT, TERMINAL, Message
from sandbox.runtime.screen_modes import ScreenModes
from sandbox.util.eventloop import EventLoop
from sandbox.util.text import formatted

DETACH_KEY = b"\x1c"  # Ctrl-\
_ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_STUCK_SECONDS = 1


class JoinedRun(Instance):
    """Implements CommandHost. `request` is the `spawn` or `attach` message, apart from what `Foreground` decides."""

    timeout = None  # The owner enforces it.

    def __init__(
        self, connection: Connection, cwd: str, request: Message, ask: Ask | None, quiet: bool
    ) -> None:
        self.connection, self.cwd, self.request, self.quiet = connection, Path(cwd), request, quiet
        self.instance: Instance = self
        self.failure: str | None = None
        self.on_failure: Callable[[], object] = lambda: None
        self.exit = Message()  # It stays empty if the user has left the job running.
        self._ask = ask

    def open(self, loop: EventLoop, single_command: ExecSpec | None = None) -> None:
        self.loop = loop
        if ask := self._ask:
            self.connection.answer_with(lambda *question: loop.soon(partial(ask, *question)))

    def spawn(self, command: ExecSpec) -> ProcessHandle:
        self.process = _JoinedProcess(self, command)
        return self.process

    def freeze(self) -> Callable[[], None]:
        """Only this command: others are using the sandbox. `Foreground` sends it SIGCONT afterwards."""
        self.process.signal(signal.SIGSTOP, group=True)
        return lambda: None

    def close(self, **outcome: object) -> None:
        """The sandbox goes on."""


class _JoinedProcess(ProcessHandle):
    """The connection's thread writes the output, so a slow reader slows the command down."""

    def __init__(self, run: JoinedRun, command: ExecSpec) -> None:
        self._run, self._loop, self._connection = run, run.loop, run.connection
        self._is_attached = run.request["op"] == "attach"
        _, stdout, stderr = command.stdio
        sinks = (stdout, stderr, stdout if self._is_attached else command.terminal)
        self._sinks = [None if fd is None else os.dup(fd) for fd in sinks]  # By stream.
        self._terminal, self._stdin = command.terminal, command.stdio[0]
        self._wake_read, self._wake_write = os.pipe()
        self._code: int | None = None
        self._is_writing, self._writes, self._modes = False, 0, ScreenModes()
        self.number, self._started, self._error = 0, threading.Event(), Message()
        fields = dict(run.request) | ({} if self._is_attached else self._spawn_fields(command))
        stdin = self._stdin if fields.get("stdin") == "descriptor" else None
        self._connection.request(fields.pop("op"), self._receive, stdin, **fields)
        self._started.wait()
        if self._error:
            raise protocol.to_error(self._error)
        if self._stdin is not None and stdin is None:
            self._watch_input()
        if self._is_attached:
            self.resized()

    def fileno(self) -> int:
        return self._wake_read

    def poll(self) -> int | None:
        self.stopped = b"Z" in os.read(self._wake_read, 64)
        return self._code

    def signal(self, number: int, *, group: bool = False) -> None:
        if not self._is_attached or number == signal.SIGCONT:
            self._connection.tell("signal", job=self.number, number=int(number), group=group)
        if number in _ENDING_SIGNALS and self._is_attached:
            self._finish(-number)
        elif number in _ENDING_SIGNALS:
            self._loop.later(_STUCK_SECONDS, partial(self._leave_if_stuck, number, self._writes))

    def kill(self) -> None:
        """Leaving kills the command, unless it is a detached one."""
        self._finish(-signal.SIGKILL)

    def resized(self) -> None:
        if self._terminal is not None and all(size := termios.tcgetwinsize(self._terminal)):
            self._connection.tell("resize", job=self.number, rows=size[0], columns=size[1])

    def restore_screen(self) -> None:
        """For a full-screen program that had no chance to do that itself."""
        if (terminal := next(filter(os.isatty, (1, 2)), None)) is not None:
            with suppress(OSError):
                os.write(terminal, self._modes.reset())

    def _spawn_fields(self, command: ExecSpec) -> Message:
        kinds = [
            "null" if fd is None else "terminal" if fd == command.terminal else "pipe" for fd in command.stdio
        ]
        fields: Message = {
            "argv": command.argv,
            "cwd": command.cwd,
            # The pipe itself is passed on, so that no more of our stdin is consumed than the command reads.
            "stdin": {"null": "data", "pipe": "descriptor"}.get(kinds[0], kinds[0]),
            "stdout": kinds[1],
            "stderr": "stdout" if kinds[2] == "pipe" and command.stdio[1] == command.stdio[2] else kinds[2],
            "for_user": True,
        }
        if command.terminal is not None:
            *flags, keys = termios.tcgetattr(command.terminal)
            fields["modes"] = [*flags, [key if isinstance(key, int) else ord(key) for key in keys]]
            fields["size"] = termios.tcgetwinsize(command.terminal)
        return fields

    def _receive(self, message: Message) -> None:
        match message["op"]:
            case "started":
                self.number = message["job"]
                self._prepare_terminal(message["terminal"])
                self._started.set()
            case "error" if not self._started.is_set():
                self._error = message
                self._started.set()
            case _ if self._code is not None:
                pass
            case "output" if message["stream"] == NOTICE:
                self._notify(message["data"])
            case "output":
                self._modes.follow(message["data"] if message["stream"] == TERMINAL else b"")
                self._write(message["stream"], message["data"])
            case "cut":
                self._write(STDOUT, cut_mark(message["bytes"]))
            case "stopped":
                if self._is_attached:  # Ctrl-Z suspends only this viewer. No shell would resume the job.
                    self.signal(signal.SIGCONT, group=True)
                os.write(self._wake_write, b"Z")
            case "exit" | "error":
                self._on_exit(message)

    def _prepare_terminal(self, job_has_terminal: bool) -> None:
        """Ours only passes bytes on, unless the job has pipes and so needs ours to echo and to edit lines."""
        if self._terminal is None:
            return
        if job_has_terminal:
            tty.setraw(self._terminal, termios.TCSANOW)
            return
        modes = termios.tcgetattr(self._terminal)
        modes[tty.LFLAG] &= ~termios.ISIG
        modes[tty.CC][termios.VEOL] = DETACH_KEY
        termios.tcsetattr(self._terminal, termios.TCSANOW, modes)

    def _write(self, stream: int, data: bytes) -> None:
        if (sink := self._sinks[stream]) is None:
            return
        self._is_writing, unsent = True, memoryview(data)
        try:
            while unsent:
                try:
                    unsent = unsent[os.write(sink, unsent) :]
                except BlockingIOError:
                    select.select([], [sink], [])
        except OSError:
            self._sinks[stream] = None
            if self._is_attached:
                self._finish(-signal.SIGPIPE)
            else:
                self._connection.tell("close_output", job=self.number, stream=stream)
        self._is_writing, self._writes = False, self._writes + 1

    def _notify(self, data: bytes) -> None:
        for text in () if self._run.quiet else data.decode(errors="replace").split("\0")[:-1]:
            line = formatted(text) + "\n"
            with suppress(OSError):
                if os.isatty(2) and self._terminal is not None:  # In order with the command's output.
                    os.write(self._terminal, f"\r{line}".replace("\n", "\r\n").encode())
                else:
                    os.write(2, line.encode())

    def _on_exit(self, message: Message) -> None:
        run = self._run
        run.exit, self.timed_out = message, message.get("timed_out", False)
        run.failure = message.get("text") or message.get("failure")
        if message.get("stopped") and not run.failure:
            run.failure = f"sandbox {self._connection.greeting['name']} was stopped"
        for sink in self._sinks:
            if sink is not None:
                os.close(sink)
        self._finish(message.get("code", -signal.SIGKILL))

    def _finish(self, code: int) -> None:
        if self._code is None:
            self._code = code
            os.write(self._wake_write, b".")

    def _leave_if_stuck(self, number: int, writes: int) -> None:
        """The news of the command's end would wait behind output that nothing reads."""
        if self._is_writing and self._writes == writes:
            self._finish(-number)

    def _watch_input(self) -> None:
        if self._stdin is not None and self._code is None:
            self._loop.on_readable(self._stdin, partial(self._on_input, self._stdin))

    def _on_input(self, source: int) -> None:
        self._loop.forget(source)
        data = os.read(source, 1 << 16)
        is_leaving = self._is_attached and source == self._terminal and DETACH_KEY in data
        if data := data.partition(DETACH_KEY)[0] if is_leaving else data:
            resume = partial(self._loop.soon, self._watch_input)
            self._connection.request("write", lambda _: resume(), job=self.number, data=data)
        if is_leaving:
            self._finish(0)
