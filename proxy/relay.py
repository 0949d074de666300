"""Relays uninspected bytes, with a thread for each direction. Linux uses splice(2) to keep them in the kernel."""

import asyncio
import fcntl
import os
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from . import limits
from .access_log import Attempt, TransferOutcome
from .enforcer import Enforcer
from .sockets import AsyncSocket


async def relay_and_count(
    enforcer: Enforcer, attempt: Attempt, inside: AsyncSocket, outside: AsyncSocket, outcome: TransferOutcome
) -> None:
    """Relay until both ends have finished. Raises ProxyError if the upload limit cut it short."""
    loop = asyncio.get_running_loop()
    within_budget = True

    def count_sent(size: int) -> bool:
        nonlocal within_budget
        within_budget = enforcer.reserve_upload(size)
        outcome.sent += size if within_budget else 0
        return within_budget

    def count_received(size: int) -> bool:
        outcome.received += size
        return True

    def start(source: AsyncSocket, sink: AsyncSocket, count: Callable[[int], bool]) -> asyncio.Future[None]:
        done = loop.create_future()
        # The thread gets its own descriptors, so that none is closed and reused while it runs.
        ends = source.socket.dup(), sink.socket.dup()

        def run() -> None:
            _pump(*ends, count)
            loop.call_soon_threadsafe(lambda: None if done.done() else done.set_result(None))

        threading.Thread(target=run, daemon=True).start()
        return done

    inside.socket.setblocking(True)
    outside.socket.setblocking(True)
    try:
        await asyncio.gather(start(inside, outside, count_sent), start(outside, inside, count_received))
    finally:
        _shut_down(inside.socket, outside.socket)
    if not within_budget:
        outcome.error = "the upload limit was reached"
        raise enforcer.refuse_upload(attempt)


def _pump(source: socket.socket, sink: socket.socket, count: Callable[[int], bool]) -> None:
    with source, sink:
        try:
            _copy(source, sink, count)
            sink.shutdown(socket.SHUT_WR)
        except OSError:
            _shut_down(source, sink)


def _shut_down(*ends: socket.socket) -> None:
    for end in ends:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


if sys.platform == "linux":

    def _copy(source: socket.socket, sink: socket.socket, count: Callable[[int], bool]) -> None:
        pipe_read, pipe_write = os.pipe()
        source_fd, sink_fd, enlarged = source.fileno(), sink.fileno(), False
        try:
            while left := os.splice(source_fd, pipe_write, 1 << 20):
                if not count(left):
                    raise ConnectionAbortedError
                # Pipe buffers count against a per-user limit, so only bulk transfers get a large one.
                if left >= 1 << 16 and not enlarged:
                    enlarged = True
                    with suppress(OSError):
                        fcntl.fcntl(pipe_write, fcntl.F_SETPIPE_SZ, 1 << 20)
                while left:
                    left -= os.splice(pipe_read, sink_fd, left)
        finally:
            os.close(pipe_read)
            os.close(pipe_write)

else:

    def _copy(source: socket.socket, sink: socket.socket, count: Callable[[int], bool]) -> None:
        while data := source.recv(limits.MAX_READ_BYTES):
            if not count(len(data)):
                raise ConnectionAbortedError
            sink.sendall(data)
