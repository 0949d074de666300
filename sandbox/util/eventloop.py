"""A small event loop. asyncio would add more to start-up than the whole of a warm run takes."""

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
        self._due: dict[int, Callback] = {}
        self._numbers = count()
        self._queue = deque[Callback]()
        self._lock = threading.Lock()
        self._woken, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        self.on_readable(self._woken, lambda: os.read(self._woken, 4096))

    def on_readable(self, descriptor: int, callback: Callback) -> None:
        self.forget(descriptor)
        self._selector.register(descriptor, selectors.EVENT_READ, callback)

    def on_writable(self, descriptor: int, callback: Callback) -> None:
        self.forget(descriptor)
        self._selector.register(descriptor, selectors.EVENT_WRITE, callback)

    def forget(self, descriptor: int) -> None:
        if descriptor in (self._selector.get_map() or ()):
            self._selector.unregister(descriptor)

    def later(self, seconds: float, callback: Callback) -> Callback:
        """Call back once, after a delay. Calling the result cancels that."""
        if len(self._timers) > 2 * len(self._due) + 64:
            self._timers = sorted(timer for timer in self._timers if timer[1] in self._due)
        number = next(self._numbers)
        heapq.heappush(self._timers, (time.monotonic() + seconds, number))
        self._due[number] = callback
        return lambda: self._due.pop(number, None)

    def soon(self, callback: Callback) -> None:
        with self._lock, suppress(BlockingIOError):
            if self._wake >= 0:
                self._queue.append(callback)
                os.write(self._wake, b".")

    def run_until(self, done: Callable[[], object]) -> None:
        while not done():
            self._turn()

    def close(self) -> None:
        with self._lock:
            if self._wake >= 0:
                os.close(self._woken)
                os.close(self._wake)
                self._wake = -1

    def _turn(self) -> None:
        wait = min(self._timers[0][0] - time.monotonic(), 3600) if self._timers else None
        for key, _ in self._selector.select(0 if self._queue else wait):
            if self._selector.get_map().get(key.fd) is key:  # An earlier callback may have replaced it.
                key.data()
        while self._queue:
            self._queue.popleft()()
        while self._timers and self._timers[0][0] <= time.monotonic():
            if callback := self._due.pop(heapq.heappop(self._timers)[1], None):
                callback()
