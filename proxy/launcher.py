"""The proxy's requests to its launcher, which does what a confined process cannot."""

import asyncio
import itertools
import traceback
from contextlib import suppress
from typing import Any

from sandbox.egress.channel import Channel

# Each may take a thread or a large reply in the launcher.
_MAX_UNANSWERED = 64


class Launcher:
    def __init__(self, channel: Channel, debug: bool) -> None:
        self.is_debugging = debug
        self._channel = channel
        self._ids = itertools.count()
        self._results: dict[int, asyncio.Future[Any]] = {}
        # Slow lookups must not hold up the audit log.
        self._slots = {op: asyncio.Semaphore(_MAX_UNANSWERED) for op in ("resolve", "sender", None)}
        self._is_late = False
        self._warned: set[str] = set()

    def tell(self, op: str, /, **fields: object) -> None:
        """If the launcher has gone, this process is about to exit."""
        with suppress(OSError):
            self._channel.send(op, **fields)

    async def ask(self, op: str, /, **fields: object) -> Any:
        slots = self._slots.get(op, self._slots[None])
        await slots.acquire()
        result = self._results[number := next(self._ids)] = asyncio.get_running_loop().create_future()
        result.add_done_callback(lambda _: slots.release())
        self.tell(op, id=number, **fields)
        return await asyncio.shield(result)

    async def ask_within(self, seconds: float, op: str, /, **fields: object) -> Any:
        """Returns None if the answer is late. Nothing more then waits here, until the launcher answers again."""
        if self._is_late and self._results:
            return None
        try:
            async with asyncio.timeout(seconds):
                return await self.ask(op, **fields)
        except TimeoutError:
            self._is_late = True
            return None

    def on_result(self, number: int, result: object) -> None:
        self._is_late = False
        self._results.pop(number).set_result(result)

    def warn(self, text: str) -> None:
        """Shown once, when the run ends."""
        if text not in self._warned and len(self._warned) < _MAX_UNANSWERED:
            self._warned.add(text)
            self.tell("warn", text=text)

    def debug(self, text: str, error: BaseException | None = None) -> None:
        """Shown at once, with --debug-proxy. Unlike any other message, it may quote the traffic."""
        if self.is_debugging:
            while error and error.__context__:
                error = error.__context__
            frames = traceback.extract_tb(error.__traceback__)[-1:] if error else ()
            cause = "".join(f": {error!r}, in {frame.name} at line {frame.lineno}" for frame in frames)
            self.tell("say", text=f"proxy: {text}{cause}")
