"""Reaching an origin: resolve its name once, check each address, and dial only what was checked."""

import asyncio
import os
import socket
import ssl
from ipaddress import ip_address
from typing import NamedTuple

from sandbox.policy import hostnames
from sandbox.policy.matcher import Verdict

from . import limits, tls, upstream_proxy
from .access_log import Attempt
from .enforcer import ClientContext, Enforcer, ProxyError
from .sockets import AsyncSocket

_NEXT_ADDRESS_SECONDS = 0.25  # RFC 8305


class UpstreamConnection(NamedTuple):
    sock: AsyncSocket
    address: str
    parent: upstream_proxy.UpstreamProxy | None = (
        None  # Set where plain requests go to the host's proxy as they are.
    )


async def dial(
    enforcer: Enforcer, context: ClientContext, attempt: Attempt, scheme: str = "https"
) -> UpstreamConnection:
    """Raises FailedError. The attempt must already be on record, since a lookup leaves the machine."""
    host, port = attempt.host, attempt.port or 0
    try:
        async with asyncio.timeout(limits.DIAL_SECONDS):
            fixed = enforcer.settings.resolve.get(host)
            parent = (
                None if fixed else upstream_proxy.parent_for(enforcer.settings.proxies, scheme, host, port)
            )
            try:
                found = [fixed] if fixed else await _resolve(host)
            except socket.gaierror:
                if not parent:
                    raise
                found = []  # In many companies only the proxy can look up outside names.
            usable = _checked(enforcer, context, attempt, found, fixed=bool(fixed), every=bool(parent))
            if not parent:
                return await _first_to_answer(enforcer, usable, port)
            line = await _first_to_answer(enforcer, await _resolve(parent.host), parent.port)
            if scheme == "http":
                return line._replace(parent=parent)
            try:
                await upstream_proxy.tunnel(line.sock, parent, host, port)
            except BaseException:
                line.sock.close()
                raise
            return line
    except (OSError, EOFError, ValueError) as error:
        raise ProxyError(
            502, f"cannot reach {hostnames.join_authority(host, port)}: {cause(error)}"
        ) from None


async def secure(enforcer: Enforcer, attempt: Attempt, sock: AsyncSocket, http2: bool) -> str | None:
    """Start TLS with an origin, and verify it. Gives the agreed protocol."""
    try:
        async with asyncio.timeout(limits.DIAL_SECONDS):
            return await sock.start_tls(tls.facing_origin(enforcer.settings.trusted, http2), attempt.host)
    except ssl.SSLCertVerificationError as error:
        unknown_issuer = error.verify_code in (2, 18, 19, 20, 21)
        reason = f"its certificate cannot be verified ({error.verify_message.rstrip('.')})"
        fix = "--upstream-ca FILE" if unknown_issuer else None
        raise enforcer.refuse(attempt, Verdict(False, reason, fix=fix), 502) from None


def cause(error: BaseException) -> str:
    """Words for a failure that quote nothing of the traffic."""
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


def _checked(
    enforcer: Enforcer,
    context: ClientContext,
    attempt: Attempt,
    found: list[str],
    *,
    fixed: bool,
    every: bool,
) -> list[str]:
    """With `every`, someone else picks the address, so all of them must pass."""
    verdicts = {
        address: context.rules.address(
            attempt.host, attempt.port or 0, address, fixed=fixed, own=_is_own(address)
        )
        for address in found
    }
    usable = [address for address, verdict in verdicts.items() if verdict.allowed]
    if len(usable) < len(found) and (every or not usable):
        raise enforcer.refuse(attempt, next(verdict for verdict in verdicts.values() if not verdict.allowed))
    return usable


def _is_own(address: str) -> bool:
    """A server that listens on this machine's public address may rely on a firewall that we are behind."""
    try:
        with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
            probe.bind((address, 0))
    except OSError:
        return False
    return True


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


async def _first_to_answer(enforcer: Enforcer, addresses: list[str], port: int) -> UpstreamConnection:
    waiting, trying = list(addresses), set[asyncio.Task[UpstreamConnection]]()
    failure: BaseException | None = None
    try:
        while waiting or trying:
            if waiting:
                trying.add(asyncio.create_task(_connect(enforcer, waiting.pop(0), port)))
            patience = _NEXT_ADDRESS_SECONDS if waiting else None
            done, _ = await asyncio.wait(trying, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                trying.remove(task)
                if not task.exception():
                    return task.result()
                failure = failure or task.exception()
        raise failure or OSError("it has no address")
    finally:
        for task in trying:
            if not task.cancel() and not task.exception():
                task.result().sock.close()


async def _connect(enforcer: Enforcer, address: str, port: int) -> UpstreamConnection:
    placeholder = enforcer.settings.placement.host_loopback
    target = placeholder if placeholder and ip_address(address).is_loopback else address
    sock = AsyncSocket(socket.socket(_family(target)))
    try:
        sock.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        await asyncio.get_running_loop().sock_connect(sock.socket, (target, port))
    except BaseException:
        sock.close()
        raise
    return UpstreamConnection(sock, address)
