"""Ends a batch's running tasks in good order, so that their audit logs are signed."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sandbox.util.errors import SandboxError

STOPPED = "the batch was stopped"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Cancellation:
    """Any thread may use it."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self._changed, self._running = threading.Condition(), 0
        self._callbacks: list[Callable[[], object]] = []

    @property
    def is_set(self) -> bool:
        return self.reason is not None

    @contextmanager
    def task(self) -> Iterator[None]:
        """`cancel` waits for this block. Raises SandboxError if it has been called already."""
        with self._changed:
            if self.is_set:
                raise SandboxError(STOPPED)
            self._running += 1
        try:
            yield
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    @contextmanager
    def calling(self, end_task: Callable[[], object]) -> Iterator[None]:
        """During this block, `cancel` calls `end_task`, which must not wait."""
        with self._changed:
            if self.is_set:
                end_task()
            self._callbacks.append(end_task)
        try:
            yield
        finally:
            with self._changed:
                self._callbacks.remove(end_task)

    def cancel(self, reason: str = STOPPED) -> None:
        """Returns once no task is running."""
        with self._changed:
            self.reason = self.reason or reason
            for end_task in self._callbacks:
                end_task()
            self._changed.wait_for(lambda: not self._running)


class StopSignals:
    """In its block, the first signal to stop acts as Ctrl-C does, and ends the block.

    Later ones are ignored, so that they cannot cut the clean-up short. A closed terminal sends SIGHUP twice.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        # Under `nohup`, SIGHUP stays ignored.
        self._before = {
            n: handler for n in _STOP_SIGNALS if (handler := signal.getsignal(n)) != signal.SIG_IGN
        }

    @contextmanager
    def handled(self) -> Iterator[None]:
        self.install()
        try:
            yield
        except KeyboardInterrupt:
            self.received = self.received or signal.SIGINT
        except OSError:
            if not self.received:  # After SIGHUP there may be no terminal to write to.
                raise
        finally:
            for number, handler in self._before.items():
                signal.signal(number, handler)

    def install(self) -> None:
        for number in self._before:
            signal.signal(number, self._handle)

    def _handle(self, number: int, _: object) -> None:
        if self.received is None:
            self.received = number
            raise KeyboardInterrupt
