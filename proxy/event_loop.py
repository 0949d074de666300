"""Two ways to spend less time in asyncio between a socket's becoming ready and our reading it."""

import asyncio
import os
import selectors
from collections.abc import Callable
from contextvars import Context
from time import monotonic
from typing import Any, Self

_POLL_SECONDS = 0.0003


def new_event_loop() -> asyncio.AbstractEventLoop:
    return asyncio.SelectorEventLoop(_PollingSelector())


class _PollingSelector(selectors.DefaultSelector):
    """While events follow each other closely, it polls before it sleeps, as Linux's haltpoll does.

    Being woken takes longer than a local peer takes to answer. One longer wait, as for a distant origin, ends
    the polling.
    """

    _is_busy = False

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout == 0:
            return super().select(0)
        deadline = monotonic() + _POLL_SECONDS
        while self._is_busy and monotonic() < deadline:
            if ready := super().select(0):
                return ready
            os.sched_yield()
        ready = super().select(timeout)
        self._is_busy = monotonic() < deadline
        return ready


class Readiness(asyncio.Future[None]):
    """What one task awaits. `resume` runs that task at once, where `set_result` would cost a turn of the loop."""

    def add_done_callback(self, fn: Callable[[Self], object], /, *, context: Context | None = None) -> None:
        super().add_done_callback(fn, context=context)
        self._waiter: tuple[Callable[[Any], object], Context] = fn, Context() if context is None else context

    def resume(self) -> None:
        """Only for a callback of the loop, since tasks cannot be nested."""
        wake, context = self._waiter
        self.remove_done_callback(wake)
        self.set_result(None)
        context.run(wake, self)
