"""The command's standard streams. It gets pipes of ours, since /proc/self/fd would reopen a file in any mode."""

import ctypes
import fcntl
import os
import stat
import sys
import termios
from collections.abc import Callable
from contextlib import suppress

from sandbox.runtime.relay import Relay
from sandbox.util.eventloop import EventLoop

_PAGE, _ROOMY = 4096, 1 << 18
_SPLICE_F_NONBLOCK = 2


def is_null(descriptor: int) -> bool:
    status = os.fstat(descriptor)
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == os.stat(os.devnull).st_rdev


class InputPipe:
    """Feeds our stdin to `theirs`, and takes no more of it than the command reads, where that can be done.

    So `while read line; do sandbox exec ...; done < list` sees every line.
    """

    def __init__(self, loop: EventLoop) -> None:
        self._loop, self._mode = loop, os.fstat(0).st_mode
        self.theirs, ours = os.pipe()
        self._ours: int | None = ours
        self._relay: Relay | None = None
        self._lent = 0  # Bytes that the command has been shown, and that are still in our stdin.
        os.set_blocking(ours, False)

    def start(self) -> None:
        if sys.platform == "linux" and stat.S_ISFIFO(self._mode):
            # A pipe of one page is writable again only when it has been emptied.
            fcntl.fcntl(self.theirs, fcntl.F_SETPIPE_SZ, _PAGE)
            self._loop.on_readable(0, self._lend)
        else:
            self._carry()

    def close(self) -> None:
        self._loop.forget(0)
        unread = int.from_bytes(fcntl.ioctl(self.theirs, termios.FIONREAD, bytes(4)), sys.byteorder)
        if self._relay:
            self._relay.stop()
            if stat.S_ISREG(self._mode):
                with suppress(OSError):
                    os.lseek(0, -min(unread + len(self._relay.pending), self._carried), os.SEEK_CUR)
        self._settle(self._lent - unread)
        self._shut()
        os.close(self.theirs)

    def _lend(self) -> None:
        self._loop.forget(0)
        self._lent = max(0, ctypes.CDLL(None).tee(0, self._ours, ctypes.c_size_t(_PAGE), _SPLICE_F_NONBLOCK))
        if self._lent and self._ours is not None:
            self._loop.on_writable(self._ours, self._carry)
        else:
            self._carry()

    def _carry(self) -> None:
        assert self._ours is not None
        self._loop.forget(self._ours)
        self._settle(self._lent)
        if sys.platform == "linux":
            with suppress(OSError):
                fcntl.fcntl(self._ours, fcntl.F_SETPIPE_SZ, _ROOMY)
        self._carried = 0
        self._relay = Relay(self._loop, 0, self._ours, self._shut, self._count)

    def _count(self, data: bytes) -> None:
        self._carried += len(data)

    def _settle(self, taken: int) -> None:
        self._lent = 0
        if taken > 0 and int.from_bytes(fcntl.ioctl(0, termios.FIONREAD, bytes(4)), sys.byteorder):
            os.read(0, taken)

    def _shut(self) -> None:
        if self._ours is not None:
            self._loop.forget(self._ours)
            os.close(self._ours)
            self._ours = None


class OutputPipe:
    """Carries what is written to `theirs` to one of our descriptors."""

    def __init__(self, loop: EventLoop, sink: int, tap: Callable[[bytes], object]) -> None:
        self._ours, self.theirs = os.pipe()
        os.set_blocking(self._ours, False)
        # Closing our end passes a broken pipe on to the command.
        self.relay = Relay(loop, self._ours, sink, self._shut, tap)

    def start(self) -> None:
        os.close(self.theirs)
        self.theirs = -1

    def close(self) -> None:
        self.relay.drain()
        self.relay.stop()
        self._shut()
        if self.theirs >= 0:
            self.start()

    def _shut(self) -> None:
        if self._ours >= 0:
            os.close(self._ours)
            self._ours = -1
