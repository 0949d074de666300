"""A socket, plain or TLS, for coroutines. It reads only when asked, so a slow reader slows the sender."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from . import limits

T = TypeVar("T")
_RECORD = 16384  # The most that one TLS read gives.


class TooLongError(ValueError):
    pass


class AsyncSocket:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self.buffer = b""  # Read, and not yet taken.
        self._loop = asyncio.get_running_loop()
        self._waiting: tuple[list[asyncio.Future[None]], list[asyncio.Future[None]]] = ([], [])
        self._descriptor = connection.fileno()
        self._failure: OSError | None = None

    async def start_tls(self, context: ssl.SSLContext, name: str | None = None) -> str | None:
        """Shake hands, as the client if a server's `name` is given. Gives the agreed protocol."""
        self.socket = secured = context.wrap_socket(
            self.socket, server_side=name is None, server_hostname=name, do_handshake_on_connect=False
        )
        await self._patiently(secured.do_handshake)
        return secured.selected_alpn_protocol()

    async def peek(self, known: int = 0) -> bytes:
        """What has arrived, once that is more than `known` bytes. It stays there for the next reader."""
        for tries in range(1, 100):  # About ten seconds.
            data = await self._patiently(lambda: self.socket.recv(limits.HEAD, socket.MSG_PEEK))
            if len(data) > known:
                return data
            if not data:
                raise EOFError
            if known >= limits.HEAD:
                raise TooLongError
            await asyncio.sleep(0.002 * tries)  # The socket stays readable, so there is no event to wait for.
        raise TimeoutError

    async def take(self, count: int) -> bytes:
        """Exactly this much, with no reading ahead."""
        data = b""
        while len(data) < count:
            if not (piece := await self._patiently(lambda: self.socket.recv(count - len(data)))):  # noqa: B023
                raise EOFError
            data += piece
        return data

    async def read(self, most: int = limits.PIECE) -> bytes:
        """Some bytes, or none at the end."""
        if not self.buffer:
            await self.fill()
        data, self.buffer = self.buffer[:most], self.buffer[most:]
        return data

    async def fill(self) -> bool:
        """Add to the buffer. False at the end."""
        data = await self._patiently(self._receive)
        self.buffer += data
        if len(data) >= limits.PIECE:
            await asyncio.sleep(0)  # A fast stream never has to wait, and would starve the others.
        return bool(data)

    async def line(self) -> bytes:
        while (end := self.buffer.find(b"\n")) < 0:
            if len(self.buffer) > limits.HEAD:
                raise TooLongError
            if not await self.fill():
                raise EOFError
        line, self.buffer = self.buffer[:end], self.buffer[end + 1 :]
        return line.removesuffix(b"\r")

    async def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[await self.write_some(rest) :]

    async def write_some(self, data: memoryview) -> int:
        return await self._patiently(lambda: self.socket.send(data), writing=True)

    def is_idle(self) -> bool:
        """Whether the other end is still there, and has sent nothing."""
        try:
            self._receive()
        except (BlockingIOError, ssl.SSLWantReadError):
            return not self.buffer
        except OSError:
            pass
        return False

    def finish(self) -> None:
        """Say that all has been sent. Without this, a TLS client takes the end for a cut."""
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

    async def readable(self) -> None:
        """Waiting first is cheaper than a read that fails, and gives other connections their turn."""
        if not (isinstance(self.socket, ssl.SSLSocket) and self.socket.pending()):
            await self.ready()

    async def ready(self, writing: bool = False) -> None:
        waiting, future = self._waiting[writing], self._loop.create_future()
        if not waiting:
            watch = self._loop.add_writer if writing else self._loop.add_reader
            watch(self._descriptor, self._wake, writing)
        waiting.append(future)
        await future

    def _wake(self, writing: bool) -> None:
        if waiting := self._waiting[writing]:
            (self._loop.remove_writer if writing else self._loop.remove_reader)(self._descriptor)
            for future in waiting:
                if not future.done():
                    future.set_result(None)
            waiting.clear()

    def _receive(self) -> bytes:
        if self._failure:
            raise self._failure
        pieces = [self.socket.recv(limits.PIECE)]
        try:
            while len(pieces[-1]) == _RECORD and len(pieces) < limits.PIECE // _RECORD:
                pieces.append(self.socket.recv(_RECORD))
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            pass
        except OSError as error:
            self._failure = error
        return b"".join(pieces)

    async def _patiently(self, step: Callable[[], T], writing: bool = False) -> T:
        while True:
            try:
                return step()
            except BlockingIOError:
                wanted = writing
            except ssl.SSLWantReadError:
                wanted = False
            except ssl.SSLWantWriteError:
                wanted = True
            await self.ready(wanted)
