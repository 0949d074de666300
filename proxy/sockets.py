"""An asyncio socket, plain or TLS. It reads only on demand, so a slow reader applies backpressure."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from . import limits
from .errors import TooLongError

T = TypeVar("T")
_TLS_RECORD_BYTES = 16384  # One TLS read returns at most one record.


class AsyncSocket:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self.buffer = b""  # Received, and not yet consumed.
        self._loop = asyncio.get_running_loop()
        self._waiting: tuple[list[asyncio.Future[None]], list[asyncio.Future[None]]] = ([], [])
        self._fd = connection.fileno()
        self._failure: OSError | None = None
        # Tells a peer that has only stopped sending from one that has gone, where that can be known.
        self.peer_is_there: Callable[[], bool] | None = None

    async def start_tls(self, context: ssl.SSLContext, name: str | None = None) -> str | None:
        """Do the TLS handshake, as the client if a server's `name` is given. Returns the ALPN protocol."""
        self.socket = tls_socket = context.wrap_socket(
            self.socket, server_side=name is None, server_hostname=name, do_handshake_on_connect=False
        )
        await self._retry_when_ready(tls_socket.do_handshake)
        return tls_socket.selected_alpn_protocol()

    async def peek(self, known: int = 0) -> bytes:
        """Wait until more than `known` bytes have arrived, and return them without consuming them."""
        for tries in range(1, 100):  # About ten seconds.
            data = await self._retry_when_ready(
                lambda: self.socket.recv(limits.MAX_HEAD_BYTES, socket.MSG_PEEK)
            )
            if len(data) > known:
                return data
            if not data:
                raise EOFError
            if known >= limits.MAX_HEAD_BYTES:
                raise TooLongError(f"its headers are over the limit of {limits.MAX_HEAD_BYTES >> 10} KiB")
            await asyncio.sleep(0.002 * tries)  # The socket stays readable, so there is no event to wait for.
        raise TimeoutError

    async def read_exactly(self, count: int) -> bytes:
        """Never reads ahead, so what follows stays in the kernel for TLS or the relay."""
        data = bytearray()
        while len(data) < count:
            piece = await self._retry_when_ready(
                partial(self.socket.recv, min(count - len(data), limits.MAX_READ_BYTES))
            )
            if not piece:
                raise EOFError
            data += piece
        return bytes(data)

    async def read(self, max_bytes: int = limits.MAX_READ_BYTES) -> bytes:
        """Returns no bytes at the end of the stream."""
        if not self.buffer:
            await self.fill()
        data, self.buffer = self.buffer[:max_bytes], self.buffer[max_bytes:]
        return data

    async def fill(self) -> bool:
        """Add to the buffer. Returns False at the end of the stream."""
        data = await self._retry_when_ready(self._receive)
        self.buffer += data
        if len(data) >= limits.MAX_READ_BYTES:
            await asyncio.sleep(0)  # A fast stream never has to wait, and would starve the others.
        return bool(data)

    async def read_line(self) -> bytes:
        while (end := self.buffer.find(b"\n")) < 0:
            if len(self.buffer) > limits.MAX_HEAD_BYTES:
                raise TooLongError("a line in its chunked body is too long")
            if not await self.fill():
                raise EOFError
        line, self.buffer = self.buffer[:end], self.buffer[end + 1 :]
        return line.removesuffix(b"\r")

    async def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[await self.write_some(rest) :]

    async def write_some(self, data: memoryview) -> int:
        return await self._retry_when_ready(lambda: self.socket.send(data), writing=True)

    def is_idle(self) -> bool:
        """Whether the other end is still there, and has sent nothing."""
        try:
            self._receive()
        except (BlockingIOError, ssl.SSLWantReadError):
            return not self.buffer
        except OSError:
            pass
        return False

    def shutdown_write(self) -> None:
        """Send TLS close_notify, without which a client suspects truncation, and then a FIN."""
        with suppress(OSError, ValueError):
            if isinstance(self.socket, ssl.SSLSocket):
                self.socket.unwrap()
        with suppress(OSError):
            socket.socket.shutdown(self.socket, socket.SHUT_WR)

    def close(self) -> None:
        if self.socket.fileno() >= 0:
            self._wake(False)
            self._wake(True)
            self.socket.close()

    async def wait_readable(self) -> None:
        """Waiting first is cheaper than a read that fails, and gives other connections their turn."""
        if not (isinstance(self.socket, ssl.SSLSocket) and self.socket.pending()):
            await self.wait_ready()

    async def wait_ready(self, writing: bool = False) -> None:
        waiting, future = self._waiting[writing], self._loop.create_future()
        if not waiting:
            watch = self._loop.add_writer if writing else self._loop.add_reader
            watch(self._fd, self._wake, writing)
        waiting.append(future)
        await future

    def _wake(self, writing: bool) -> None:
        if waiting := self._waiting[writing]:
            (self._loop.remove_writer if writing else self._loop.remove_reader)(self._fd)
            for future in waiting:
                if not future.done():
                    future.set_result(None)
            waiting.clear()

    def _receive(self) -> bytes:
        if self._failure:
            raise self._failure
        pieces = [self.socket.recv(limits.MAX_READ_BYTES)]
        try:
            while (
                len(pieces[-1]) == _TLS_RECORD_BYTES
                and len(pieces) < limits.MAX_READ_BYTES // _TLS_RECORD_BYTES
            ):
                pieces.append(self.socket.recv(_TLS_RECORD_BYTES))
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            pass
        except OSError as error:
            self._failure = error
        return b"".join(pieces)

    async def _retry_when_ready(self, operation: Callable[[], T], writing: bool = False) -> T:
        while True:
            try:
                return operation()
            except BlockingIOError:
                needs_write = writing
            except ssl.SSLWantReadError:
                needs_write = False
            except ssl.SSLWantWriteError:
                needs_write = True
            await self.wait_ready(needs_write)
