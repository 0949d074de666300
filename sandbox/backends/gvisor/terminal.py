"""Inside gVisor: a terminal of gVisor's own, which a worker relays to the host's.

gVisor takes a terminal of the host for a plain stream, with no modes, size or job control.
"""

import _signal  # type: ignore[import-not-found,unused-ignore]
import _struct  # type: ignore[import-not-found,unused-ignore]
import os
import select

from sandbox.backends.gvisor.privileges import call

TCGETS, TCSETS, TIOCSWINSZ = 0x5401, 0x5402, 0x5414
TERMIOS_BYTES = 36
_SIGNAL_KEYS = {17: _signal.SIGINT, 18: _signal.SIGQUIT, 27: _signal.SIGTSTP}  # By their places in termios.
_ISIG = 1
_CHUNK_BYTES = 4096
_MAX_LAST_CHUNKS = 256  # A process in the background may never stop writing.


class Terminal:
    """`state` is the host terminal's size, and then its modes. Call `step` whenever `poller` wakes."""

    def __init__(self, host: int, state: bytes, poller: "select.poll") -> None:
        self._master, self.slave = os.openpty()
        self._host, self._poller = os.dup(host), poller
        call("ioctl", self._master, TIOCSWINSZ, state[:8])
        call("ioctl", self.slave, TCSETS, state[8:])
        self._other = {self._master: self._host, self._host: self._master}
        self._pending = dict.fromkeys(self._other, b"")  # By the descriptor that it was read from.
        for descriptor in self._other:
            os.set_blocking(descriptor, False)
            poller.register(descriptor, select.POLLIN)

    def step(self, woken: int) -> None:
        if woken not in self._other:
            return
        for source in self._other:
            self._copy(source)
        for source, sink in self._other.items():
            events = select.POLLIN * (not self._pending[source]) | select.POLLOUT * bool(self._pending[sink])
            self._poller.modify(source, events)

    def resize(self, rows: int, columns: int) -> None:
        call("ioctl", self._master, TIOCSWINSZ, _struct.pack("4H", rows, columns, 0, 0))
        self._signal(_signal.SIGWINCH)  # gVisor does not send it.

    def close(self) -> None:
        """Pass the last output on."""
        os.set_blocking(self._host, True)
        for _ in range(_MAX_LAST_CHUNKS):
            if not self._copy(self._master):
                break
        for descriptor in self._other:
            self._poller.unregister(descriptor)
        for descriptor in (self._master, self.slave, self._host):
            os.close(descriptor)

    def _copy(self, source: int) -> bool:
        try:
            data = self._pending[source] = self._pending[source] or os.read(source, _CHUNK_BYTES)
            written = self._type(data) if source == self._host else os.write(self._host, data)
            self._pending[source] = data[written:]
        except BlockingIOError:
            return False
        return bool(data)

    def _type(self, keys: bytes) -> int:
        """gVisor makes a signal of Ctrl-C and its like even in raw mode, and then passes the key on as well."""
        modes = bytes(TERMIOS_BYTES)  # A new object, for the call to fill.
        call("ioctl", self.slave, TCGETS, modes)
        signals = {modes[place]: number for place, number in _SIGNAL_KEYS.items()}
        if plain := next((count for count, key in enumerate(keys) if key in signals), len(keys)):
            return os.write(self._master, keys[:plain])
        if not keys:
            return 0
        if keys[0] and _struct.unpack_from("4I", modes)[3] & _ISIG:
            self._signal(signals[keys[0]])
            return 1
        without = bytes(keys[0] ^ 1 if place in _SIGNAL_KEYS else byte for place, byte in enumerate(modes))
        call("ioctl", self.slave, TCSETS, without)
        try:
            return os.write(self._master, keys[:1])
        finally:
            call("ioctl", self.slave, TCSETS, modes)

    def _signal(self, number: int) -> None:
        try:  # noqa: SIM105
            os.killpg(os.tcgetpgrp(self.slave), number)
        except OSError:
            pass
