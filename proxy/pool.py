"""The pool of origin connections for one client connection. No two clients share a connection."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from . import connect, http1, http2, limits, streams
from .access_log import Attempt
from .checks import Destination
from .connect import UpstreamConnection
from .enforcer import ClientContext, Enforcer

_MAX_IDLE = 16


class Lease(NamedTuple):
    stream: streams.OriginSide
    connection: UpstreamConnection
    reused: bool


class _SharedConnection(NamedTuple):
    destination: Destination
    connection: UpstreamConnection
    reader: asyncio.Task[Exception | None]


class ConnectionPool:
    def __init__(self, enforcer: Enforcer, context: ClientContext, multiplexed: Destination | None) -> None:
        """`multiplexed` is the destination of an HTTP/2 client. Only such a client gets HTTP/2 to an origin."""
        self._enforcer, self._context, self._multiplexed = enforcer, context, multiplexed
        self._http1_only: set[Destination] = set()
        self._idle: list[tuple[Destination, UpstreamConnection]] = []
        self._shared: dict[http2.Http2Connection, _SharedConnection] = {}
        self._connect_lock = asyncio.Lock()

    @asynccontextmanager
    async def lease(
        self, destination: Destination, attempt: Attempt, *, reuse_idle: bool, share: bool
    ) -> AsyncIterator[Lease]:
        """A stream for one request. It may be on an idle HTTP/1 connection, or share an HTTP/2 one."""
        connection, shared, reused = await self._find(destination, attempt, reuse_idle, share)
        if shared:
            stream = http2.Http2Stream(shared)
            try:
                yield Lease(stream, connection, reused)
            finally:
                stream.close()
                self._close_if_spent(shared)
            return
        http1_stream = http1.OriginStream(connection.sock)
        try:
            yield Lease(http1_stream, connection, reused)
        except BaseException:
            connection.sock.close()
            raise
        if not http1_stream.reusable:
            connection.sock.close()
            return
        self._idle.append((destination, connection))
        if len(self._idle) > _MAX_IDLE:
            self._idle.pop(0)[1].sock.close()

    def close(self) -> None:
        for _, connection in self._idle:
            connection.sock.close()
        for entry in self._shared.values():
            entry.reader.cancel()

    async def _find(
        self, destination: Destination, attempt: Attempt, reuse_idle: bool, share: bool
    ) -> tuple[UpstreamConnection, http2.Http2Connection | None, bool]:
        if self._tries_http2(destination):
            async with self._connect_lock:  # Requests that come together wait to share the first connection.
                for shared, entry in list(self._shared.items()) if share else ():
                    if entry.destination == destination and await self._has_room(shared):
                        return entry.connection, shared, True
                if self._tries_http2(destination):
                    connection, is_http2 = await self._connect(destination, attempt)
                    return connection, self._share(destination, connection) if is_http2 else None, False
        while idle := next((e for e in reversed(self._idle) if e[0] == destination), None):
            self._idle.remove(idle)
            if reuse_idle and idle[1].sock.is_idle():
                return idle[1], None, True
            idle[1].sock.close()
            if not reuse_idle:  # One is enough to make room at an origin that serves few connections.
                break
        return (await self._connect(destination, attempt))[0], None, False

    def _tries_http2(self, destination: Destination) -> bool:
        """Cleartext HTTP/2 has no negotiation, so it is spoken only where the client chose it."""
        is_possible = destination.scheme == "https" or destination == self._multiplexed
        return bool(self._multiplexed) and is_possible and destination not in self._http1_only

    async def _has_room(self, shared: http2.Http2Connection) -> bool:
        """Only the first request goes out before the origin has said how many it takes at once."""
        if not shared.settled.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(shared.settled.wait(), limits.CONNECT_TIMEOUT_SECONDS)
        return shared.has_room()

    async def _connect(self, destination: Destination, attempt: Attempt) -> tuple[UpstreamConnection, bool]:
        """Also returns whether the connection speaks HTTP/2."""
        enforcer, is_http2 = self._enforcer, self._tries_http2(destination)
        if destination.scheme == "https":
            connection, protocol = await connect.open_tls(enforcer, self._context, attempt, is_http2)
            if not (is_http2 := protocol == "h2"):
                self._http1_only.add(destination)
        else:  # Cleartext HTTP/2 passes an upstream proxy only in a CONNECT tunnel.
            scheme = "https" if is_http2 else "http"
            connection = await connect.open_connection(enforcer, self._context, attempt, scheme)
        enforcer.launcher.debug(f"{attempt}: connected to {connection.address}, for HTTP/{1 + is_http2}")
        return connection, is_http2

    def _share(self, destination: Destination, connection: UpstreamConnection) -> http2.Http2Connection:
        def ended(reader: asyncio.Task[Exception | None]) -> None:
            connection.sock.close()
            del self._shared[shared]
            if not reader.cancelled():
                self._enforcer.launcher.debug(
                    f"an HTTP/2 connection to {destination.host} ended", reader.result()
                )

        shared = http2.Http2Connection(connection.sock)
        self._shared[shared] = _SharedConnection(destination, connection, asyncio.create_task(shared.run()))
        self._shared[shared].reader.add_done_callback(ended)
        return shared

    def _close_if_spent(self, shared: http2.Http2Connection) -> None:
        if (
            shared in self._shared
            and not shared.streams
            and (not shared.open or len(self._shared) > _MAX_IDLE)
        ):
            shared.open = False
            self._shared[shared].reader.cancel()
