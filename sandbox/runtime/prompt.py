"""The `--ask` prompt: asks the user on the terminal whether to allow a host that no rule matches."""

import os
import termios
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from sandbox.egress.approvals import Answer
from sandbox.policy.hostnames import join_authority
from sandbox.runtime.job_control import JobControl
from sandbox.util.eventloop import EventLoop
from sandbox.util.text import printable

# An answer must be a whole line. With an escape sequence a command can make the terminal send characters
# (terminal escape injection), so one key is no proof that the user answered.
_ANSWERS: dict[str, Answer] = {
    **dict.fromkeys(("o", "once", "y", "yes"), "once"),
    **dict.fromkeys(("r", "run", "this run", "t"), "run"),
    **dict.fromkeys(("a", "always"), "always"),
    **dict.fromkeys(("n", "no", ""), "no"),
}


class HostPrompt:
    """Asks one question at a time. With no terminal, or in a background job, the answer is no."""

    def __init__(self, loop: EventLoop, job_control: JobControl) -> None:
        self._loop, self._job_control = loop, job_control
        self._terminal = job_control.open_terminal()
        self._questions = deque[tuple[str, Callable[[Answer], None]]]()
        # While paused, the command can neither overwrite the question nor read the answer.
        self.pause_command_io: Callable[[bool], object] = lambda _: None

    @property
    def busy(self) -> bool:
        return bool(self._questions)

    def ask(self, host: str, port: int, reply: Callable[[Answer], None]) -> None:
        if self._terminal is None or not self._job_control.in_foreground(self._terminal):
            reply("no")
            return
        self._questions.append((join_authority(host, port), reply))
        if len(self._questions) == 1:
            self.pause_command_io(True)
            self._show(self._terminal)

    def close(self) -> None:
        if self._terminal is not None:
            self._loop.forget(self._terminal)
            os.close(self._terminal)
            self._terminal = None

    def _show(self, terminal: int) -> None:
        question = (
            f"\r\nsandbox: allow {printable(self._questions[0][0])}? [o]nce / this [r]un / [a]lways / [N]o: "
        )
        with suppress(OSError, termios.error):
            # Earlier input was typed for the command, or injected by it, and must not count as the answer.
            termios.tcflush(terminal, termios.TCIFLUSH)
            os.write(terminal, question.encode())
        self._loop.on_readable(terminal, lambda: self._read(terminal))

    def _read(self, terminal: int) -> None:
        self._loop.forget(terminal)
        try:
            line = os.read(terminal, 4096).decode(errors="replace").strip().lower()
        except OSError:
            line = ""
        if line in _ANSWERS:
            self._questions.popleft()[1](_ANSWERS[line])
        if self._questions:
            self._show(terminal)
        else:
            self.pause_command_io(False)
