"""The connections to origins that one client connection has caused. No two clients share one."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from proxy import dialling, http1, http2, streams
from proxy.dialling import Line
from proxy.gate import Gate, Visitor
from proxy.ledger import Attempt

_MOST_IDLE = 16


class Place(NamedTuple):
    scheme: str
    host: str
    port: int


class Lease(NamedTuple):
    stream: streams.Origin
    line: Line
    reused: bool


class Origins:
    def __init__(self, gate: Gate, visitor: Visitor, multiplexed: bool) -> None:
        self._gate, self._visitor = gate, visitor
        self._http2 = multiplexed  # Until the origin has declined it. Such a client has only one place.
        self._idle: list[tuple[Place, Line]] = []
        self._shared: dict[http2.Connection, tuple[Line, asyncio.Task[None]]] = {}
        self._dialling = asyncio.Lock()

    @asynccontextmanager
    async def lease(self, place: Place, attempt: Attempt, fresh: bool) -> AsyncIterator[Lease]:
        line, shared, reused = await self._find(place, attempt, fresh)
        if shared:
            stream = http2.Stream(shared)
            try:
                yield Lease(stream, line, reused)
            finally:
                stream.close()
            return
        alone = http1.OriginStream(line.wire)
        try:
            yield Lease(alone, line, reused)
        except BaseException:
            line.wire.close()
            raise
        if not alone.reusable:
            line.wire.close()
            return
        self._idle.append((place, line))
        if len(self._idle) > _MOST_IDLE:
            self._idle.pop(0)[1].wire.close()

    def close(self) -> None:
        for _, line in self._idle:
            line.wire.close()
        for _, task in self._shared.values():
            task.cancel()

    async def _find(
        self, place: Place, attempt: Attempt, fresh: bool
    ) -> tuple[Line, http2.Connection | None, bool]:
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
            if entry[1].wire.is_idle():
                return entry[1], None, True
            entry[1].wire.close()
        return await self._dial(place, attempt), None, False

    async def _dial(self, place: Place, attempt: Attempt) -> Line:
        # Plain HTTP/2 has no negotiation, and passes a company's proxy only in a tunnel.
        line = await dialling.dial(
            self._gate, self._visitor, attempt, "https" if self._http2 else place.scheme
        )
        if place.scheme == "https":
            try:
                self._http2 = await dialling.secure(self._gate, attempt, line.wire, self._http2) == "h2"
            except BaseException:
                line.wire.close()
                raise
        return line

    def _share(self, line: Line) -> http2.Connection:
        def ended(_: object) -> None:
            line.wire.close()
            del self._shared[shared]

        shared = http2.Connection(line.wire)
        self._shared[shared] = line, (task := asyncio.create_task(shared.run()))
        task.add_done_callback(ended)
        return shared
