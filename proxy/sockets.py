"""An asyncio socket, plain or TLS. It reads only on demand, so a slow reader applies backpressure."""

import asyncio
import socket
import ssl
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from sandbox.egress.channel import readable

from . import limits
from .errors import TooLongError
from .event_loop import Readiness

T = TypeVar("T")
_TLS_RECORD_BYTES = 16384  # One TLS read returns at most one record.
_RESET, _GRACEFUL = struct.pack("ii", 1, 0), struct.pack("ii", 0, 0)
_CORK: int = getattr(socket, "TCP_CORK", 0)


class AsyncSocket:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self.buffer = b""  # Received, and not yet consumed.
        self._loop = asyncio.get_running_loop()
        self._waiting: tuple[list[Readiness], list[Readiness]] = ([], [])
        self._is_watched = [False, False]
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
        return await self._retry_when_ready(partial(self._send, data), writing=True)

    def is_idle(self) -> bool:
        """Whether the other end is still there, and has sent nothing."""
        if not (self._has_pending() or readable([self._fd])):
            return True
        try:
            self._receive()
        except (BlockingIOError, ssl.SSLWantReadError):
            return not self.buffer
        except OSError:
            pass
        return False

    def reset_unless_shut_down(self) -> None:
        """For data whose end is only the connection's. Any other close, even by our death, must not pass for that."""
        self._set_linger(_RESET)

    def shutdown_write(self) -> None:
        """Send TLS close_notify, without which a client suspects truncation, and then a FIN."""
        self._set_linger(_GRACEFUL)
        with suppress(OSError, ValueError):
            if isinstance(self.socket, ssl.SSLSocket):
                self.socket.unwrap()
        with suppress(OSError):
            socket.socket.shutdown(self.socket, socket.SHUT_WR)

    def close(self) -> None:
        if self.socket.fileno() >= 0:
            for writing in (False, True):
                self._wake(writing)
                self._unwatch(writing)
            self.socket.close()

    async def wait_readable(self) -> None:
        """Waiting first is cheaper than a read that fails, and gives other connections their turn."""
        if not self._has_pending():
            await self.wait_ready()

    async def wait_ready(self, writing: bool = False) -> None:
        waiting, future = self._waiting[writing], Readiness(loop=self._loop)
        if not self._is_watched[writing]:
            self._is_watched[writing] = True
            watch = self._loop.add_writer if writing else self._loop.add_reader
            watch(self._fd, self._wake, writing, True)
        waiting.append(future)
        await future

    def _wake(self, writing: bool, from_loop: bool = False) -> None:
        """Watching goes on until the socket is ready with nobody waiting, which saves two system calls a wait."""
        if not (waiting := self._waiting[writing]):
            self._unwatch(writing)
        futures, waiting[:] = waiting[:], ()
        for future in futures:
            if not future.done():
                future.resume() if from_loop else future.set_result(None)

    def _unwatch(self, writing: bool) -> None:
        if self._is_watched[writing]:
            self._is_watched[writing] = False
            (self._loop.remove_writer if writing else self._loop.remove_reader)(self._fd)

    def _set_linger(self, how: bytes) -> None:
        with suppress(OSError):
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, how)

    def _has_pending(self) -> bool:
        """Whether there is something to read that the kernel does not know of."""
        return bool(
            self.buffer or self._failure or (isinstance(self.socket, ssl.SSLSocket) and self.socket.pending())
        )

    def _send(self, data: memoryview) -> int:
        """OpenSSL writes each record by itself. Corking joins them into fewer packets."""
        if len(data) <= 2 * _TLS_RECORD_BYTES or not (_CORK and isinstance(self.socket, ssl.SSLSocket)):
            return self.socket.send(data)
        sent = 0
        self.socket.setsockopt(socket.IPPROTO_TCP, _CORK, 1)
        try:
            while sent < len(data):
                sent += self.socket.send(data[sent:])
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            if not sent:
                raise
        finally:
            self.socket.setsockopt(socket.IPPROTO_TCP, _CORK, 0)
        return sent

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
