"""One command in the owner: its pipes or terminal, its timeout, and the clients that read its output."""

import fcntl
import os
import signal
import struct
import termios
import time
import tty
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from sandbox.backends.base import ExecSpec, Instance, ProcessHandle
from sandbox.runtime.owner.output import RecentOutput
from sandbox.runtime.owner.peers import Peer
from sandbox.runtime.protocol import NOTICE, STDERR, STDOUT, TERMINAL, Message
from sandbox.util.eventloop import EventLoop

_CHUNK_BYTES = 1 << 17
_GRACE_SECONDS = 1.0  # Between SIGTERM and SIGKILL at the timeout.
_NOTICE_SECONDS, _MAX_NOTICES = 5, 8
Reader = tuple[Peer, int]  # With the id of its request.


@dataclass(frozen=True)
class JobRequest:
    """The fields of a `spawn` message."""

    argv: list[str]
    cwd: str
    env: dict[str, str] = field(default_factory=dict)
    timeout: float | None = None
    umask: int | None = None
    user: str | None = None
    # `data` is a pipe that gets the message's data and is closed. `descriptor` is a pipe that came with the message.
    stdin: Literal["data", "pipe", "terminal", "descriptor"] = "data"
    stdout: Literal["null", "pipe", "terminal"] = "pipe"
    stderr: Literal["null", "pipe", "terminal", "stdout"] = "pipe"
    size: tuple[int, int] = (24, 80)
    modes: list[Any] | None = None  # As from `termios.tcgetattr`, with numbers for the control characters.
    data: bytes = b""
    paths: list[int] = field(
        default_factory=list
    )  # Which words of argv are paths, for a backend without mounts.
    lasting: bool = False  # It goes on if its client leaves, and others may attach to it.
    for_user: bool = False  # A person ran it, who is to be told of refusals and warnings.
    logged: bool = True

    @property
    def has_terminal(self) -> bool:
        return "terminal" in (self.stdin, self.stdout, self.stderr)


