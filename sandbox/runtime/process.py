"""The library's `Process` and `Result`, and the pipe handling behind them."""

import codecs
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

from sandbox.backends.base import ProcessHandle
from sandbox.egress.blocked import Blocked
from sandbox.runtime.capture import Capture
from sandbox.util.errors import SandboxError
from sandbox.util.eventloop import EventLoop

TIMED_OUT = 124
_CHUNK_BYTES = 1 << 17
_Decoder = codecs.getincrementaldecoder("utf-8")


def exit_status(code: int, timed_out: bool) -> int:
    """The status that a shell would show. `code` is negative for a signal."""
    return TIMED_OUT if timed_out else 128 - code if code < 0 else code


@dataclass(frozen=True)
class Result[Output: (bytes, str)]:
    """The exit status and output of a command that has ended."""

    exit_code: int  # 124 after a timeout, and 128+n for a signal.
    stdout: Output
    stderr: Output
    blocked: tuple[Blocked, ...] = ()  # The sandbox's network requests that were blocked while this ran.
    timed_out: bool = False
    truncated: bool = False  # Whether the middle of some output was cut.


class Process[Output: (bytes, str)]:
    """A running command, from `Sandbox.spawn`. Its output is collected whether or not anybody is waiting."""

    def __init__(self, process_io: "ProcessIO", text: bool, get_blocked: Callable[[], list[Blocked]]) -> None:
        self._io, self._get_blocked = process_io, get_blocked
        self._decoders = [_Decoder("replace") for _ in range(2)] if text else None
        self._result: Result[Output] | None = None

    def poll(self) -> int | None:
        """The exit status, or None while it runs."""
        return self._io.status

    def wait(self, timeout: float | None = None) -> Result[Output]:
        """Raises TimeoutError, and leaves the command running, if it has not ended after `timeout` seconds.

        The result holds the output that `read` has not taken.
        """
        process_io = self._io
        with process_io.changed:
            if not process_io.changed.wait_for(lambda: process_io.status is not None, timeout):
                raise TimeoutError(f"the command is still running after {timeout} seconds")
        if process_io.failure:
            raise SandboxError(process_io.failure)
        blocked = () if self._result else tuple(self._get_blocked())
        with process_io.changed:
            if not self._result:
                truncated = any(capture.truncated for capture in process_io.captures)
                self._result = Result(
                    process_io.status or 0, *self._take_output(), blocked, process_io.timed_out, truncated
                )
            return self._result

    def read(self, timeout: float | None = 0) -> tuple[Output, Output]:
        """Take what is new on stdout and stderr, waiting up to `timeout` seconds for some. None is for ever."""
        process_io = self._io
        with process_io.changed:
            process_io.changed.wait_for(
                lambda: any(process_io.captures) or process_io.status is not None, timeout
            )
            return self._take_output()

    def write(self, data: bytes | str) -> None:
        """Send to its stdin. Raises BrokenPipeError if that is closed."""
        self._io.write(data.encode() if isinstance(data, str) else data)

    def close_stdin(self) -> None:
        self._io.close_stdin()

    def signal(self, number: int) -> None:
        """Signal the command's own process, not its children."""
        self._io.submit(lambda handle: handle.signal(number))

    def kill(self) -> None:
        """Kill the command and every process that it started."""
        self._io.submit(lambda handle: handle.kill())

    def _take_output(self) -> tuple[Output, Output]:
        taken: list[bytes | str] = [capture.take() for capture in self._io.captures]
        for index, decoder in enumerate(self._decoders or ()):
            taken[index] = decoder.decode(cast(bytes, taken[index]), self.poll() is not None)
        return cast(tuple[Output, Output], tuple(taken))


