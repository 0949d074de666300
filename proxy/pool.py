"""The pool of origin connections for one client connection. No two clients share a connection."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from . import connect, http1, http2, streams
from .access_log import Attempt
from .checks import Destination
from .connect import UpstreamConnection
from .enforcer import ClientContext, Enforcer

_MAX_IDLE = 16


class Lease(NamedTuple):
    stream: streams.OriginSide
    connection: UpstreamConnection
    reused: bool


class ConnectionPool:
    def __init__(self, enforcer: Enforcer, context: ClientContext, multiplexed: bool) -> None:
        self._enforcer, self._context = enforcer, context
        # True until the origin declines HTTP/2. A multiplexed client has only one destination.
        self._http2 = multiplexed
        self._idle: list[tuple[Destination, UpstreamConnection]] = []
        self._shared: dict[http2.Http2Connection, tuple[UpstreamConnection, asyncio.Task[None]]] = {}
        self._connect_lock = asyncio.Lock()

    @asynccontextmanager
    async def lease(self, destination: Destination, attempt: Attempt, fresh: bool) -> AsyncIterator[Lease]:
        """A stream for one request. With `fresh`, no idle HTTP/1 connection is reused."""
        connection, shared, reused = await self._find(destination, attempt, fresh)
        if shared:
            stream = http2.Http2Stream(shared)
            try:
                yield Lease(stream, connection, reused)
            finally:
                stream.close()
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
        for _, task in self._shared.values():
            task.cancel()

    async def _find(
        self, destination: Destination, attempt: Attempt, fresh: bool
    ) -> tuple[UpstreamConnection, http2.Http2Connection | None, bool]:
        if self._http2:
            async with self._connect_lock:  # Requests that come together wait to share the first connection.
                for shared, (connection, _) in self._shared.items():
                    if shared.has_room():
                        return connection, shared, True
                if self._http2:
                    connection = await self._connect(destination, attempt)
                    return connection, self._share(connection) if self._http2 else None, False
        while not fresh and (entry := next((e for e in reversed(self._idle) if e[0] == destination), None)):
            self._idle.remove(entry)
            if entry[1].sock.is_idle():
                return entry[1], None, True
            entry[1].sock.close()
        return await self._connect(destination, attempt), None, False

    async def _connect(self, destination: Destination, attempt: Attempt) -> UpstreamConnection:
        # Cleartext HTTP/2 has no negotiation, and passes an upstream proxy only in a CONNECT tunnel.
        connection = await connect.open_connection(
            self._enforcer, self._context, attempt, "https" if self._http2 else destination.scheme
        )
        if destination.scheme == "https":
            try:
                self._http2 = (
                    await connect.start_tls(self._enforcer, attempt, connection.sock, self._http2) == "h2"
                )
            except BaseException:
                connection.sock.close()
                raise
        return connection

    def _share(self, connection: UpstreamConnection) -> http2.Http2Connection:
        def ended(_: object) -> None:
            connection.sock.close()
            del self._shared[shared]

        shared = http2.Http2Connection(connection.sock)
        self._shared[shared] = connection, (task := asyncio.create_task(shared.run()))
        task.add_done_callback(ended)
        return shared
