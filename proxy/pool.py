"""The connections to origins that one client connection has caused. No two clients share one."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from . import connect, http1, http2, streams
from .access_log import Attempt
from .connect import UpstreamConnection
from .enforcer import ClientContext, Enforcer

_MOST_IDLE = 16


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int


class Lease(NamedTuple):
    stream: streams.OriginSide
    line: UpstreamConnection
    reused: bool


class ConnectionPool:
    def __init__(self, enforcer: Enforcer, context: ClientContext, multiplexed: bool) -> None:
        self._enforcer, self._context = enforcer, context
        self._http2 = multiplexed  # Until the origin has declined it. Such a client has only one place.
        self._idle: list[tuple[Origin, UpstreamConnection]] = []
        self._shared: dict[http2.Http2Connection, tuple[UpstreamConnection, asyncio.Task[None]]] = {}
        self._dialling = asyncio.Lock()

    @asynccontextmanager
    async def lease(self, place: Origin, attempt: Attempt, fresh: bool) -> AsyncIterator[Lease]:
        line, shared, reused = await self._find(place, attempt, fresh)
        if shared:
            stream = http2.Http2Stream(shared)
            try:
                yield Lease(stream, line, reused)
            finally:
                stream.close()
            return
        alone = http1.OriginStream(line.sock)
        try:
            yield Lease(alone, line, reused)
        except BaseException:
            line.sock.close()
            raise
        if not alone.reusable:
            line.sock.close()
            return
        self._idle.append((place, line))
        if len(self._idle) > _MOST_IDLE:
            self._idle.pop(0)[1].sock.close()

    def close(self) -> None:
        for _, line in self._idle:
            line.sock.close()
        for _, task in self._shared.values():
            task.cancel()

    async def _find(
        self, place: Origin, attempt: Attempt, fresh: bool
    ) -> tuple[UpstreamConnection, http2.Http2Connection | None, bool]:
        if self._http2:
            async with self._dialling:  # Requests that come together wait to share the first connection.
                for shared, (line, _) in self._shared.items():
                    if shared.has_room():
                        return line, shared, True
                if self._http2:
                    line = await self._dial(place, attempt)
                    return line, self._share(line) if self._http2 else None, False
        while not fresh and (entry := next((e for e in reversed(self._idle) if e[0] == place), None)):
            self._idle.remove(entry)
            if entry[1].sock.is_idle():
                return entry[1], None, True
            entry[1].sock.close()
        return await self._dial(place, attempt), None, False

    async def _dial(self, place: Origin, attempt: Attempt) -> UpstreamConnection:
        # Plain HTTP/2 has no negotiation, and passes a company's proxy only in a tunnel.
        line = await connect.dial(
            self._enforcer, self._context, attempt, "https" if self._http2 else place.scheme
        )
        if place.scheme == "https":
            try:
                self._http2 = await connect.secure(self._enforcer, attempt, line.sock, self._http2) == "h2"
            except BaseException:
                line.sock.close()
                raise
        return line

    def _share(self, line: UpstreamConnection) -> http2.Http2Connection:
        def ended(_: object) -> None:
            line.sock.close()
            del self._shared[shared]

        shared = http2.Http2Connection(line.sock)
        self._shared[shared] = line, (task := asyncio.create_task(shared.run()))
        task.add_done_callback(ended)
        return shared
