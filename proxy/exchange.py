"""One inspected request, from its verdict to the last byte of its response."""

import asyncio

from h2.exceptions import H2Error
from mitmproxy.http import Headers, Request, Response

from sandbox.policy import hostnames
from sandbox.policy.rules import SCHEME_PORTS

from . import checks, connect, http1, secrets, streams, upstream_proxy
from .access_log import Attempt, TransferOutcome
from .enforcer import ClientContext, Enforcer, ProxyError
from .pool import ConnectionPool, Lease, Origin

BROKEN = (OSError, EOFError, ValueError, H2Error)
_REPEATABLE = ("GET", "HEAD", "OPTIONS")


async def forward(
    enforcer: Enforcer,
    context: ClientContext,
    origins: ConnectionPool,
    place: Origin,
    client: streams.ClientSide,
) -> None:
    """Raises one of BROKEN if the client's connection can no longer be used."""
    try:
        await _Exchange(enforcer, origins, place, client).run(context)
    except ProxyError as failure:
        if client.answered:
            raise EOFError from None
        await explain(client, failure)


async def explain(client: streams.ClientSide, failure: ProxyError) -> None:
    response = page(failure)
    if isinstance(client, http1.ClientStream) and client.more:
        client.last()
    await client.respond(response, more := client.request.method != "HEAD")
    if more:
        await client.send(response.raw_content or b"")
        await client.end(None)


def page(failure: ProxyError) -> Response:
    headers = {"Content-Type": "text/plain; charset=utf-8", "X-Content-Type-Options": "nosniff"}
    response = Response.make(failure.status, f"sandbox: {failure}\n".encode(), headers)
    # Many tools show the status line and nothing else.
    response.reason = "Blocked by the sandbox" if failure.status == 403 else response.reason
    return response


