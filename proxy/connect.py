"""Connects to an origin, directly or through the upstream proxy.

The name is resolved once, and only addresses that pass `checks.filter_addresses` are used.
"""

import asyncio
import socket
import ssl
from functools import partial
from ipaddress import ip_address
from typing import NamedTuple

from sandbox.policy import hostnames
from sandbox.policy.matcher import Verdict

from . import checks, errors, limits, tls, upstream_proxy
from .access_log import Attempt
from .enforcer import ClientContext, Enforcer
from .errors import ProxyError
from .sockets import AsyncSocket

_NEXT_ADDRESS_SECONDS = 0.25  # RFC 8305
_UNKNOWN_ISSUER_CODES = (2, 18, 19, 20, 21)  # OpenSSL's X509_V_ERR_* for a missing or self-signed issuer.
_WRONG_NAME_CODE = 62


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
                found = [fixed] if fixed else await _resolve(enforcer, host)
            except socket.gaierror:
                if not upstream or upstream.scheme == "socks5":
                    raise
                found = []  # On many corporate networks only the upstream proxy can resolve public names.
            own = list(filter(_is_own_address, found))
            usable = checks.filter_addresses(
                context.rules, host, port, found, own=own, fixed=bool(fixed), need_all=bool(upstream)
            )
            if isinstance(usable, Verdict):
                raise enforcer.refuse(attempt, usable)
            for ip in usable:  # The connection may outlast this request, in the client's pool.
                check = partial(context.rules.address, host, port, ip, fixed=bool(fixed), own=ip in own)
                enforcer.keep_checking((host, port, ip), attempt, check, whole=True)
            if not upstream:
                return await _connect_first(enforcer, usable, port)
            return await _through_upstream(enforcer, upstream, usable, attempt, scheme)
    except (OSError, EOFError, ValueError) as error:
        enforcer.launcher.debug(f"{attempt} cannot connect", error)
        target = hostnames.join_authority(host, port)
        raise ProxyError(502, f"cannot reach {target}: {errors.describe(error)}") from None


async def _through_upstream(
    enforcer: Enforcer,
    upstream: upstream_proxy.UpstreamProxy,
    usable: list[str],
    attempt: Attempt,
    scheme: str,
) -> UpstreamConnection:
    connection = None
    try:
        connection = await _connect_first(enforcer, await _resolve(enforcer, upstream.host), upstream.port)
        if scheme == "http" == upstream.scheme:
            return connection._replace(upstream=upstream)
        # With socks5, as opposed to socks5h, the name is ours to resolve. IPv4 is the likelier to work from there.
        target = (
            min(usable, key=lambda address: ":" in address) if upstream.scheme == "socks5" else attempt.host
        )
        await upstream_proxy.open_tunnel(connection.sock, upstream, target, attempt.port or 0)
    except BaseException as error:
        if connection:
            connection.sock.close()
        if isinstance(error, OSError | EOFError | ValueError):
            place = hostnames.join_authority(upstream.host, upstream.port)
            error = ProxyError(502, f"cannot use the host's own proxy at {place}: {errors.describe(error)}")
        if isinstance(error, ProxyError):  # No tool in the sandbox knows of that proxy.
            enforcer.launcher.warn(str(error))
        raise error from None
    return connection


async def open_tls(
    enforcer: Enforcer, context: ClientContext, attempt: Attempt, http2: bool, name: str | None = None
) -> tuple[UpstreamConnection, str | None]:
    """Connect, and verify the origin's certificate and name. Also returns the ALPN protocol."""
    system_cas = enforcer.system_cas
    connection = await open_connection(enforcer, context, attempt)
    try:
        async with asyncio.timeout(limits.CONNECT_TIMEOUT_SECONDS):
            trust = tls.client_context(enforcer.settings.upstream_ca_pem, http2, system_cas or ())
            return connection, await connection.sock.start_tls(trust, name or attempt.host)
    except BaseException as error:
        connection.sock.close()
        if not isinstance(error, ssl.SSLCertVerificationError):
            raise
        is_loopback = attempt.host == "localhost" == hostnames.canonical(connection.address)
        if (
            error.verify_code == _WRONG_NAME_CODE and is_loopback and not name
        ):  # The client may have used the address.
            return await open_tls(enforcer, context, attempt, http2, connection.address)
        unknown_issuer = error.verify_code in _UNKNOWN_ISSUER_CODES
        if not unknown_issuer or system_cas is not None:
            reason = f"its certificate cannot be verified ({error.verify_message.rstrip('.')})"
            fix = "--upstream-ca FILE" if unknown_issuer else None
            raise enforcer.refuse(attempt, Verdict(False, reason, fix=fix), 502) from None
    # Its CA may be in the system's bundle alone. Nothing of the request has been sent.
    async with enforcer.system_cas_lock:
        if enforcer.system_cas is None:
            enforcer.system_cas = tuple(await enforcer.launcher.ask("certificates"))
    return await open_tls(enforcer, context, attempt, http2, name)


async def _resolve(enforcer: Enforcer, host: str) -> list[str]:
    if hostnames.canonical(host) == "localhost":
        return ["::1", "127.0.0.1"] if host == "::1" else ["127.0.0.1", "::1"]
    if hostnames.is_address(host):
        return [host]
    if isinstance(found := await enforcer.launcher.ask("resolve", host=host), str):
        raise socket.gaierror(0, found)
    return list(dict.fromkeys(hostnames.normalise(address.partition("%")[0]) for address in found))


def _is_own_address(address: str) -> bool:
    """Whether this machine has the address. Even a public one is an SSRF target: we are inside its firewall."""
    try:
        with socket.socket(_family(address), socket.SOCK_STREAM) as probe:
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
