"""Asking on the terminal about unlisted hosts, one at a time."""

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

# An answer is a whole line. A single key could be one that the command made the terminal send.
_ANSWERS: dict[str, Answer] = {
    **dict.fromkeys(("o", "once", "y", "yes"), "once"),
    **dict.fromkeys(("r", "run", "this run", "t"), "run"),
    **dict.fromkeys(("a", "always"), "always"),
    **dict.fromkeys(("n", "no", ""), "no"),
}


class HostPrompt:
    def __init__(self, loop: EventLoop, caller: JobControl) -> None:
        self._loop, self._caller = loop, caller
        self._terminal = caller.open_terminal()
        self._waiting = deque[tuple[str, Callable[[Answer], None]]]()
        self.hush: Callable[[bool], object] = lambda _: (
            None
        )  # Keeps the command from writing over a question.

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def ask(self, host: str, port: int, reply: Callable[[Answer], None]) -> None:
        if self._terminal is None or not self._caller.in_foreground(self._terminal):
            reply("no")
            return
        self._waiting.append((join_authority(host, port), reply))
        if len(self._waiting) == 1:
            self.hush(True)
            self._show(self._terminal)

    def close(self) -> None:
        if self._terminal is not None:
            self._loop.forget(self._terminal)
            os.close(self._terminal)
            self._terminal = None

    def _show(self, terminal: int) -> None:
        question = (
            f"\r\nsandbox: allow {printable(self._waiting[0][0])}? [o]nce / this [r]un / [a]lways / [N]o: "
        )
        with suppress(OSError, termios.error):
            termios.tcflush(terminal, termios.TCIFLUSH)  # What was typed before was meant for the command.
            os.write(terminal, question.encode())
        self._loop.on_readable(terminal, lambda: self._read(terminal))

    def _read(self, terminal: int) -> None:
        self._loop.forget(terminal)
        try:
            line = os.read(terminal, 4096).decode(errors="replace").strip().lower()
        except OSError:
            line = ""
        if line in _ANSWERS:
            self._waiting.popleft()[1](_ANSWERS[line])
        if self._waiting:
            self._show(terminal)
        else:
            self.hush(False)
