"""Forwards one inspected HTTP request to its origin, and streams the response back."""

import asyncio

from h2.exceptions import H2Error
from mitmproxy.http import Headers, Request, Response

from sandbox.policy import hostnames
from sandbox.policy.rules import SCHEME_PORTS

from . import checks, connect, http1, secrets, streams, upstream_proxy
from .access_log import Attempt, TransferOutcome
from .checks import Destination
from .enforcer import ClientContext, Enforcer, ProxyError
from .pool import ConnectionPool, Lease

CONNECTION_ERRORS = (OSError, EOFError, ValueError, H2Error)
_RETRYABLE_METHODS = ("GET", "HEAD", "OPTIONS")


async def forward(
    enforcer: Enforcer,
    context: ClientContext,
    pool: ConnectionPool,
    destination: Destination,
    client: streams.ClientSide,
) -> None:
    """Raises one of CONNECTION_ERRORS if the client's connection can no longer be used."""
    try:
        await _Exchange(enforcer, pool, destination, client).run(context)
    except ProxyError as failure:
        if client.response_started:
            raise EOFError from None
        await send_error(client, failure)


async def send_error(client: streams.ClientSide, failure: ProxyError) -> None:
    response = error_page(failure)
    if isinstance(client, http1.ClientStream) and client.body_pending:
        client.disable_keep_alive()
    await client.send_response(response, has_body := client.request.method != "HEAD")
    if has_body:
        await client.send(response.raw_content or b"")
        await client.end(None)


def error_page(failure: ProxyError) -> Response:
    headers = {"Content-Type": "text/plain; charset=utf-8", "X-Content-Type-Options": "nosniff"}
    response = Response.make(failure.status, f"sandbox: {failure}\n".encode(), headers)
    # Many tools show the status line and nothing else.
    response.reason = "Blocked by the sandbox" if failure.status == 403 else response.reason
    return response


def _size_of(headers: Headers) -> int:
    return sum(len(name) + len(value) + 4 for name, value in headers.fields)


