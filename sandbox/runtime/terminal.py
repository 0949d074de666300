"""Joining the user's terminal to the sandbox's own, so that the sandbox never holds the user's."""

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

_RECHECK = 0.2  # Seconds between looks at whether the keyboard has become ours.


class Terminal:
    def __init__(
        self, loop: EventLoop, caller: JobControl, pair: tuple[int, int], tap: Callable[[bytes], object]
    ) -> None:
        self._loop, self._caller = loop, caller
        self._master, self.slave = pair
        self._outer = next(each for each in (1, 2, 0) if os.isatty(each))
        # In `sandbox exec -- make | less` the keyboard is shared, so its mode is left alone.
        self._interactive = os.isatty(0) and os.isatty(1)
        self._saved: list[Any] | None = None
        self._unsent = b""
        self._cancel: Callable[[], object] = lambda: None
        self.last_key = float("-inf")
        modes = termios.tcgetattr(self._outer)
        if not self._interactive:  # The user's terminal does the echoing and the line ends.
            modes[tty.OFLAG] &= ~termios.OPOST
            modes[tty.LFLAG] = modes[tty.LFLAG] & ~termios.ECHO | termios.ICANON
        termios.tcsetattr(self.slave, termios.TCSANOW, modes)
        self._end_of_file: bytes = modes[tty.CC][termios.VEOF]
        os.set_blocking(self._master, False)
        self._output = Relay(loop, self._master, self._outer, lambda: None, tap)

    def take(self) -> None:
        """Begin, or go on after `release`."""
        self._cancel()
        self._output.resume()
        self.resize()
        if not os.isatty(0):
            return
        with suppress(termios.error):
            if self._has_keyboard():
                if self._interactive and self._saved is None:
                    self._saved = termios.tcgetattr(0)
                    tty.setraw(0, termios.TCSANOW)  # The default would drop the keys that are already typed.
                self._loop.on_readable(0, self._typed)
            else:
                self._cancel = self._loop.later(_RECHECK, self.take)

    def release(self) -> None:
        self._cancel()
        self._output.pause()
        if os.isatty(0):
            self._loop.forget(0)
        if self._saved:
            with suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, self._saved)
            self._saved = None

    def flush(self) -> None:
        """Show what is left. Call this only when nothing inside is running."""
        self._output.drain()

    def resize(self) -> None:
        with suppress(OSError):
            fcntl.ioctl(
                self._master, termios.TIOCSWINSZ, fcntl.ioctl(self._outer, termios.TIOCGWINSZ, bytes(8))
            )

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self.release()
            self._output.stop()
            os.close(self._master)
            os.close(self.slave)

    def _has_keyboard(self) -> bool:
        if not self._caller.in_foreground(0):
            return False
        return self._interactive or bool(termios.tcgetattr(0)[tty.LFLAG] & termios.ICANON)

    def _typed(self) -> None:
        self._loop.forget(0)
        try:
            if not self._saved and not self._has_keyboard():
                self.take()
                return
            data = os.read(0, 4096)
        except BlockingIOError:
            data = None
        except (OSError, termios.error):
            return
        if data == b"" and (self._saved or not os.isatty(0)):  # It has been hung up.
            return
        self.last_key = time.monotonic()
        self._unsent += self._end_of_file if data == b"" else data or b""
        self._send()

    def _send(self) -> None:
        with suppress(BlockingIOError):
            self._unsent = self._unsent[os.write(self._master, self._unsent) :]
        if self._unsent:
            self._cancel = self._loop.later(0.005, self._send)
        else:
            self._loop.on_readable(0, self._typed)
