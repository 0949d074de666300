"""Serves the HTTP/1 or HTTP/2 requests of one client connection."""

import asyncio
from contextlib import closing, suppress

from mitmproxy.net.http.http1 import assemble_response

from sandbox.egress.blocked import ANY_HOST
from sandbox.policy.matcher import Verdict

from . import checks, errors, exchange, http1, http2, limits, streams
from .access_log import Attempt
from .checks import Destination
from .enforcer import ClientContext, Enforcer
from .errors import MalformedError, ProxyError, TooLongError
from .pool import ConnectionPool
from .sockets import AsyncSocket

TOO_LONG = f"a request's headers are over the limit of {limits.MAX_HEAD_BYTES >> 10} KiB"
_LINGER_SECONDS = 2
_MAX_WATCH_PAUSE_SECONDS = 5


async def serve_http1(
    enforcer: Enforcer, context: ClientContext, sock: AsyncSocket, destination: Destination | None
) -> None:
    """`destination` is None if there was no CONNECT. Then each request names its own, in an absolute URL."""
    with (
        closing(ConnectionPool(enforcer, context, multiplexed=None)) as pool,
        closing(DisconnectWatcher()) as watcher,
    ):
        while True:
            try:
                client = http1.ClientStream(sock, await http1.read_head(sock))
                target = destination or checks.destination_of(client.request)
            except TooLongError:
                return await reject(sock, enforcer.refuse_malformed("http", TOO_LONG, 431))
            except ValueError as error:
                return await reject(sock, _refuse(enforcer, destination, error))
            watcher.watch(client)
            await exchange.forward(enforcer, context, pool, target, client)
            watcher.watch(None)
            if not client.reusable:
                return await _lingering_close(sock) if client.body_pending else sock.shutdown_write()
            await asyncio.sleep(0) if sock.buffer else await sock.wait_readable()


async def serve_http2(
    enforcer: Enforcer, context: ClientContext, sock: AsyncSocket, destination: Destination
) -> None:
    async def serve(client: http2.Http2Stream) -> None:
        with enforcer.failing_closed():
            try:
                client.read_request()
            except ValueError as error:
                await streams.send_whole(client, exchange.error_page(_refuse(enforcer, destination, error)))
            else:
                await exchange.forward(enforcer, context, pool, destination, client)

    def start(client: http2.Http2Stream) -> None:
        task = asyncio.create_task(serve(client))
        task.add_done_callback(lambda _: client.close())
        # Cancel on the next loop iteration, so that a request that is reset at once is still checked and logged.
        client.on_failure = lambda: asyncio.get_running_loop().call_soon(task.cancel)

    with closing(ConnectionPool(enforcer, context, multiplexed=destination)) as pool:
        if error := await http2.Http2Connection(sock, start).run():
            _refuse(enforcer, destination, error)
            await _lingering_close(sock)


def _refuse(enforcer: Enforcer, destination: Destination | None, error: Exception) -> ProxyError:
    enforcer.launcher.debug("a request is malformed", error)
    is_named = isinstance(error, MalformedError) or not isinstance(error, ValueError)
    cause = errors.describe(error) if is_named else "its request line or a header cannot be parsed"
    attempt = Attempt("http", *(destination[1:] if destination else (ANY_HOST, None)))
    attempt = attempt._replace(scheme=destination.scheme if destination else None)
    return enforcer.refuse(attempt, Verdict(False, f"a request is malformed: {cause}"), 400)


async def reject(sock: AsyncSocket, failure: ProxyError) -> None:
    """Send an error page and end the connection."""
    response = exchange.error_page(failure)
    response.headers["Connection"] = "close"
    if failure.status == 407:
        response.headers["Proxy-Authenticate"] = 'Basic realm="sandbox"'
    await sock.write(assemble_response(response))
    await _lingering_close(sock)


async def _lingering_close(sock: AsyncSocket) -> None:
    """Closing with input unread would reset the connection, and the client might miss our answer."""
    sock.shutdown_write()
    with suppress(TimeoutError):
        async with asyncio.timeout(_LINGER_SECONDS):
            while await sock.read():
                pass


class DisconnectWatcher:
    """Cancels an exchange whose client has gone while the origin is silent. It looks once a second."""

    def __init__(self) -> None:
        self._exchange = asyncio.current_task()
        self._client: http1.ClientStream | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._reader: asyncio.Task[None] | None = None

    def watch(self, client: http1.ClientStream | None) -> None:
        """None is for the time between two requests."""
        if self._reader:
            self._reader.cancel()
        self._client, self._reader = client, None
        if client and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(1, self._begin)

    def close(self) -> None:
        self.watch(None)
        if self._timer:
            self._timer.cancel()

    def _begin(self) -> None:
        self._timer, client = None, self._client
        if client and (client.body_pending or client.request.headers.get("upgrade")):
            self.watch(client)  # The exchange itself reads from the client.
        elif client:
            self._reader = asyncio.create_task(self._watch(client))

    async def _watch(self, client: http1.ClientStream) -> None:
        sock, pause = client.sock, 0.5
        with suppress(OSError):
            if await sock.fill():
                return
            # It has stopped sending, but may still be reading. Where that is unknown, it is until the answer starts.
            if not sock.peer_is_there and not client.response_started:
                return
            while sock.peer_is_there and sock.peer_is_there():
                await asyncio.sleep(pause := min(2 * pause, _MAX_WATCH_PAUSE_SECONDS))
        if self._exchange:
            self._exchange.cancel()
