"""Forwards one inspected HTTP request to its origin, and streams the response back."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from mitmproxy.http import Request, Response

from sandbox.policy import hostnames
from sandbox.policy.matcher import Verdict

from . import checks, errors, http1, http2, limits, messages, secrets, streams, upstream_proxy
from .access_log import Attempt, TransferOutcome
from .addons import AddonFilter, AddonRefusalError
from .capture import CaptureFilter
from .checks import Destination
from .enforcer import ClientContext, Enforcer
from .errors import CONNECTION_ERRORS, MalformedError, NoResponseError, ProxyError, UnprocessedError
from .pool import ConnectionPool, Lease
from .websocket import WebSocketRedactor

Client = http1.ClientStream | http2.Http2Stream
_UNASKED_SWITCH = "it switched to a protocol that was not asked for"
_MAX_TRIES = 8
_SHARED_TRIES = 2  # After these, a request that keeps being turned away gets a connection of its own.


async def forward(
    enforcer: Enforcer, context: ClientContext, pool: ConnectionPool, destination: Destination, client: Client
) -> None:
    """Raises one of CONNECTION_ERRORS if the client's connection, or its HTTP/2 stream, can no longer be used."""
    cleanup: list[Callable[[], object]] = []
    try:
        await _Exchange(enforcer, context, pool, destination, client, cleanup).run()
    finally:
        for step in reversed(cleanup):
            step()


def error_page(failure: ProxyError) -> Response:
    headers = {"Content-Type": "text/plain; charset=utf-8", "X-Content-Type-Options": "nosniff"}
    response = Response.make(failure.status, f"sandbox: {failure}\n".encode(errors="replace"), headers)
    # Many tools show the status line and nothing else.
    response.reason = "Blocked by the sandbox" if failure.status == 403 else response.reason
    return response


