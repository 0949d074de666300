"""What becomes of a connection to an allowed host: it is inspected, or else carried unread if the rules permit."""

import asyncio
import re
import ssl
from contextlib import closing

from sandbox.policy.matcher import Verdict, flag, host_rule
from sandbox.policy.rules import WEB_PORTS

from . import checks, connect, http2, http_server, limits, tls
from .access_log import Attempt, TransferOutcome
from .enforcer import ClientContext, Enforcer, ProxyError
from .pool import Origin
from .relay import relay
from .sockets import AsyncSocket

# In some protocols the server speaks first. A client that is silent this long may be waiting for that.
_SILENCE_SECONDS = 0.2
_HTTP = re.compile(rb"[A-Za-z_-]{1,32} (?:[^ \r\n]+ HTTP/\d\.\d\r?\n|(?:/|https?://)[^ \r\n]{4096})")
_PERHAPS_HTTP = re.compile(rb"[A-Z]{1,32}(?: (?:[/*h][^ \r\n]*(?: [HTP/0-9.]*\r?)?)?)?|\x16")


class Route:
    def __init__(
        self, enforcer: Enforcer, context: ClientContext, sock: AsyncSocket, host: str, port: int
    ) -> None:
        self._enforcer, self._context, self._sock, self._host, self._port = (
            enforcer,
            context,
            sock,
            host,
            port,
        )
        self._attempt = Attempt("tcp", host, port, call=context.call)

    async def follow(self) -> None:
        """Raises FailedError for a refusal that the client's protocol has no words for."""
        unread = self._context.rules.stream(self._host, self._port)
        silent = unread.allowed and self._port not in WEB_PORTS and not await self._speaks()
        if silent and await self._carry(self._attempt, unread, unless_client_speaks=True):
            return
        kind = await self._kind()
        if kind == "tls":
            await self._tls(unread)
        elif kind == "other":
            await self._carry(self._attempt, unread)
        else:
            await self._inspect("http", kind == "h2")

    async def _speaks(self) -> bool:
        try:
            async with asyncio.timeout(_SILENCE_SECONDS):
                return bool(await self._sock.peek())
        except TimeoutError:
            return False

    async def _kind(self) -> str:
        async with asyncio.timeout(limits.GREETING_SECONDS):
            data = await self._sock.peek()
        try:
            async with asyncio.timeout(1):
                while not _HTTP.match(data) and _PERHAPS_HTTP.fullmatch(data):
                    data = await self._sock.peek(len(data))
        except TimeoutError:
            pass
        if data.startswith(tls.HANDSHAKE):
            return "tls"
        return "h2" if data.startswith(http2.PREFACE) else "http" if _HTTP.match(data) else "other"

    async def _tls(self, unread: Verdict) -> None:
        enforcer, sock, attempt = self._enforcer, self._sock, self._attempt._replace(protocol="tls")
        try:
            async with asyncio.timeout(limits.GREETING_SECONDS):
                hello = await tls.peek_hello(sock)
        except ValueError:
            raise enforcer.refuse(attempt, Verdict(False, "the TLS handshake is malformed")) from None
        if hello.name and not checks.agrees(hello.name, self._host):
            raise enforcer.refuse(
                attempt, Verdict(False, "the TLS handshake names another host than its connection")
            )
        if self._context.rules.tunnels(self._host, self._port):
            await self._carry(attempt, unread)
            return
        tunnel = flag("tunnel", host_rule(self._host, self._port))
        not_http = Verdict(False, "this is not HTTP, so it cannot be inspected", fix=tunnel)
        if hello.protocols and not {b"h2", b"http/1.1", b"http/1.0"} & set(hello.protocols):
            raise enforcer.refuse(attempt, not_http)
        assert enforcer.settings.authority
        try:
            async with asyncio.timeout(limits.GREETING_SECONDS):
                protocol = await sock.start_tls(tls.facing_client(enforcer.settings.authority, self._host))
        except ssl.SSLError as error:
            if "ALERT" not in (error.reason or "") and "BAD_RECORD_MAC" not in (error.reason or ""):
                raise
            reason = "the client does not accept the sandbox's certificate, so it cannot be inspected"
            raise enforcer.refuse(attempt, Verdict(False, reason, fix=tunnel)) from None
        if not protocol and await sock.fill() and not re.match(rb"\s*[A-Za-z]", sock.buffer):
            raise enforcer.refuse(attempt, not_http)
        await self._inspect("https", protocol == "h2")

    async def _inspect(self, scheme: str, is_http2: bool) -> None:
        serve = http_server.serve_http2 if is_http2 else http_server.serve_http1
        await serve(self._enforcer, self._context, self._sock, Origin(scheme, self._host, self._port))

    async def _carry(self, attempt: Attempt, verdict: Verdict, unless_client_speaks: bool = False) -> bool:
        """False if nothing was carried, because the client turned out to speak something that we read."""
        enforcer = self._enforcer
        outcome = await enforcer.enter(attempt, verdict, tunnelled=True)
        with enforcer.access_log.following(outcome):
            try:
                line = await connect.dial(enforcer, self._context, attempt)
            except ProxyError as failure:
                outcome.error = str(failure).partition("\n")[0]
                if failure.status == 502:  # The client sees only a closed connection.
                    enforcer.access_log.report(attempt, Verdict(False, outcome.error))
                raise
            with closing(line.sock):
                outcome.address = line.address
                spoke = unless_client_speaks and await self._client_is_first(line.sock)
                if spoke and await self._kind() != "other":
                    return False
                await self._relay(attempt, line.sock, outcome)
        return True

    async def _client_is_first(self, origin: AsyncSocket) -> bool:
        waits = [asyncio.create_task(each.ready()) for each in (self._sock, origin)]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            return waits[0].done()
        finally:
            for wait in waits:
                wait.cancel()

    async def _relay(self, attempt: Attempt, origin: AsyncSocket, outcome: TransferOutcome) -> None:
        if not await relay(self._sock, origin, outcome, self._enforcer.may_upload):
            outcome.error = "the upload limit was reached"
            raise self._enforcer.refuse(attempt, self._enforcer.over_budget())
