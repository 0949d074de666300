"""Signals, foreground state and suspension of the process that the user's shell started."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from sandbox.util.signals import FORWARDED, stop_like_ctrl_z


class JobControl:
    """For a cold start, where that process is this one. The fork server's worker has a subclass for its client."""

    @contextmanager
    def signals(self) -> Iterator[int]:
        """Yield a descriptor that delivers a byte for each signal. End of file means that the process was killed."""
        read_fd, write_fd = os.pipe()
        os.set_blocking(write_fd, False)
        # An ignored signal stays ignored, as `nohup` expects.
        handled = [number for number in FORWARDED if signal.getsignal(number) != signal.SIG_IGN]
        previous = {number: signal.signal(number, lambda *_: None) for number in handled}
        signal.set_wakeup_fd(write_fd, warn_on_full_buffer=False)
        try:
            yield read_fd
        finally:
            signal.set_wakeup_fd(-1)
            for number, handler in previous.items():
                signal.signal(number, handler)
            os.close(read_fd)
            os.close(write_fd)

    @property
    def process_group(self) -> int:
        return os.getpgrp()

    def in_foreground(self, terminal: int) -> bool:
        try:
            return os.tcgetpgrp(terminal) == self.process_group
        except OSError:  # It is not our controlling terminal, so job control does not apply.
            return True

    def open_terminal(self) -> int | None:
        """The controlling terminal, if there is one."""
        try:
            return os.open("/dev/tty", os.O_RDWR)
        except OSError:
            return None

    def suspend(self) -> None:
        """Stop the process as Ctrl-Z does. A SIGCONT always follows, even if it could not be stopped."""
        stop_like_ctrl_z()