class _Exchange:
    _attempt: Attempt
    _outcome: TransferOutcome

    def __init__(
        self,
        enforcer: Enforcer,
        context: ClientContext,
        pool: ConnectionPool,
        destination: Destination,
        client: Client,
        cleanup: list[Callable[[], object]],
    ) -> None:
        self._enforcer, self._context, self._pool, self._cleanup = enforcer, context, pool, cleanup
        self._destination, self._stream = destination, client
        self._client: streams.ClientSide = client  # The stream as it is after any addons and the capture.
        self._addons: AddonFilter | None = None
        self._capture: CaptureFilter | None = None
        self._injector: secrets.SecretInjector | None = None
        self._withheld: secrets.WithheldHeaders | None = None
        self._was_reused = self._is_for_client_to_retry = False
        self._replay: limits.KeptBytes | None = None  # The body so far, while an origin may yet turn it away.

    async def run(self) -> None:
        try:
            try:
                verdict = await self._check()
                self._start_capture()
                if not verdict.allowed:
                    await self._search_refused_body(verdict)
                await self._log_and_send(verdict)
            except AddonRefusalError as refusal:
                if not refusal.response:
                    raise
                self._enforcer.refuse(self._attempt, Verdict(False, str(refusal)))
                await self._respond(refusal.response)
        except AddonRefusalError as refusal:
            await self._fail(self._enforcer.refuse(self._attempt, Verdict(False, str(refusal))))
        except ProxyError as failure:
            await self._fail(failure)

    async def _check(self) -> Verdict:
        """Addons see only an allowed request, and what they make of it must be allowed too."""
        enforcer, context = self._enforcer, self._context
        checks.drop_connection_options(request := self._stream.request)
        checks.normalise_request(request, self._destination)
        self._attempt, verdict = await enforcer.check_request(context, self._destination, request)
        if context.is_host and (enforcer.addons or enforcer.capture):
            self._withheld = secrets.WithheldHeaders(request.headers, self._destination)
        if verdict.allowed and enforcer.addons:
            self._client = self._addons = addons = AddonFilter(enforcer.addons, self._stream)
            self._cleanup.append(addons.close)
            self._destination = await addons.run_request_hooks()
            self._attempt, verdict = await enforcer.check_request(context, self._destination, addons.request)
            if not verdict.allowed:
                verdict = verdict._replace(reason=f"as an addon edited it, {verdict.reason}")
        return verdict

    async def _search_refused_body(self, verdict: Verdict) -> None:
        """Look for placeholders in as much of the body as comes at once. None of it is kept or sent."""
        known, stream, body = self._enforcer.settings.secrets, self._stream, b""
        if not (known and stream.body_pending) or self._addons or "expect" in stream.request.headers:
            return
        try:
            with suppress(*CONNECTION_ERRORS):
                async with asyncio.timeout(limits.REFUSED_BODY_SECONDS):
                    while len(body) < limits.MAX_READ_BYTES and (data := await stream.receive()):
                        body += data
                        await asyncio.sleep(0)  # Or tiny chunks would keep the timeout from firing.
        except asyncio.CancelledError:  # A client must not escape the log by leaving.
            self._enforcer.refuse(
                self._attempt.with_misused(checks.misused(known, self._attempt.host, body)), verdict
            )
            raise
        self._attempt = self._attempt.with_misused(checks.misused(known, self._attempt.host, body))

    def _start_capture(self) -> None:
        if self._enforcer.capture and not self._capture:
            self._client = self._capture = CaptureFilter(self._enforcer.capture, self._client)
            self._cleanup.append(self._capture.close)

    async def _fail(self, failure: ProxyError) -> None:
        self._start_capture()
        for watcher in filter(None, (self._capture, self._addons)):
            watcher.on_error(str(failure).partition("\n")[0])
        if self._stream.response_started:
            raise EOFError
        await self._respond(error_page(failure))

    async def _respond(self, response: Response) -> None:
        """In the origin's place."""
        self._start_capture()
        if isinstance(self._stream, http1.ClientStream) and self._stream.body_pending:
            self._stream.disable_keep_alive()
        await streams.send_whole(self._client, response)

    async def _log_and_send(self, verdict: Verdict) -> None:
        """An origin may close an idle connection just as a request arrives, and then nobody can tell whether it acted.

        An HTTP/1 client is shown the same on its own connection, and decides as it would without us. That cannot be
        shown to an HTTP/2 client. So a request of its that asks for no change is logged and sent once more, and
        any other never goes on an idle connection.
        """
        request, is_http1 = self._outgoing_request(verdict), isinstance(self._stream, http1.ClientStream)
        is_safe = not (is_http1 or self._client.body_pending) and checks.is_safe(request)
        try:
            try:
                await self._log_and_send_once(verdict, request, reuse_idle=is_http1 or is_safe)
            except NoResponseError:
                if self._was_reused and is_http1:
                    self._is_for_client_to_retry = True
                if not (self._was_reused and is_safe):
                    raise
                await self._log_and_send_once(verdict, request, reuse_idle=False)
        except CONNECTION_ERRORS as error:
            if self._is_for_client_to_retry:
                raise EOFError from None
            raise ProxyError(
                502, f"the request to {self._attempt.host} failed: {errors.describe(error)}"
            ) from None

    async def _log_and_send_once(self, verdict: Verdict, request: Request, reuse_idle: bool) -> None:
        enforcer, size = self._enforcer, len(request.data.path) + messages.size(request.headers)
        fields: dict[str, object] = {}
        if self._injector and self._injector.used:
            fields["secrets"] = list(self._injector.used)
        if self._addons and self._addons.editors:
            fields["edited_by"] = self._addons.editors
        self._outcome = outcome = await enforcer.log_and_allow(self._attempt, verdict, size, **fields)
        self._placeholders = secrets.PlaceholderWatch(enforcer, self._destination, outcome)
        self._placeholders.check_head(request)
        if self._capture:
            self._capture.outcome = outcome
        with enforcer.access_log.track(outcome):
            try:
                await self._send_until_taken(request, size, reuse_idle)
            except (ProxyError, AddonRefusalError) as failure:
                outcome.error = str(failure).partition("\n")[0]
                raise
            except CONNECTION_ERRORS as error:
                outcome.error = errors.describe(error)
                enforcer.launcher.debug(f"{self._attempt} failed", error)
                raise

    def _outgoing_request(self, verdict: Verdict) -> Request:
        """With the real secrets in it, unless it is only observed: observing must not widen what a secret can do."""
        original, (scheme, host, port) = self._client.request, self._destination
        headers, path = checks.strip_hop_by_hop(original.headers), original.data.path
        if self._withheld:
            self._withheld.restore(headers, self._destination)
        if b"trailers" in messages.list_items(original.headers, b"te"):  # gRPC insists on this.
            headers["TE"] = "trailers"
        is_http1 = isinstance(self._stream, http1.ClientStream)
        self._may_upgrade = is_http1 and checks.may_upgrade(original, self._client.body_pending)
        settings, for_host = self._enforcer.settings, []
        if settings.secrets:
            is_local = checks.is_local(settings, self._destination)
            for_host = checks.secrets_for(settings.secrets, self._destination, is_local)
        if injectable := [each for each in for_host if checks.is_in_scope(each, self._destination, original)]:
            self._injector = secrets.SecretInjector(injectable, redact_only=verdict.observed)
            self._injector.inject(headers)
            path = self._injector.inject_into_url(path)
        if self._may_upgrade:
            headers.update({"Connection": "Upgrade", "Upgrade": "websocket"})
            if self._injector or self._capture:  # They cannot read compressed messages.
                headers.pop("sec-websocket-extensions", None)
        target = scheme.encode(), b"", path
        return messages.request(host, port, original.data.method, *target, b"", headers)

    async def _send_until_taken(self, request: Request, size: int, reuse_idle: bool) -> None:
        """Send again what an HTTP/2 origin has promised that it did not act on."""
        stream, has_body = self._stream, self._client.body_pending
        for tries in range(1, _MAX_TRIES + 1):
            leased = self._pool.lease(
                self._destination, self._attempt, reuse_idle=reuse_idle, share=tries <= _SHARED_TRIES
            )
            async with leased as lease:
                self._was_reused = lease.reused
                try:
                    await self._send(lease, request, has_body, size)
                    return
                except UnprocessedError as error:
                    if tries == _MAX_TRIES or (self._replay and not self._replay.is_whole):
                        assert isinstance(stream, http2.Http2Stream)
                        stream.reset_code, self._is_for_client_to_retry = ErrorCodes.REFUSED_STREAM, True
                        raise
                    self._enforcer.launcher.debug(f"{self._attempt} is sent again: {error}")
            self._enforcer.require_upload(self._attempt, size)
            await asyncio.sleep(0.05 * max(0, tries - _SHARED_TRIES))

    async def _send(self, lease: Lease, request: Request, has_body: bool, size: int) -> None:
        self._outcome.address = lease.connection.address
        self._outcome.sent += size
        request.headers = messages.headers((headers := request.headers).fields)
        if upstream := lease.connection.upstream:
            request.authority = hostnames.join_authority(
                request.host, None if request.port == 80 else request.port
            )
            if upstream.authorization:
                request.headers["Proxy-Authorization"] = upstream.authorization
        try:
            await lease.stream.send_request(request, has_body)
        finally:
            request.headers = headers
        if has_body:
            if isinstance(lease.stream, http2.Http2Stream) and not self._replay:
                self._replay = limits.KeptBytes(limits.MAX_REPLAY_BYTES, share=0.2)
                self._cleanup.append(self._replay.release)
            await self._stream_both_ways(lease, switched=False)
        elif (response := await self._final_response(lease)).status_code == 101:
            await self._switch_protocols(lease.stream, response)
            await self._stream_both_ways(lease, switched=True)
        else:
            await self._download(lease, response)

    async def _stream_both_ways(self, lease: Lease, switched: bool) -> None:
        """An origin may answer before the request is over. The exchange ends with the response."""
        download = asyncio.create_task(
            self._download_messages(lease.stream) if switched else self._download(lease, None)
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
        data = bytes(self._replay.data) if self._replay else b""
        while True:
            data = data or await self._receive_from_client()
            trailers = None if data else checks.filter_trailers(self._client.trailers)
            self._placeholders.check_body(data or bytes(trailers or b""))
            self._enforcer.require_upload(self._attempt, size := len(data) + len(bytes(trailers or b"")))
            self._outcome.sent += size
            try:
                await origin.send(data) if data else await origin.end(trailers)
            except (OSError, EOFError, H2Error):
                return  # The origin has stopped reading, and its response may say why.
            if not data:
                return
            data = b""

    async def _receive_from_client(self) -> bytes:
        try:
            data = await self._client.receive()
        except MalformedError as error:
            raise ProxyError(400, str(error)) from None
        except (OSError, EOFError):
            raise ProxyError(400, "the client left before the end of its request") from None
        if self._replay:
            self._replay.add(data)
        return data

    async def _final_response(self, lease: Lease) -> Response:
        while True:
            response = await lease.stream.read_response()
            if self._replay:
                self._replay.release()
            self._outcome.received += messages.size(response.headers)
            response.headers = checks.strip_hop_by_hop(response.headers)
            if self._injector:
                self._injector.redact_head(response)
            if response.status_code >= 200 or response.status_code == 101:
                self._outcome.status = response.status_code
                if response.status_code == 407 and lease.connection.upstream:
                    raise upstream_proxy.error_for(407)
                return response
            await self._client.send_response(response, False)

    async def _download(self, lease: Lease, response: Response | None) -> None:
        client, origin, injector = self._client, lease.stream, self._injector
        response = response or await self._final_response(lease)
        if response.status_code == 101:
            raise MalformedError(_UNASKED_SWITCH)
        has_body = origin.body_pending and streams.may_have_body(client.request, response)
        if injector and has_body:
            injector.begin_body(response.headers)
        left = messages.content_length(response.headers) or -1
        if isinstance(client, http1.ClientStream) and isinstance(origin, http1.OriginStream):
            client.is_body_at_hand = origin.is_body_at_hand and not injector  # That may fail on the body.
        await client.send_response(response, has_body)
        while has_body and not (self._addons and self._addons.is_replaced):
            data = await origin.receive()
            self._outcome.received += len(data)
            for piece in injector.redact_body(data) if injector else filter(None, [data]):
                await client.send(piece)
            left -= len(data)
            self._outcome.is_complete = left == 0
            if not data:
                trailers = origin.trailers and checks.strip_hop_by_hop(origin.trailers)
                if injector and trailers:
                    injector.redact(trailers)
                await client.end(trailers)
                return

    async def _switch_protocols(self, origin: streams.OriginSide, response: Response) -> None:
        stream = self._stream
        if not (self._may_upgrade and isinstance(stream, http1.ClientStream)):
            raise MalformedError(_UNASKED_SWITCH)
        assert isinstance(origin, http1.OriginStream)
        response.headers.update({"Connection": "Upgrade", "Upgrade": "websocket"})
        await self._client.send_response(response, False)
        stream.response_started = True
        stream.switch_protocols()
        origin.switch_protocols()

    async def _download_messages(self, origin: streams.OriginSide) -> None:
        redactor = self._injector and WebSocketRedactor(self._injector)
        while data := await origin.receive():
            self._outcome.received += len(data)
            await self._client.send(redactor.redact(data) if redactor else data)
        await self._client.end(None)