class ProcessIO:
    """A process's stdio pipes and exit status. The event loop's thread updates them and notifies `changed`."""

    def __init__(
        self,
        loop: EventLoop,
        handle: ProcessHandle,
        stdin: int | None,
        outputs: tuple[int, int],
        max_bytes: int,
    ) -> None:
        self._loop, self._handle, self._stdin = loop, handle, stdin
        self.captures = (Capture(max_bytes), Capture(max_bytes))
        self._open_outputs = dict(zip(outputs, self.captures, strict=True))
        self.changed = threading.Condition()
        self._stdin_lock = threading.Lock()
        self.status: int | None = None
        self.timed_out = False
        self.failure: str | None = None
        # Called once the process has ended and its output pipes are closed.
        self.on_release: Callable[[], object] = lambda: None
        self.on_end: list[Callable[[], object]] = []
        self._cancel_timeout: Callable[[], object] = lambda: None

    def start(self, timeout: float | None, stdin_data: bytes | None) -> None:
        for descriptor in self._open_outputs:
            os.set_blocking(descriptor, False)
            self._loop.on_readable(descriptor, lambda descriptor=descriptor: self._read(descriptor))  # type: ignore[misc]
        self._loop.on_readable(self._handle.fileno(), self._on_process_event)
        if timeout is not None:
            self._cancel_timeout = self._loop.later(timeout, self._time_out)
        if stdin_data is not None and self._stdin is not None:
            os.set_blocking(self._stdin, False)
            self._unsent = memoryview(stdin_data)
            self._loop.on_writable(self._stdin, self._write_stdin)

    def submit(self, action: Callable[[ProcessHandle], object]) -> None:
        """Run `action` in the event loop's thread, unless the process has ended by then."""
        self._loop.soon(lambda: self.status is None and action(self._handle))

    def write(self, data: bytes) -> None:
        with self._stdin_lock:
            unsent = memoryview(data)
            while unsent:
                if self._stdin is None or self.status is not None:
                    raise BrokenPipeError("the command's stdin is closed")
                unsent = unsent[os.write(self._stdin, unsent) :]

    def close_stdin(self, wait: bool = True) -> None:
        if self._stdin_lock.acquire(wait):
            if self._stdin is not None:
                os.close(self._stdin)
                self._stdin = None
            self._stdin_lock.release()

    def abandon(self, failure: str | None) -> None:
        """Close the pipes after the sandbox has closed. A process that was still running counts as killed."""
        if self.status is None:
            self.failure = failure
            self._end(-9)
        for descriptor in list(self._open_outputs):
            self._close_output(descriptor)
        self.close_stdin()

    def _write_stdin(self) -> None:
        assert self._stdin is not None
        try:
            with suppress(BlockingIOError):
                self._unsent = self._unsent[os.write(self._stdin, self._unsent[:_CHUNK_BYTES]) :]
        except BrokenPipeError:
            self._unsent = memoryview(b"")
        if not self._unsent:
            self._loop.forget(self._stdin)
            self.close_stdin()

    def _read(self, descriptor: int) -> bool:
        try:
            data = os.read(descriptor, _CHUNK_BYTES)
        except BlockingIOError:
            return False
        if not data:
            self._close_output(descriptor)
        elif self.status is None:
            # Later output comes from background processes. It is read and dropped, so that they neither block
            # nor get SIGPIPE.
            with self.changed:
                self._open_outputs[descriptor].add(data)
                self.changed.notify_all()
        return bool(data)

    def _close_output(self, descriptor: int) -> None:
        self._loop.forget(descriptor)
        os.close(descriptor)
        del self._open_outputs[descriptor]
        if not self._open_outputs and self.status is not None:
            self.on_release()

    def _time_out(self) -> None:
        self.timed_out = True
        self._handle.kill()

    def _on_process_event(self) -> None:
        if (code := self._handle.poll()) is not None:
            self._end(code)

    def _end(self, code: int) -> None:
        self._cancel_timeout()
        self._loop.forget(self._handle.fileno())
        self._handle.close()
        for descriptor in list(self._open_outputs):
            for _ in range(16):  # More than a pipe holds. A background process may never stop writing.
                if not self._read(descriptor):
                    break
        if self._stdin is not None:
            self._loop.forget(self._stdin)
        self.close_stdin(wait=False)
        with self.changed:
            self.status = exit_status(code, self.timed_out)
            self.changed.notify_all()
        for callback in self.on_end:
            callback()
        if not self._open_outputs:
            self.on_release()
