"""A small event loop. asyncio would add more to start-up than a whole warm start takes."""

import heapq
import os
import selectors
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count

Callback = Callable[[], object]
# epoll and kqueue refuse regular files, and macOS's poll refuses terminals.
_Selector = selectors.PollSelector if sys.platform == "linux" else selectors.SelectSelector


class EventLoop:
    """Only `soon` may be called from another thread. A descriptor is watched for one thing at a time."""

    def __init__(self) -> None:
        self._selector = _Selector()
        self._timers: list[tuple[float, int]] = []
        self._timer_callbacks: dict[int, Callback] = {}
        self._timer_ids = count()
        self._queue = deque[Callback]()
        self._lock = threading.Lock()
        self._wake_read, self._wake_write = os.pipe()
        os.set_blocking(self._wake_write, False)
        self.on_readable(self._wake_read, lambda: os.read(self._wake_read, 4096))

    def on_readable(self, descriptor: int, callback: Callback) -> None:
        self.forget(descriptor)
        self._selector.register(descriptor, selectors.EVENT_READ, callback)

    def on_writable(self, descriptor: int, callback: Callback) -> None:
        self.forget(descriptor)
        self._selector.register(descriptor, selectors.EVENT_WRITE, callback)

    def forget(self, descriptor: int) -> None:
        """Stop watching a descriptor, if it is being watched."""
        if descriptor in (self._selector.get_map() or ()):
            self._selector.unregister(descriptor)

    def later(self, seconds: float, callback: Callback) -> Callback:
        """Call back once, after a delay. Returns a function that cancels the timer."""
        if len(self._timers) > 2 * len(self._timer_callbacks) + 64:  # Drop cancelled timers.
            self._timers = sorted(timer for timer in self._timers if timer[1] in self._timer_callbacks)
        timer_id = next(self._timer_ids)
        heapq.heappush(self._timers, (time.monotonic() + seconds, timer_id))
        self._timer_callbacks[timer_id] = callback
        return lambda: self._timer_callbacks.pop(timer_id, None)

    def soon(self, callback: Callback) -> None:
        """Call back in the loop's thread. After `close` this does nothing."""
        with self._lock, suppress(BlockingIOError):
            if self._wake_write >= 0:
                self._queue.append(callback)
                os.write(self._wake_write, b".")

    def run_until(self, done: Callable[[], object]) -> None:
        while not done():
            self._run_once()

    def close(self) -> None:
        with self._lock:
            if self._wake_write >= 0:
                os.close(self._wake_read)
                os.close(self._wake_write)
                self._wake_write = -1

    def _run_once(self) -> None:
        while (
            self._timers and self._timers[0][1] not in self._timer_callbacks
        ):  # Do not wake for a cancelled one.
            heapq.heappop(self._timers)
        timeout = min(self._timers[0][0] - time.monotonic(), 3600) if self._timers else None
        for key, _ in self._selector.select(0 if self._queue else timeout):
            if self._selector.get_map().get(key.fd) is key:  # An earlier callback may have replaced it.
                key.data()
        while self._queue:
            self._queue.popleft()()
        while self._timers and self._timers[0][0] <= time.monotonic():
            if callback := self._timer_callbacks.pop(heapq.heappop(self._timers)[1], None):
                callback()
