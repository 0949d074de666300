"""Relays between the user's terminal and the sandbox's own pseudo-terminal.

The sandbox never holds the user's terminal, so it cannot inject keystrokes (TIOCSTI) or change its modes.
"""

import fcntl
import os
import termios
import time
import tty
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sandbox.runtime.job_control import JobControl
from sandbox.runtime.relay import Relay
from sandbox.util.eventloop import EventLoop

_RECHECK_SECONDS = 0.2  # How often a background job checks whether it may read the keyboard.


class TerminalRelay:
    """Owns `pair`, the master and slave of the sandbox's terminal. `on_output` sees all that is written there."""

    def __init__(
        self,
        loop: EventLoop,
        job_control: JobControl,
        pair: tuple[int, int],
        on_output: Callable[[bytes], object],
    ) -> None:
        self._loop, self._job_control = loop, job_control
        self._master, self.slave = pair
        self._user_tty = next(fd for fd in (1, 2, 0) if os.isatty(fd))
        # In `sandbox exec -- make | less` the keyboard is shared, so its mode is left alone.
        self._interactive = os.isatty(0) and os.isatty(1)
        self._saved_modes: list[Any] | None = None
        self._unsent = b""
        self._cancel_timer: Callable[[], object] = lambda: None
        self.last_key_time = float("-inf")
        modes = termios.tcgetattr(self._user_tty)
        if not self._interactive:  # The user's terminal does the echoing and the line ends.
            modes[tty.OFLAG] &= ~termios.OPOST
            modes[tty.LFLAG] = modes[tty.LFLAG] & ~termios.ECHO | termios.ICANON
        termios.tcsetattr(self.slave, termios.TCSANOW, modes)
        self._end_of_file: bytes = modes[tty.CC][termios.VEOF]
        os.set_blocking(self._master, False)
        self._output = Relay(loop, self._master, self._user_tty, lambda: None, on_output)

    def attach(self) -> None:
        """Start relaying, or resume after `detach`. In interactive use this puts the user's terminal in raw mode."""
        self._cancel_timer()
        self._output.resume()
        self.resize()
        if not os.isatty(0):
            return
        with suppress(termios.error):
            if self._has_keyboard():
                if self._interactive and self._saved_modes is None:
                    self._saved_modes = termios.tcgetattr(0)
                    tty.setraw(0, termios.TCSANOW)  # The default would drop the keys that are already typed.
                self._loop.on_readable(0, self._on_input)
            else:
                self._cancel_timer = self._loop.later(_RECHECK_SECONDS, self.attach)

    def detach(self) -> None:
        """Pause relaying and restore the modes of the user's terminal."""
        self._cancel_timer()
        self._output.pause()
        if os.isatty(0):
            self._loop.forget(0)
        if self._saved_modes:
            with suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, self._saved_modes)
            self._saved_modes = None

    def flush(self) -> None:
        """Show the remaining output. Call this only when nothing inside is running, or it may never return."""
        self._output.drain()

    def resize(self) -> None:
        with suppress(OSError):
            fcntl.ioctl(
                self._master, termios.TIOCSWINSZ, fcntl.ioctl(self._user_tty, termios.TIOCGWINSZ, bytes(8))
            )

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self.detach()
            self._output.stop()
            os.close(self._master)
            os.close(self.slave)

    def _has_keyboard(self) -> bool:
        if not self._job_control.in_foreground(0):
            return False
        return self._interactive or bool(termios.tcgetattr(0)[tty.LFLAG] & termios.ICANON)

    def _on_input(self) -> None:
        self._loop.forget(0)
        try:
            if not self._saved_modes and not self._has_keyboard():
                self.attach()
                return
            data = os.read(0, 4096)
        except BlockingIOError:
            data = None
        except (OSError, termios.error):
            return
        if data == b"" and (self._saved_modes or not os.isatty(0)):  # The terminal has been hung up.
            return
        self.last_key_time = time.monotonic()
        self._unsent += self._end_of_file if data == b"" else data or b""
        self._send()

    def _send(self) -> None:
        with suppress(BlockingIOError):
            self._unsent = self._unsent[os.write(self._master, self._unsent) :]
        if self._unsent:
            self._cancel_timer = self._loop.later(0.005, self._send)
        else:
            self._loop.on_readable(0, self._on_input)
