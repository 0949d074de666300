"""Reads the proxy handshake, in which a client names its target: CONNECT, SOCKS5 or an absolute URL."""

import re
import socket
from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from sandbox.policy import hostnames

from . import checks, http1, http_server
from .enforcer import ClientContext, Enforcer
from .errors import ProxyError, TooLongError
from .sockets import AsyncSocket

_BAD_HOST = "a connection was asked for to something that is not a host name or a plainly written address"
_BASIC_AUTH = re.compile(rb"(?im)^proxy-authorization:[ \t]*basic +(\S+)")
_SOCKS_NO_AUTH, _SOCKS_PASSWORD, _SOCKS_NO_METHOD = 0, 2, 255
_SOCKS_SUCCEEDED, _SOCKS_NOT_ALLOWED = 0, 2


class ConnectRequest(NamedTuple):
    context: ClientContext
    target: tuple[str, int] | None  # None without CONNECT: each request, still unread, names its own.


async def read_handshake(
    enforcer: Enforcer, sock: AsyncSocket, needs_credential: bool, name_of: Callable[[str], str]
) -> ConnectRequest | None:
    """Returns None if the client was rejected. `name_of` maps an address from our DNS back to its name."""
    data = await sock.peek()
    if data[0] == 5:
        return await _read_socks(enforcer, sock, needs_credential, name_of)
    try:
        return await _read_http(enforcer, sock, data, needs_credential, name_of)
    except ProxyError as failure:
        await http_server.reject(sock, failure)
        return None


async def _read_http(
    enforcer: Enforcer, sock: AsyncSocket, data: bytes, needs_credential: bool, name_of: Callable[[str], str]
) -> ConnectRequest:
    try:
        while not (end := http1.HEAD_END.search(data)):
            if data.strip() and not data.lstrip()[:1].isalpha():
                raise enforcer.refuse_malformed("tcp", "a client spoke neither HTTP nor SOCKS5 to the proxy")
            data = await sock.peek(len(data))
    except TooLongError:
        raise enforcer.refuse_malformed("http", http_server.TOO_LONG, 431) from None
    context = (
        enforcer.authenticate(_password(data[: end.end()]))
        if needs_credential
        else enforcer.sandbox_context()
    )
    if not context:
        raise ProxyError(407, "this proxy belongs to another run")
    if not data.startswith(b"CONNECT "):
        return ConnectRequest(context, None)
    try:
        name, port = hostnames.split_authority((await sock.read_exactly(end.end())).split()[1].decode())
    except (ValueError, IndexError):
        name, port = "", None
    target = await _allowed_target(enforcer, context, name, port, name_of)
    await sock.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
    return ConnectRequest(context, target)


def _password(head: bytes) -> str:
    with suppress(ValueError):
        if match := _BASIC_AUTH.search(head):
            return b64decode(match[1]).decode().partition(":")[2]
    return ""


async def _read_socks(
    enforcer: Enforcer, sock: AsyncSocket, needs_credential: bool, name_of: Callable[[str], str]
) -> ConnectRequest | None:
    """RFC 1928, and RFC 1929 for the password."""

    async def read_prefixed() -> bytes:
        return await sock.read_exactly((await sock.read_exactly(1))[0])

    await sock.read_exactly(1)
    offered = await read_prefixed()
    method = _SOCKS_NO_AUTH if _SOCKS_NO_AUTH in offered and not needs_credential else _SOCKS_PASSWORD
    await sock.write(bytes([5, method if method in offered else _SOCKS_NO_METHOD]))
    context: ClientContext | None = enforcer.sandbox_context()
    if method == _SOCKS_PASSWORD and method in offered:
        _, _, password = await sock.read_exactly(1), await read_prefixed(), await read_prefixed()
        context = enforcer.authenticate(password.decode("latin-1")) if needs_credential else context
        await sock.write(bytes([1, not context]))
    if not context or method not in offered:
        return None
    _, command, _, address_type = await sock.read_exactly(4)
    if address_type == 3:
        name = (await read_prefixed()).decode(errors="replace")
    else:
        family, size = (socket.AF_INET, 4) if address_type == 1 else (socket.AF_INET6, 16)
        name = socket.inet_ntop(family, await sock.read_exactly(size))
    port, request = int.from_bytes(await sock.read_exactly(2)), None
    with suppress(ProxyError):
        if command != 1:
            raise enforcer.refuse_malformed(
                "tcp", "SOCKS5 can only make TCP connections here, not listen or carry UDP"
            )
        request = ConnectRequest(context, await _allowed_target(enforcer, context, name, port, name_of))
    await sock.write(bytes([5, _SOCKS_SUCCEEDED if request else _SOCKS_NOT_ALLOWED, 0, 1]) + bytes(6))
    return request


async def _allowed_target(
    enforcer: Enforcer, context: ClientContext, name: str, port: int | None, name_of: Callable[[str], str]
) -> tuple[str, int]:
    try:
        host, port = checks.validate_target(name, port)
    except ValueError:
        raise enforcer.refuse_malformed("tcp", _BAD_HOST) from None
    host = name_of(host)
    await enforcer.require_connection(context, host, port)
    return host, port
