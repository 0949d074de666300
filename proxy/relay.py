"""Relays uninspected bytes. A tunnel takes its two sockets, and no thread or other descriptor."""

import asyncio
from collections.abc import Callable

from .access_log import Attempt, TransferOutcome
from .enforcer import Enforcer
from .sockets import AsyncSocket

_DRAIN_SECONDS = 1  # For what an end has sent before it stopped reading.


async def relay_and_count(
    enforcer: Enforcer, attempt: Attempt, inside: AsyncSocket, outside: AsyncSocket, outcome: TransferOutcome
) -> None:
    """Relay until both ends have finished, or one has failed. Raises ProxyError if the upload limit cut it short."""
    is_broken = False

    def count_sent(size: int) -> None:
        if not enforcer.reserve_upload(size):
            outcome.error = "the upload limit was reached"
            raise enforcer.refuse_upload(attempt)
        outcome.sent += size

    def count_received(size: int) -> None:
        outcome.received += size

    async def pump(source: AsyncSocket, sink: AsyncSocket, count: Callable[[int], None]) -> None:
        nonlocal is_broken
        sink.reset_unless_shut_down()
        while data := await source.read():
            count(len(data))
            try:
                await sink.write(data)
            except OSError as error:
                # The kernel reports a reset only once, so the other direction will find a clean end.
                is_broken = isinstance(error, ConnectionResetError)
                await asyncio.wait(
                    [each for each in pumps if each is not asyncio.current_task()], timeout=_DRAIN_SECONDS
                )
                raise
            del data
            await source.wait_readable()
        if not is_broken:
            sink.shutdown_write()

    pumps = [
        asyncio.create_task(pump(inside, outside, count_sent)),
        asyncio.create_task(pump(outside, inside, count_received)),
    ]
    try:
        await asyncio.gather(*pumps)
    finally:
        for each in pumps:
            each.cancel()
