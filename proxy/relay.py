"""Carrying bytes that we do not read. Each direction has a thread, which on Linux never sees them."""

import asyncio
import fcntl
import os
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from . import limits
from .access_log import TransferOutcome
from .sockets import AsyncSocket


async def relay(
    client: AsyncSocket, origin: AsyncSocket, outcome: TransferOutcome, may_upload: Callable[[int], bool]
) -> bool:
    """Go on until both ends have finished. False if it was cut short by `may_upload`."""
    loop = asyncio.get_running_loop()
    within_budget = True

    def sending(count: int) -> bool:
        nonlocal within_budget
        within_budget = may_upload(count)
        outcome.sent += count if within_budget else 0
        return within_budget

    def receiving(count: int) -> bool:
        outcome.received += count
        return True

    def start(source: AsyncSocket, sink: AsyncSocket, count: Callable[[int], bool]) -> asyncio.Future[None]:
        done = loop.create_future()
        ends = (
            source.socket.dup(),
            sink.socket.dup(),
        )  # The thread's own, so that no number is reused under it.

        def run() -> None:
            _carry(*ends, count)
            loop.call_soon_threadsafe(lambda: None if done.done() else done.set_result(None))

        threading.Thread(target=run, daemon=True).start()
        return done

    client.socket.setblocking(True)
    origin.socket.setblocking(True)
    try:
        await asyncio.gather(start(client, origin, sending), start(origin, client, receiving))
    finally:
        _cut(client.socket, origin.socket)
    return within_budget


def _carry(source: socket.socket, sink: socket.socket, count: Callable[[int], bool]) -> None:
    with source, sink:
        try:
            _copy(source, sink, count)
            sink.shutdown(socket.SHUT_WR)
        except OSError:
            _cut(source, sink)


def _cut(*ends: socket.socket) -> None:
    for end in ends:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


if sys.platform == "linux":

    def _copy(source: socket.socket, sink: socket.socket, count: Callable[[int], bool]) -> None:
        reading, writing = os.pipe()
        inward, outward, widened = source.fileno(), sink.fileno(), False
        try:
            while left := os.splice(inward, writing, 1 << 20):
                if not count(left):
                    raise ConnectionAbortedError
                if left >= 1 << 16 and not widened:  # A user has few pipe pages, so only bulk gets more.
                    widened = True
                    with suppress(OSError):
                        fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 1 << 20)
                while left:
                    left -= os.splice(reading, outward, left)
        finally:
            os.close(reading)
            os.close(writing)

else:

    def _copy(source: socket.socket, sink: socket.socket, count: Callable[[int], bool]) -> None:
        while data := source.recv(limits.PIECE):
            if not count(len(data)):
                raise ConnectionAbortedError
            sink.sendall(data)
