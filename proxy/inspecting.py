"""Serving the HTTP requests of one connection."""

import asyncio
from contextlib import closing, suppress

from mitmproxy.net.http.http1 import assemble_response

from proxy import exchange, http1, http2, judging, limits
from proxy.gate import FailedError, Gate, Visitor
from proxy.origins import Origins, Place
from proxy.wire import TooLongError, Wire

TOO_LONG = f"a request's headers are over the limit of {limits.HEAD >> 10} KiB"
MALFORMED = "a request is malformed, or could be read in two ways"
_LINGER_SECONDS = 2


async def serve_http1(gate: Gate, visitor: Visitor, wire: Wire, place: Place | None) -> None:
    """With no `place`, the client takes us for its proxy and each request names its own."""
    with closing(Origins(gate, visitor, multiplexed=False)) as origins:
        while True:
            try:
                client = http1.ClientStream(wire, await http1.read_head(wire))
                target = place or judging.place_of(client.request)
            except TooLongError:
                return await turn_away(wire, gate.malformed("http", TOO_LONG, 431))
            except ValueError:
                return await turn_away(wire, gate.malformed("http", MALFORMED))
            with closing(_Vigil(client)):
                await exchange.carry(gate, visitor, origins, target, client)
            if not client.reusable:
                return await _part(wire) if client.more else wire.finish()
            await asyncio.sleep(0) if wire.buffer else await wire.readable()


async def serve_http2(gate: Gate, visitor: Visitor, wire: Wire, place: Place) -> None:
    async def serve(client: http2.Stream) -> None:
        with suppress(*exchange.BROKEN):
            try:
                client.read_request()
            except ValueError:
                await exchange.explain(client, gate.malformed("http", MALFORMED))
            else:
                await exchange.carry(gate, visitor, origins, place, client)

    def start(client: http2.Stream) -> None:
        task = asyncio.create_task(serve(client))
        task.add_done_callback(lambda _: client.close())
        # Later, so that a request which is withdrawn at once is still judged and recorded.
        client.on_failure = lambda: asyncio.get_running_loop().call_soon(task.cancel)

    with closing(Origins(gate, visitor, multiplexed=True)) as origins:
        await http2.Connection(wire, start).run()


async def turn_away(wire: Wire, failure: FailedError) -> None:
    response = exchange.page(failure)
    response.headers["Connection"] = "close"
    if failure.status == 407:
        response.headers["Proxy-Authenticate"] = 'Basic realm="sandbox"'
    await wire.write(assemble_response(response))
    await _part(wire)


async def _part(wire: Wire) -> None:
    """Closing with input unread would reset the connection, and the client might miss our answer."""
    wire.finish()
    with suppress(TimeoutError):
        async with asyncio.timeout(_LINGER_SECONDS):
            while await wire.read():
                pass


class _Vigil:
    """Ends an exchange whose client has gone while the origin is silent. Quick ones never pay for it."""

    def __init__(self, client: http1.ClientStream) -> None:
        self._client, self._exchange = client, asyncio.current_task()
        self._next: asyncio.TimerHandle | asyncio.Task[None]
        self._later()

    def close(self) -> None:
        self._next.cancel()

    def _later(self) -> None:
        self._next = asyncio.get_running_loop().call_later(1, self._begin)

    def _begin(self) -> None:
        if self._client.more or self._client.request.headers.get("upgrade"):
            self._later()  # The exchange itself reads from the client.
        else:
            self._next = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        with suppress(OSError):
            if await self._client.wire.fill():
                return
        if self._exchange:
            self._exchange.cancel()