class _Exchange:
    _attempt: Attempt
    _outcome: TransferOutcome

    def __init__(
        self, enforcer: Enforcer, origins: ConnectionPool, place: Origin, client: streams.ClientSide
    ) -> None:
        self._enforcer, self._origins, self._place, self._client = enforcer, origins, place, client
        held = secrets.for_host(enforcer.settings.secrets, place.host, place.port)
        self._swap = secrets.SecretInjector(held) if held and place.scheme == "https" else None
        # Any other upgrade, as to plain HTTP/2, would carry requests that we do not see.
        self._websocket = client.request.headers.get("upgrade", "").lower() == "websocket" and not client.more

    async def run(self, context: ClientContext) -> None:
        enforcer, request = self._enforcer, self._client.request
        self._attempt, verdict = await checks.judge(enforcer, context, self._place, request)
        headers = self._outgoing(request)
        size = len(request.data.path) + sum(len(name) + len(value) + 4 for name, value in headers.fields)
        if verdict.allowed and not enforcer.may_upload(size):
            verdict = enforcer.over_budget()
        used = {"secrets": list(self._swap.used)} if self._swap and self._swap.used else {}
        self._outcome = outcome = await enforcer.enter(self._attempt, verdict, **used)
        with enforcer.access_log.following(outcome):
            try:
                if not await self._try(headers, size, fresh=False):
                    await self._try(headers, size, fresh=True)
            except ProxyError as failure:
                outcome.error = str(failure).partition("\n")[0]
                raise
            except BROKEN as error:
                outcome.error = connect.cause(error)
                raise ProxyError(502, f"the request to {self._place.host} failed: {outcome.error}") from None

    def _outgoing(self, request: Request) -> Headers:
        scheme, host, port = self._place
        headers = streams.end_to_end(request.headers)
        if not headers.get("host"):
            headers.pop("host", None)
            named = hostnames.join_authority(host, None if port == SCHEME_PORTS[scheme] else port)
            headers.insert(0, b"Host", request.data.authority or named.encode())
        if self._websocket:
            headers.update({"Connection": "Upgrade", "Upgrade": "websocket"})
        if self._swap:
            self._swap.put_in(headers)
        return headers

    async def _try(self, headers: Headers, size: int, fresh: bool) -> bool:
        """False if a kept connection turned out to be closed, and the request can safely be sent again."""
        client, bodied = self._client, self._client.more
        async with self._origins.lease(self._place, self._attempt, fresh) as lease:
            self._outcome.address, self._outcome.sent = lease.line.address, size
            try:
                await lease.stream.ask(self._request(headers, lease.line.parent), bodied)
                response = None if bodied else await self._final_response(lease)
            except (OSError, EOFError):
                if lease.reused and not fresh and not bodied and client.request.method in _REPEATABLE:
                    return False
                raise
            if response and response.status_code == 101:
                await self._switch(lease.stream, response)
                bodied = True
            if bodied:
                await self._both_ways(lease, switched=response is not None)
            else:
                await self._download(lease, response)
        return True

    def _request(self, headers: Headers, parent: upstream_proxy.UpstreamProxy | None) -> Request:
        asked, (scheme, host, port) = self._client.request.data, self._place
        headers = Headers(headers.fields)
        if parent and parent.authorization:
            headers["Proxy-Authorization"] = parent.authorization
        authority = hostnames.join_authority(host, None if port == 80 else port).encode() if parent else b""
        return Request(
            host,
            port,
            asked.method,
            scheme.encode(),
            authority,
            asked.path,
            b"",
            headers,
            None,
            None,
            0,
            None,
        )

    async def _both_ways(self, lease: Lease, switched: bool) -> None:
        """An origin may answer before the request is over. The exchange ends with the response."""
        down = asyncio.create_task(self._body(lease.stream) if switched else self._download(lease, None))
        up = asyncio.create_task(self._upload(lease.stream))
        try:
            await asyncio.wait((up, down), return_when=asyncio.FIRST_COMPLETED)
            if up.done():
                up.result()
            await down
        finally:
            for task in (up, down):
                if not task.cancel() and not task.cancelled():
                    task.exception()

    async def _upload(self, origin: streams.OriginSide) -> None:
        client = self._client
        while True:
            data = await client.receive()
            trailers = None if data else streams.request_trailers(client.trailers)
            if not self._enforcer.may_upload(size := len(data) + len(bytes(trailers or b""))):
                raise self._enforcer.refuse(self._attempt, self._enforcer.over_budget())
            try:
                await origin.send(data) if data else await origin.end(trailers)
            except (OSError, EOFError, H2Error):
                return  # It has stopped reading, and its response may say why.
            self._outcome.sent += size
            if not data:
                return

    async def _final_response(self, lease: Lease) -> Response:
        while True:
            response = await lease.stream.response()
            self._outcome.received += sum(
                len(name) + len(value) + 4 for name, value in response.headers.fields
            )
            response.headers = streams.end_to_end(response.headers)
            if self._swap:
                self._swap.take_out(response.headers)
            if response.status_code >= 200 or response.status_code == 101:
                self._outcome.status = response.status_code
                if response.status_code == 407 and lease.line.parent:
                    raise upstream_proxy.refusal(407)
                return response
            await self._client.respond(response, False)

    async def _download(self, lease: Lease, response: Response | None) -> None:
        response = response or await self._final_response(lease)
        if response.status_code == 101:
            raise ValueError
        bodiless = self._client.request.method == "HEAD" or response.status_code in (204, 304)
        more = lease.stream.more and not bodiless
        if self._swap and more:
            self._swap.begin_body(response.headers)
        await self._client.respond(response, more)
        if more:
            await self._body(lease.stream)

    async def _body(self, origin: streams.OriginSide) -> None:
        client, swap = self._client, self._swap
        while True:
            data = await origin.receive()
            self._outcome.received += len(data)
            for piece in swap.body(data) if swap else (data,):
                await client.send(piece)
            if not data:
                break
        if swap and origin.trailers:
            swap.take_out(origin.trailers)
        await client.end(origin.trailers)

    async def _switch(self, origin: streams.OriginSide, response: Response) -> None:
        client = self._client
        if not (self._websocket and isinstance(client, http1.ClientStream)):
            raise ValueError
        assert isinstance(origin, http1.OriginStream)
        response.headers.update({"Connection": "Upgrade", "Upgrade": "websocket"})
        await client.respond(response, False)
        client.answered = True
        self._swap = None  # Frames have lengths of their own, and holding bytes back would stall them.
        client.switch()
        origin.switch()
