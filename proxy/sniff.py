"""Detects the protocol of a connection to an allowed host, and inspects it or, if the rules permit, relays it."""

import asyncio
import re
import ssl
import sys
from contextlib import closing

from sandbox.policy.matcher import Verdict, flag, host_rule
from sandbox.policy.rules import WEB_PORTS

from . import checks, connect, http2, http_server, limits, tls
from .access_log import Attempt
from .checks import Destination
from .enforcer import ClientContext, Enforcer
from .errors import ProxyError
from .relay import relay_and_count
from .sockets import AsyncSocket

# In some protocols the server speaks first. A client that is silent this long may be waiting for that.
_SILENCE_SECONDS = 0.2
_HTTP = re.compile(rb"[A-Za-z_-]{1,32} (?:[^ \r\n]+ HTTP/\d\.\d\r?\n|(?:/|https?://)[^ \r\n]{4096})")
_INCOMPLETE = re.compile(rb"[A-Z]{1,32}(?: (?:[/*h][^ \r\n]*(?: [HTP/0-9.]*\r?)?)?)?|\x16")


class ProtocolSniffer:
    """Handles one client connection whose host and port have been allowed."""

    def __init__(
        self, enforcer: Enforcer, context: ClientContext, sock: AsyncSocket, host: str, port: int
    ) -> None:
        self._enforcer, self._context, self._sock = enforcer, context, sock
        self._host, self._port = host, port
        self._attempt = Attempt("tcp", host, port, call=context.call)

    async def run(self) -> None:
        """Raises ProxyError for a refusal that cannot be sent as an HTTP response."""
        may_tunnel = self._check_uninspected().allowed
        silent = may_tunnel and self._port not in WEB_PORTS and not await self._client_speaks()
        if silent and await self._tunnel(self._attempt, unless_client_speaks=True):
            return
        kind = await self._detect()
        if kind == "tls":
            await self._serve_tls()
        elif kind == "other":
            await self._tunnel(self._attempt)
        else:
            await self._inspect("http", kind == "h2")

    def _check_uninspected(self) -> Verdict:
        return checks.check_uninspected(
            self._context.rules, self._host, self._port, bool(self._enforcer.addons)
        )

    async def _client_speaks(self) -> bool:
        try:
            async with asyncio.timeout(_SILENCE_SECONDS):
                return bool(await self._sock.peek())
        except TimeoutError:
            return False

    async def _detect(self) -> str:
        async with asyncio.timeout(limits.HANDSHAKE_TIMEOUT_SECONDS):
            data = await self._sock.peek()
        try:
            async with asyncio.timeout(1):
                while not _HTTP.match(data) and _INCOMPLETE.fullmatch(data):
                    data = await self._sock.peek(len(data))
        except TimeoutError:
            pass
        if data.startswith(tls.HANDSHAKE_RECORD):
            return "tls"
        return "h2" if data.startswith(http2.PREFACE) else "http" if _HTTP.match(data) else "other"

    async def _serve_tls(self) -> None:
        enforcer, sock, attempt = self._enforcer, self._sock, self._attempt._replace(protocol="tls")
        try:
            async with asyncio.timeout(limits.HANDSHAKE_TIMEOUT_SECONDS):
                sni, alpn = checks.parse_client_hello(await tls.peek_client_hello(sock))
        except ValueError:
            raise enforcer.refuse(attempt, Verdict(False, "the TLS handshake is malformed")) from None
        if not checks.sni_matches(sni, self._host):
            raise enforcer.refuse(
                attempt, Verdict(False, "the TLS handshake names another host than its connection")
            )
        if self._context.rules.tunnels(self._host, self._port):
            await self._tunnel(attempt)
            return
        tunnel_flag = flag("tunnel", host_rule(self._host, self._port))
        not_http = Verdict(False, "this is not HTTP, so it cannot be inspected", fix=tunnel_flag)
        if alpn and not {b"h2", b"http/1.1", b"http/1.0"} & set(alpn):
            raise enforcer.refuse(attempt, not_http)
        assert enforcer.settings.ca
        try:
            async with asyncio.timeout(limits.HANDSHAKE_TIMEOUT_SECONDS):
                protocol = await sock.start_tls(tls.server_context(enforcer.settings.ca, self._host))
        except ssl.SSLError as error:
            if "ALERT" not in (error.reason or "") and "BAD_RECORD_MAC" not in (error.reason or ""):
                raise
            reason = "the client does not accept the sandbox's certificate, so it cannot be inspected"
            if sys.platform == "darwin":  # There, it may be unable to verify any certificate.
                reason += "; if its error is OSStatus -26276, a tunnel cannot help, and --backend docker can"
            raise enforcer.refuse(attempt, Verdict(False, reason, fix=tunnel_flag)) from None
        if not protocol and await sock.fill() and not re.match(rb"\s*[A-Za-z]", sock.buffer):
            raise enforcer.refuse(attempt, not_http)
        await self._inspect("https", protocol == "h2")

    async def _inspect(self, scheme: str, is_http2: bool) -> None:
        serve = http_server.serve_http2 if is_http2 else http_server.serve_http1
        await serve(self._enforcer, self._context, self._sock, Destination(scheme, self._host, self._port))

    async def _tunnel(self, attempt: Attempt, unless_client_speaks: bool = False) -> bool:
        """Returns False if nothing was relayed, because the client turned out to speak HTTP or TLS."""
        enforcer = self._enforcer
        verdict = enforcer.keep_checking("tunnel", attempt, self._check_uninspected)
        outcome = await enforcer.log_and_allow(attempt, verdict, tunnelled=True)
        with enforcer.access_log.track(outcome):
            try:
                connection = await connect.open_connection(enforcer, self._context, attempt)
            except ProxyError as failure:
                outcome.error = str(failure).partition("\n")[0]
                if failure.status == 502:  # The client sees only a closed connection.
                    enforcer.access_log.report(attempt, Verdict(False, outcome.error))
                raise
            with closing(connection.sock):
                outcome.address = connection.address
                spoke = unless_client_speaks and await self._client_speaks_first(connection.sock)
                if spoke and await self._detect() != "other":
                    return False
                await relay_and_count(enforcer, attempt, self._sock, connection.sock, outcome)
        return True

    async def _client_speaks_first(self, origin: AsyncSocket) -> bool:
        waits = [asyncio.create_task(sock.wait_ready()) for sock in (self._sock, origin)]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            return waits[0].done()
        finally:
            for wait in waits:
                wait.cancel()
