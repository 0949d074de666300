"""Inside gVisor: a pipe of gVisor's own for a command's output, which a worker relays to the host's.

On a pipe of the host, gVisor ends a blocking write as soon as the pipe is full, and sends no SIGPIPE. A program that
does not check the count would lose the rest of its output.
"""

import os
import select

_CHUNK_BYTES, _LARGEST_PIPE_BYTES = 1 << 16, 1 << 20


def _open_pipe() -> tuple[int, int]:
    """One that every user can open as /dev/stdout. gVisor cannot change the mode of a pipe with no name."""
    path = f"/dev/shm/.{os.urandom(16).hex()}"
    try:
        os.mkfifo(path, 0o600)
    except OSError:
        return os.pipe()
    ends = (
        os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW),
        os.open(path, os.O_WRONLY | os.O_NOFOLLOW),
    )
    os.unlink(path)
    os.fchmod(ends[1], 0o666)
    return ends


class Output:
    """The command writes to `write_end`, which the caller closes. Call `step` whenever `poller` wakes."""

    def __init__(self, host: int, poller: "select.poll", for_any_user: bool) -> None:
        self._source, self.write_end = _open_pipe() if for_any_user else os.pipe()
        self._host, self._poller = os.dup(host), poller
        self._pending = b""
        self.is_open, self.owed = True, 0
        for descriptor in (self._source, self._host):
            os.set_blocking(descriptor, False)
        self._watch()

    def step(self, woken: int) -> None:
        if not self.is_open or woken not in (self._source, self._host):
            return
        if not self._pending and woken == self._source:
            try:
                self._pending = os.read(self._source, _CHUNK_BYTES)
            except BlockingIOError:
                return
        self._write() if self._pending else self.close()  # Otherwise the last writer or reader has gone.

    def command_ended(self) -> None:
        """From now on, `owed` counts the bytes that the command wrote and the host does not have yet."""
        if self.is_open:
            try:  # noqa: SIM105
                self._pending += os.read(self._source, _LARGEST_PIPE_BYTES)
            except BlockingIOError:
                pass
            self.owed = len(self._pending)
            if self._pending:
                self._write()

    def close(self) -> None:
        for descriptor in (self._source, self._host) if self.is_open else ():
            self._poller.register(descriptor)
            self._poller.unregister(descriptor)
            os.close(descriptor)
        self.is_open, self.owed = False, 0

    def _write(self) -> None:
        try:
            written = os.write(self._host, self._pending)
        except BlockingIOError:
            written = 0
        except OSError:
            return self.close()
        self._pending, self.owed = self._pending[written:], max(0, self.owed - written)
        return self._watch()

    def _watch(self) -> None:
        """`poll` reports a closed pipe even if no event is asked for."""
        self._poller.register(self._host, select.POLLOUT * bool(self._pending))
        self._poller.register(self._source, select.POLLIN)
        if self._pending:
            self._poller.unregister(self._source)