class _Exchange:
    _attempt: Attempt
    _outcome: TransferOutcome

    def __init__(
        self, enforcer: Enforcer, pool: ConnectionPool, destination: Destination, client: streams.ClientSide
    ) -> None:
        self._enforcer, self._pool, self._destination, self._client = enforcer, pool, destination, client
        injectable = checks.secrets_for(enforcer.settings.secrets, destination)
        self._injector = secrets.SecretInjector(injectable) if injectable else None
        self._may_upgrade = checks.may_upgrade(client.request, client.body_pending)

    async def run(self, context: ClientContext) -> None:
        enforcer, request = self._enforcer, self._client.request
        self._attempt, verdict = await enforcer.check_request(context, self._destination, request)
        headers = self._outgoing_headers(request)
        size = len(request.data.path) + _size_of(headers)
        used = {"secrets": list(self._injector.used)} if self._injector and self._injector.used else {}
        self._outcome = outcome = await enforcer.log_and_allow(self._attempt, verdict, size, **used)
        with enforcer.access_log.track(outcome):
            try:
                if not await self._send(headers, size, fresh=False):
                    await self._send(headers, size, fresh=True)
            except ProxyError as failure:
                outcome.error = str(failure).partition("\n")[0]
                raise
            except CONNECTION_ERRORS as error:
                outcome.error = connect.describe_error(error)
                message = f"the request to {self._destination.host} failed: {outcome.error}"
                raise ProxyError(502, message) from None

    def _outgoing_headers(self, request: Request) -> Headers:
        scheme, host, port = self._destination
        headers = checks.strip_hop_by_hop(request.headers)
        if not headers.get("host"):
            headers.pop("host", None)
            authority = hostnames.join_authority(host, None if port == SCHEME_PORTS[scheme] else port)
            headers.insert(0, b"Host", request.data.authority or authority.encode())
        if self._may_upgrade:
            headers.update({"Connection": "Upgrade", "Upgrade": "websocket"})
        if self._injector:
            self._injector.inject(headers)
        return headers

    async def _send(self, headers: Headers, size: int, fresh: bool) -> bool:
        """Returns False if a pooled connection turned out to be closed, and the request is safe to retry."""
        client, has_body = self._client, self._client.body_pending
        async with self._pool.lease(self._destination, self._attempt, fresh) as lease:
            self._outcome.address, self._outcome.sent = lease.connection.address, size
            request = self._outgoing_request(headers, lease.connection.upstream)
            try:
                await lease.stream.send_request(request, has_body)
                response = None if has_body else await self._final_response(lease)
            except (OSError, EOFError):
                retryable = not has_body and client.request.method in _RETRYABLE_METHODS
                if retryable and lease.reused and not fresh:
                    return False
                raise
            if response and response.status_code == 101:
                await self._switch_protocols(lease.stream, response)
                has_body = True
            if has_body:
                await self._stream_both_ways(lease, switched=response is not None)
            else:
                await self._download(lease, response)
        return True

    def _outgoing_request(self, headers: Headers, upstream: upstream_proxy.UpstreamProxy | None) -> Request:
        original, (scheme, host, port) = self._client.request.data, self._destination
        headers = Headers(headers.fields)
        if upstream and upstream.authorization:
            headers["Proxy-Authorization"] = upstream.authorization
        authority = hostnames.join_authority(host, None if port == 80 else port).encode() if upstream else b""
        target = scheme.encode(), authority, original.path
        return Request(host, port, original.method, *target, b"", headers, None, None, 0, None)

    async def _stream_both_ways(self, lease: Lease, switched: bool) -> None:
        """An origin may answer before the request is over. The exchange ends with the response."""
        download = asyncio.create_task(
            self._download_body(lease.stream) if switched else self._download(lease, None)
        )
        upload = asyncio.create_task(self._upload(lease.stream))
        try:
            await asyncio.wait((upload, download), return_when=asyncio.FIRST_COMPLETED)
            if upload.done():
                upload.result()
            await download
        finally:
            for task in (upload, download):
                if not task.cancel() and not task.cancelled():
                    task.exception()

    async def _upload(self, origin: streams.OriginSide) -> None:
        client = self._client
        while True:
            data = await client.receive()
            trailers = None if data else checks.filter_trailers(client.trailers)
            self._enforcer.require_upload(self._attempt, size := len(data) + len(bytes(trailers or b"")))
            try:
                await origin.send(data) if data else await origin.end(trailers)
            except (OSError, EOFError, H2Error):
                return  # The origin has stopped reading, and its response may say why.
            self._outcome.sent += size
            if not data:
                return

    async def _final_response(self, lease: Lease) -> Response:
        while True:
            response = await lease.stream.read_response()
            self._outcome.received += _size_of(response.headers)
            response.headers = checks.strip_hop_by_hop(response.headers)
            if self._injector:
                self._injector.redact(response.headers)
            if response.status_code >= 200 or response.status_code == 101:
                self._outcome.status = response.status_code
                if response.status_code == 407 and lease.connection.upstream:
                    raise upstream_proxy.error_for(407)
                return response
            await self._client.send_response(response, False)

    async def _download(self, lease: Lease, response: Response | None) -> None:
        response = response or await self._final_response(lease)
        if response.status_code == 101:
            raise ValueError
        bodiless = self._client.request.method == "HEAD" or response.status_code in (204, 304)
        has_body = lease.stream.body_pending and not bodiless
        if self._injector and has_body:
            self._injector.begin_body(response.headers)
        await self._client.send_response(response, has_body)
        if has_body:
            await self._download_body(lease.stream)

    async def _download_body(self, origin: streams.OriginSide) -> None:
        client, injector = self._client, self._injector
        while True:
            data = await origin.receive()
            self._outcome.received += len(data)
            for piece in injector.redact_body(data) if injector else (data,):
                await client.send(piece)
            if not data:
                break
        if injector and origin.trailers:
            injector.redact(origin.trailers)
        await client.end(origin.trailers)

    async def _switch_protocols(self, origin: streams.OriginSide, response: Response) -> None:
        client = self._client
        if not (self._may_upgrade and isinstance(client, http1.ClientStream)):
            raise ValueError
        assert isinstance(origin, http1.OriginStream)
        response.headers.update({"Connection": "Upgrade", "Upgrade": "websocket"})
        await client.send_response(response, False)
        client.response_started = True
        # WebSocket frames are not redacted: they carry their own lengths, and holding bytes back stalls them.
        self._injector = None
        client.switch_protocols()
        origin.switch_protocols()
