"""The process that the user's shell knows about: this one, or the client of a warm parent."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from sandbox.util.signals import FORWARDED, stop_like_ctrl_z


class JobControl:
    @contextmanager
    def signals(self) -> Iterator[int]:
        """A descriptor that gives a byte for each signal, and ends if the caller is killed."""
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        wanted = [
            number for number in FORWARDED if signal.getsignal(number) != signal.SIG_IGN
        ]  # As under nohup.
        before = {number: signal.signal(number, lambda *_: None) for number in wanted}
        signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
        try:
            yield reading
        finally:
            signal.set_wakeup_fd(-1)
            for number, handler in before.items():
                signal.signal(number, handler)
            os.close(reading)
            os.close(writing)

    @property
    def group(self) -> int:
        return os.getpgrp()

    def in_foreground(self, terminal: int) -> bool:
        try:
            return os.tcgetpgrp(terminal) == self.group
        except OSError:  # It is not our controlling terminal, so job control does not apply.
            return True

    def open_terminal(self) -> int | None:
        try:
            return os.open("/dev/tty", os.O_RDWR)
        except OSError:
            return None

    def suspend(self) -> None:
        """A SIGCONT follows in any case."""
        stop_like_ctrl_z()
