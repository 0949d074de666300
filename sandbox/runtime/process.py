"""A command in a live sandbox, and its result."""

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
_CHUNK = 1 << 17
_Decoder = codecs.getincrementaldecoder("utf-8")


def exit_status(code: int, timed_out: bool) -> int:
    """The status that a shell would show. `code` is negative for a signal."""
    return TIMED_OUT if timed_out else 128 - code if code < 0 else code


@dataclass(frozen=True)
class Result[Output: (bytes, str)]:
    exit_code: int  # 124 after a timeout, and 128+n for a signal.
    stdout: Output
    stderr: Output
    blocked: tuple[Blocked, ...] = ()  # What the sandbox was refused on the network while this ran.
    timed_out: bool = False
    truncated: bool = False  # Whether the middle of some output was cut.


class Process[Output: (bytes, str)]:
    """A running command, from `Sandbox.spawn`. Its output is collected whether or not anybody is waiting."""

    def __init__(self, attachment: "ProcessIO", text: bool, refusals: Callable[[], list[Blocked]]) -> None:
        self._attachment, self._refusals = attachment, refusals
        self._decoders = [_Decoder("replace") for _ in range(2)] if text else None
        self._result: Result[Output] | None = None

    def poll(self) -> int | None:
        """The exit status, or None while it runs."""
        return self._attachment.status

    def wait(self, timeout: float | None = None) -> Result[Output]:
        """Raises TimeoutError, and leaves the command running, if it has not ended after `timeout` seconds.

        The result holds the output that `read` has not taken.
        """
        it = self._attachment
        with it.changed:
            if not it.changed.wait_for(lambda: it.status is not None, timeout):
                raise TimeoutError(f"the command is still running after {timeout} seconds")
        if it.failure:
            raise SandboxError(it.failure)
        blocked = () if self._result else tuple(self._refusals())
        with it.changed:
            if not self._result:
                truncated = any(capture.ever_cut for capture in it.captures)
                self._result = Result(it.status or 0, *self._take(), blocked, it.timed_out, truncated)
            return self._result

    def read(self, timeout: float | None = 0) -> tuple[Output, Output]:
        """Take what is new on stdout and stderr, waiting up to `timeout` seconds for some. None is for ever."""
        it = self._attachment
        with it.changed:
            it.changed.wait_for(lambda: any(it.captures) or it.status is not None, timeout)
            return self._take()

    def write(self, data: bytes | str) -> None:
        """Send to its stdin. Raises BrokenPipeError if that is closed."""
        self._attachment.write(data.encode() if isinstance(data, str) else data)

    def close_stdin(self) -> None:
        self._attachment.close_stdin()

    def signal(self, number: int) -> None:
        """Signal the command itself."""
        self._attachment.tell(lambda child: child.signal(number))

    def kill(self) -> None:
        """End the command and all that it started."""
        self._attachment.tell(lambda child: child.kill())

    def _take(self) -> tuple[Output, Output]:
        taken: list[bytes | str] = [capture.take() for capture in self._attachment.captures]
        for index, decoder in enumerate(self._decoders or ()):
            taken[index] = decoder.decode(cast(bytes, taken[index]), self.poll() is not None)
        return cast(tuple[Output, Output], tuple(taken))


class ProcessIO:
    """A job's pipes and fate, which the reactor's thread looks after."""

    def __init__(
        self, loop: EventLoop, child: ProcessHandle, stdin: int | None, outputs: tuple[int, int], most: int
    ) -> None:
        self._loop, self._child, self._stdin = loop, child, stdin
        self.captures = (Capture(most), Capture(most))
        self._open = dict(zip(outputs, self.captures, strict=True))
        self.changed = threading.Condition()
        self._writing = threading.Lock()
        self.status: int | None = None
        self.timed_out = False
        self.failure: str | None = None
        self.on_release: Callable[[], object] = lambda: None
        self.on_end: list[Callable[[], object]] = []
        self._cancel: Callable[[], object] = lambda: None

    def start(self, timeout: float | None, feed: bytes | None) -> None:
        for descriptor in self._open:
            os.set_blocking(descriptor, False)
            self._loop.on_readable(descriptor, lambda descriptor=descriptor: self._read(descriptor))  # type: ignore[misc]
        self._loop.on_readable(self._child.fileno(), self._heard)
        if timeout is not None:
            self._cancel = self._loop.later(timeout, self._time_out)
        if feed is not None and self._stdin is not None:
            os.set_blocking(self._stdin, False)
            self._unsent = memoryview(feed)
            self._loop.on_writable(self._stdin, self._feed)

    def tell(self, action: Callable[[ProcessHandle], object]) -> None:
        self._loop.soon(lambda: self.status is None and action(self._child))

    def write(self, data: bytes) -> None:
        with self._writing:
            unsent = memoryview(data)
            while unsent:
                if self._stdin is None or self.status is not None:
                    raise BrokenPipeError("the command's stdin is closed")
                unsent = unsent[os.write(self._stdin, unsent) :]

    def close_stdin(self, wait: bool = True) -> None:
        if self._writing.acquire(wait):
            if self._stdin is not None:
                os.close(self._stdin)
                self._stdin = None
            self._writing.release()

    def abandon(self, failure: str | None) -> None:
        """The sandbox has been closed."""
        if self.status is None:
            self.failure = failure
            self._end(-9)
        for descriptor in list(self._open):
            self._shut(descriptor)
        self.close_stdin()

    def _feed(self) -> None:
        assert self._stdin is not None
        try:
            with suppress(BlockingIOError):
                self._unsent = self._unsent[os.write(self._stdin, self._unsent[:_CHUNK]) :]
        except BrokenPipeError:
            self._unsent = memoryview(b"")
        if not self._unsent:
            self._loop.forget(self._stdin)
            self.close_stdin()

    def _read(self, descriptor: int) -> bool:
        try:
            data = os.read(descriptor, _CHUNK)
        except BlockingIOError:
            return False
        if not data:
            self._shut(descriptor)
        elif self.status is None:  # Later output is a background process's, which must not block or break.
            with self.changed:
                self._open[descriptor].add(data)
                self.changed.notify_all()
        return bool(data)

    def _shut(self, descriptor: int) -> None:
        self._loop.forget(descriptor)
        os.close(descriptor)
        del self._open[descriptor]
        if not self._open and self.status is not None:
            self.on_release()

    def _time_out(self) -> None:
        self.timed_out = True
        self._child.kill()

    def _heard(self) -> None:
        if (code := self._child.poll()) is not None:
            self._end(code)

    def _end(self, code: int) -> None:
        self._cancel()
        self._loop.forget(self._child.fileno())
        self._child.close()
        for descriptor in list(self._open):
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
        if not self._open:
            self.on_release()