class Job:
    """Any thread may call `launch`. All else happens in the event loop's."""

    handle: ProcessHandle

    def __init__(
        self, loop: EventLoop, number: int, request: JobRequest, starter: Reader, marker: str
    ) -> None:
        self.number, self.request, self.starter, self.marker = number, request, starter, marker
        self.code: int | None = None  # Negative for a signal.
        self.timed_out = False
        self.blocked_mark = 0
        self._loop, self._exit = loop, Message()
        self._output, self._offsets = RecentOutput(), dict[Reader, int]()
        self._streams: dict[int, int] = {}  # The stream of each descriptor that is still read.
        self._is_paused = False
        self._stdin: int | None = None
        self._terminal: int | None = None  # The slave, which keeps the terminal open while the command runs.
        self._writes = deque[tuple[memoryview | None, Callable[[bool], object]]]()
        self._notices: dict[str, float] = {}
        self._cancel_timer: Callable[[], object] = lambda: None

    def launch(self, instance: Instance, descriptor: int | None) -> None:
        """This takes over `descriptor`."""
        request = self.request
        with ExitStack() as guest_ends, ExitStack() as host_ends:

            def pipe(reader: ExitStack, writer: ExitStack) -> tuple[int, int]:
                read_fd, write_fd = os.pipe()
                reader.callback(os.close, read_fd)
                writer.callback(os.close, write_fd)
                return read_fd, write_fd

            def output(kind: str, stream: int) -> int | None:
                if kind != "pipe":
                    return self._terminal if kind == "terminal" else None
                read_fd, write_fd = pipe(host_ends, guest_ends)
                self._streams[read_fd] = stream
                return write_fd

            if (stdin := descriptor) is not None:
                guest_ends.callback(os.close, stdin)
            elif request.stdin == "pipe" or request.data:
                stdin, self._stdin = pipe(guest_ends, host_ends)
            if request.has_terminal:
                master, self._terminal = instance.open_terminal()
                host_ends.callback(os.close, master)
                host_ends.callback(os.close, self._terminal)
                self._streams[master] = TERMINAL
                if request.modes:
                    termios.tcsetattr(self._terminal, termios.TCSANOW, request.modes)
                self._set_size(*request.size)
                if request.stdin == "terminal":
                    stdin, self._stdin = self._terminal, os.dup(master)
                    host_ends.callback(os.close, self._stdin)
            stdout = output(request.stdout, STDOUT)
            stderr = stdout if request.stderr == "stdout" else output(request.stderr, STDERR)
            argv = tuple(
                instance.to_guest_path(word) if index in request.paths else word
                for index, word in enumerate(request.argv)
            )
            self.handle = instance.spawn(
                ExecSpec(
                    argv,
                    (stdin, stdout, stderr),
                    request.cwd,
                    request.env,
                    self._terminal,
                    self.marker,
                    request.umask,
                    request.user,
                )
            )
            host_ends.pop_all()

    def begin(self, timeout: float | None, on_event: Callable[[], object]) -> None:
        """`on_event` is called when `handle.poll` has something to report."""
        for descriptor in (*self._streams, *([] if self._stdin is None else [self._stdin])):
            os.set_blocking(descriptor, False)
        self._watch_output()
        self._loop.on_readable(self.handle.fileno(), on_event)
        if timeout is not None:
            self._cancel_timer = self._loop.later(timeout, self._time_out)
        if self.request.data:
            self.write(self.request.data, bool)
            self.write(None, bool)
        self.request = replace(self.request, data=b"")

    # Output.

    def add_reader(self, reader: Reader) -> None:
        self._offsets[reader] = 0
        self.pump()

    def remove_readers(self, peer: Peer) -> None:
        self._offsets = {reader: offset for reader, offset in self._offsets.items() if reader[0] is not peer}
        self.pump()

    @property
    def has_readers(self) -> bool:
        return bool(self._offsets)

    def tell_readers(self, message: Message) -> None:
        for peer, request_id in self._offsets:
            peer.send(message | {"id": request_id})

    def pump(self) -> None:
        """The command waits for the client that started it. Any other reader that falls behind misses some output."""
        for reader, offset in list(self._offsets.items()):
            peer, request_id = reader
            if peer.is_congested and reader != self.starter and not self._exit:
                continue
            if offset < self._output.start:
                peer.send({"op": "cut", "id": request_id, "bytes": self._output.start - offset})
            for stream, data in self._output.since(offset):
                peer.send({"op": "output", "id": request_id, "stream": stream, "data": data})
            self._offsets[reader] = self._output.end
        if self._exit:
            self.tell_readers(self._exit)
            self._offsets.clear()
        if self._is_paused != (self.starter in self._offsets and self.starter[0].is_congested):
            self._is_paused = not self._is_paused
            self._watch_output()

    def notify(self, text: str) -> None:
        """A command that retries must not flood its terminal."""
        now = time.monotonic()
        self._notices = {old: at for old, at in self._notices.items() if at > now - _NOTICE_SECONDS}
        if text not in self._notices and len(self._notices) < _MAX_NOTICES:
            self._notices[text] = now
            self._output.add(NOTICE, text.encode(errors="replace") + b"\0")
            self.pump()

    def close_output(self, stream: int) -> None:
        """The command's next write there fails, as in a broken pipe."""
        for descriptor in [fd for fd in self._streams if self._streams[fd] == stream != TERMINAL]:
            self._close_output(descriptor)

    def _watch_output(self) -> None:
        for descriptor in self._streams:
            if self._is_paused:
                self._loop.forget(descriptor)
            else:
                self._loop.on_readable(descriptor, partial(self._read, descriptor))

    def _read(self, descriptor: int) -> int:
        try:
            data = os.read(descriptor, _CHUNK_BYTES)
        except BlockingIOError:
            return 0
        except OSError:  # A terminal that nothing has open any more.
            data = b""
        if not data:
            self._close_output(descriptor)
        elif not self._exit:
            # Later output comes from background processes. It is read and dropped, so that they neither block
            # nor get SIGPIPE.
            self._output.add(self._streams[descriptor], data)
            self.pump()
        return len(data)

    def _close_output(self, descriptor: int) -> None:
        self._loop.forget(descriptor)
        os.close(descriptor)
        del self._streams[descriptor]

    # Input.

    def write(self, data: bytes | None, on_done: Callable[[bool], object]) -> None:
        """None closes its stdin, or on a terminal types the end-of-file key. `on_done` is told whether it worked."""
        if data is None and self.request.stdin == "terminal" and self._terminal is not None:
            data = termios.tcgetattr(self._terminal)[tty.CC][termios.VEOF]
        self._writes.append((None if data is None else memoryview(data), on_done))
        self._write_pending()

    def resize(self, rows: int, columns: int) -> None:
        if self._terminal is not None:
            self._set_size(rows, columns)
            self.handle.resized()

    def _set_size(self, rows: int, columns: int) -> None:
        assert self._terminal is not None
        fcntl.ioctl(self._terminal, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def _write_pending(self) -> None:
        while self._writes:
            data, on_done = self._writes[0]
            try:
                while data and self._stdin is not None:
                    data = data[os.write(self._stdin, data[:_CHUNK_BYTES]) :]
            except BlockingIOError:
                assert self._stdin is not None
                self._writes[0] = data, on_done
                self._loop.on_writable(self._stdin, self._write_pending)
                return
            except OSError:
                self._close_stdin()
            if data is None:
                self._close_stdin()
            self._writes.popleft()
            on_done(not data)
        if self._stdin is not None:
            self._loop.forget(self._stdin)

    def _close_stdin(self) -> None:
        if self._stdin is not None:
            self._loop.forget(self._stdin)
            os.close(self._stdin)
            self._stdin = None

    # Its end.

    def _time_out(self) -> None:
        self.timed_out = True
        if self.request.for_user:
            self.handle.signal(signal.SIGTERM, group=True)
            self._cancel_timer = self._loop.later(_GRACE_SECONDS, self.handle.kill)
        else:
            self.handle.kill()

    def end(self, code: int) -> None:
        """Take in its last output, and release all but the descriptors that background processes still write to."""
        self.code = code
        self._cancel_timer()
        self._loop.forget(self.handle.fileno())
        self.handle.close()
        for descriptor in list(self._streams):
            left = 16 * _CHUNK_BYTES  # More than a pipe holds. A background process may never stop writing.
            while left > 0 and (count := self._read(descriptor)):
                left -= count
        self._close_stdin()
        self._write_pending()
        if self._terminal is not None:
            os.close(self._terminal)
            self._terminal = None

    def report(self, **fields: object) -> None:
        """Send the `exit` message to each reader, also to those that attach later."""
        self._exit = {"op": "exit", "code": self.code, "timed_out": self.timed_out, **fields}
        self.pump()
        if not self.request.lasting:
            self._output = RecentOutput()

    @property
    def is_released(self) -> bool:
        return not self._streams

    def release(self) -> None:
        for descriptor in list(self._streams):
            self._close_output(descriptor)
