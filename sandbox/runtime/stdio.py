"""Relays the command's standard streams through pipes.

The command never gets the descriptor of a regular file. Through /proc/self/fd it could reopen that file in
any mode: overwrite its input, say, or read a log that it was only meant to append to.
"""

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

_PAGE_BYTES, _LARGE_PIPE_BYTES = 4096, 1 << 18
_SPLICE_F_NONBLOCK = 2


def is_null(descriptor: int) -> bool:
    status = os.fstat(descriptor)
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == os.stat(os.devnull).st_rdev


class InputPipe:
    """Relays our stdin to `guest_fd`, and where possible consumes no more of it than the command reads.

    So `while read line; do sandbox exec ...; done < list` sees every line. A regular file is rewound by the
    unread amount. A pipe's first page is copied with tee(2), which does not consume it.
    """

    def __init__(self, loop: EventLoop) -> None:
        self._loop, self._mode = loop, os.fstat(0).st_mode
        self.guest_fd, host_fd = os.pipe()
        self._host_fd: int | None = host_fd
        self._relay: Relay | None = None
        self._peeked = 0  # Bytes that were copied to the command, and are still in our stdin.
        os.set_blocking(host_fd, False)

    def start(self) -> None:
        if sys.platform == "linux" and stat.S_ISFIFO(self._mode):
            # A pipe of one page is writable again only when it has been emptied.
            fcntl.fcntl(self.guest_fd, fcntl.F_SETPIPE_SZ, _PAGE_BYTES)
            self._loop.on_readable(0, self._peek)
        else:
            self._start_relay()

    def close(self) -> None:
        self._loop.forget(0)
        unread = int.from_bytes(fcntl.ioctl(self.guest_fd, termios.FIONREAD, bytes(4)), sys.byteorder)
        if self._relay:
            self._relay.stop()
            if stat.S_ISREG(self._mode):
                with suppress(OSError):
                    os.lseek(0, -min(unread + len(self._relay.pending), self._relayed), os.SEEK_CUR)
        self._consume(self._peeked - unread)
        self._close_host_fd()
        os.close(self.guest_fd)

    def _peek(self) -> None:
        self._loop.forget(0)
        self._peeked = max(
            0, ctypes.CDLL(None).tee(0, self._host_fd, ctypes.c_size_t(_PAGE_BYTES), _SPLICE_F_NONBLOCK)
        )
        if self._peeked and self._host_fd is not None:
            self._loop.on_writable(self._host_fd, self._start_relay)
        else:
            self._start_relay()

    def _start_relay(self) -> None:
        assert self._host_fd is not None
        self._loop.forget(self._host_fd)
        self._consume(self._peeked)
        if sys.platform == "linux":
            with suppress(OSError):
                fcntl.fcntl(self._host_fd, fcntl.F_SETPIPE_SZ, _LARGE_PIPE_BYTES)
        self._relayed = 0
        self._relay = Relay(self._loop, 0, self._host_fd, self._close_host_fd, self._count)

    def _count(self, data: bytes) -> None:
        self._relayed += len(data)

    def _consume(self, count: int) -> None:
        self._peeked = 0
        if count > 0 and int.from_bytes(fcntl.ioctl(0, termios.FIONREAD, bytes(4)), sys.byteorder):
            os.read(0, count)

    def _close_host_fd(self) -> None:
        if self._host_fd is not None:
            self._loop.forget(self._host_fd)
            os.close(self._host_fd)
            self._host_fd = None


class OutputPipe:
    """Relays what the command writes to `guest_fd` to `sink`, one of our descriptors."""

    def __init__(self, loop: EventLoop, sink: int, on_data: Callable[[bytes], object]) -> None:
        self._host_fd, self.guest_fd = os.pipe()
        os.set_blocking(self._host_fd, False)
        # Closing our end passes a broken pipe on to the command.
        self.relay = Relay(loop, self._host_fd, sink, self._close_host_fd, on_data)

    def start(self) -> None:
        """Close our copy of the write end, once the command has its own."""
        os.close(self.guest_fd)
        self.guest_fd = -1

    def close(self) -> None:
        self.relay.drain()
        self.relay.stop()
        self._close_host_fd()
        if self.guest_fd >= 0:
            self.start()

    def _close_host_fd(self) -> None:
        if self._host_fd >= 0:
            os.close(self._host_fd)
            self._host_fd = -1
