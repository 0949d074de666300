"""Serving the HTTP requests of one connection."""

import asyncio
from contextlib import closing, suppress

from mitmproxy.net.http.http1 import assemble_response

from . import checks, exchange, http1, http2, limits
from .enforcer import ClientContext, Enforcer, ProxyError
from .pool import ConnectionPool, Origin
from .sockets import AsyncSocket, TooLongError

TOO_LONG = f"a request's headers are over the limit of {limits.HEAD >> 10} KiB"
MALFORMED = "a request is malformed, or could be read in two ways"
_LINGER_SECONDS = 2


async def serve_http1(
    enforcer: Enforcer, context: ClientContext, sock: AsyncSocket, place: Origin | None
) -> None:
    """With no `place`, the client takes us for its proxy and each request names its own."""
    with closing(ConnectionPool(enforcer, context, multiplexed=False)) as origins:
        while True:
            try:
                client = http1.ClientStream(sock, await http1.read_head(sock))
                target = place or checks.place_of(client.request)
            except TooLongError:
                return await reject(sock, enforcer.malformed("http", TOO_LONG, 431))
            except ValueError:
                return await reject(sock, enforcer.malformed("http", MALFORMED))
            with closing(DisconnectWatcher(client)):
                await exchange.forward(enforcer, context, origins, target, client)
            if not client.reusable:
                return await _lingering_close(sock) if client.more else sock.finish()
            await asyncio.sleep(0) if sock.buffer else await sock.readable()


async def serve_http2(enforcer: Enforcer, context: ClientContext, sock: AsyncSocket, place: Origin) -> None:
    async def serve(client: http2.Http2Stream) -> None:
        with suppress(*exchange.BROKEN):
            try:
                client.read_request()
            except ValueError:
                await exchange.explain(client, enforcer.malformed("http", MALFORMED))
            else:
                await exchange.forward(enforcer, context, origins, place, client)

    def start(client: http2.Http2Stream) -> None:
        task = asyncio.create_task(serve(client))
        task.add_done_callback(lambda _: client.close())
        # Later, so that a request which is withdrawn at once is still judged and recorded.
        client.on_failure = lambda: asyncio.get_running_loop().call_soon(task.cancel)

    with closing(ConnectionPool(enforcer, context, multiplexed=True)) as origins:
        await http2.Http2Connection(sock, start).run()


async def reject(sock: AsyncSocket, failure: ProxyError) -> None:
    response = exchange.page(failure)
    response.headers["Connection"] = "close"
    if failure.status == 407:
        response.headers["Proxy-Authenticate"] = 'Basic realm="sandbox"'
    await sock.write(assemble_response(response))
    await _lingering_close(sock)


async def _lingering_close(sock: AsyncSocket) -> None:
    """Closing with input unread would reset the connection, and the client might miss our answer."""
    sock.finish()
    with suppress(TimeoutError):
        async with asyncio.timeout(_LINGER_SECONDS):
            while await sock.read():
                pass


class DisconnectWatcher:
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
            if await self._client.sock.fill():
                return
        if self._exchange:
            self._exchange.cancel()
