"""Connects to an origin, directly or through the upstream proxy.

The name is resolved once, and only addresses that pass `checks.filter_addresses` are used.
"""

import asyncio
import os
import socket
import ssl
from ipaddress import ip_address
from typing import NamedTuple

from sandbox.policy import hostnames
from sandbox.policy.matcher import Verdict

from . import checks, limits, tls, upstream_proxy
from .access_log import Attempt
from .enforcer import ClientContext, Enforcer, ProxyError
from .sockets import AsyncSocket

_NEXT_ADDRESS_SECONDS = 0.25  # RFC 8305
_UNKNOWN_ISSUER_CODES = (2, 18, 19, 20, 21)  # OpenSSL's X509_V_ERR_* for a missing or self-signed issuer.


class UpstreamConnection(NamedTuple):
    sock: AsyncSocket
    address: str
    # Set if this leads to the upstream proxy with no tunnel, as it does for plain HTTP.
    upstream: upstream_proxy.UpstreamProxy | None = None


async def open_connection(
    enforcer: Enforcer, context: ClientContext, attempt: Attempt, scheme: str = "https"
) -> UpstreamConnection:
    """Raises ProxyError. The attempt must already be logged, since a lookup leaves the machine."""
    host, port = attempt.host, attempt.port or 0
    try:
        async with asyncio.timeout(limits.CONNECT_TIMEOUT_SECONDS):
            fixed = enforcer.settings.resolve.get(host)
            proxies = enforcer.settings.upstream_proxies
            upstream = None if fixed else upstream_proxy.select(proxies, scheme, host, port)
            try:
                found = [fixed] if fixed else await _resolve(host)
            except socket.gaierror:
                if not upstream:
                    raise
                found = []  # On many corporate networks only the upstream proxy can resolve public names.
            own = list(filter(_is_own_address, found))
            usable = checks.filter_addresses(
                context.rules, host, port, found, own=own, fixed=bool(fixed), need_all=bool(upstream)
            )
            if isinstance(usable, Verdict):
                raise enforcer.refuse(attempt, usable)
            if not upstream:
                return await _connect_first(enforcer, usable, port)
            connection = await _connect_first(enforcer, await _resolve(upstream.host), upstream.port)
            if scheme == "http":
                return connection._replace(upstream=upstream)
            try:
                await upstream_proxy.open_tunnel(connection.sock, upstream, host, port)
            except BaseException:
                connection.sock.close()
                raise
            return connection
    except (OSError, EOFError, ValueError) as error:
        raise ProxyError(
            502, f"cannot reach {hostnames.join_authority(host, port)}: {describe_error(error)}"
        ) from None


async def start_tls(enforcer: Enforcer, attempt: Attempt, sock: AsyncSocket, http2: bool) -> str | None:
    """Start TLS with an origin, and verify its certificate and name. Returns the ALPN protocol."""
    try:
        async with asyncio.timeout(limits.CONNECT_TIMEOUT_SECONDS):
            return await sock.start_tls(
                tls.client_context(enforcer.settings.upstream_ca_pem, http2), attempt.host
            )
    except ssl.SSLCertVerificationError as error:
        unknown_issuer = error.verify_code in _UNKNOWN_ISSUER_CODES
        reason = f"its certificate cannot be verified ({error.verify_message.rstrip('.')})"
        fix = "--upstream-ca FILE" if unknown_issuer else None
        raise enforcer.refuse(attempt, Verdict(False, reason, fix=fix), 502) from None


def describe_error(error: BaseException) -> str:
    """Describe a failure without quoting the traffic, which may hold secrets."""
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason or 'the connection was closed'})"
    if isinstance(error, socket.gaierror):
        return "its name cannot be resolved"
    if isinstance(error, TimeoutError):
        return "it timed out"
    if isinstance(error, OSError):
        return os.strerror(error.errno) if error.errno else str(error)
    return "the connection was closed early" if isinstance(error, EOFError) else "a message was malformed"


async def _resolve(host: str) -> list[str]:
    if hostnames.canonical(host) == "localhost":
        return ["::1", "127.0.0.1"] if host == "::1" else ["127.0.0.1", "::1"]
    if hostnames.is_address(host):
        return [host]
    loop = asyncio.get_running_loop()
    found = await loop.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(hostnames.normalise(str(entry[4][0]).partition("%")[0]) for entry in found))


def _is_own_address(address: str) -> bool:
    """Whether this machine has the address. Even a public one is an SSRF target: we are inside its firewall."""
    try:
        with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
            probe.bind((address, 0))
    except OSError:
        return False
    return True


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


async def _connect_first(enforcer: Enforcer, addresses: list[str], port: int) -> UpstreamConnection:
    """Happy Eyeballs: try the addresses with staggered starts, and keep the first that connects."""
    waiting, pending = list(addresses), set[asyncio.Task[UpstreamConnection]]()
    failure: BaseException | None = None
    try:
        while waiting or pending:
            if waiting:
                pending.add(asyncio.create_task(_connect(enforcer, waiting.pop(0), port)))
            timeout = _NEXT_ADDRESS_SECONDS if waiting else None
            done, _ = await asyncio.wait(pending, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                pending.remove(task)
                if not task.exception():
                    return task.result()
                failure = failure or task.exception()
        raise failure or OSError("it has no address")
    finally:
        for task in pending:
            if not task.cancel() and not task.exception():
                task.result().sock.close()


async def _connect(enforcer: Enforcer, address: str, port: int) -> UpstreamConnection:
    host_loopback = enforcer.settings.placement.host_loopback
    target = host_loopback if host_loopback and ip_address(address).is_loopback else address
    sock = AsyncSocket(socket.socket(_family(target)))
    try:
        sock.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        await asyncio.get_running_loop().sock_connect(sock.socket, (target, port))
    except BaseException:
        sock.close()
        raise
    return UpstreamConnection(sock, address)
