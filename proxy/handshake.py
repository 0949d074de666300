"""How a client that knows of the proxy says where it wants to go: CONNECT, SOCKS5 or a plain request."""

import re
import socket
from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from sandbox.policy import hostnames

from . import http1, http_server
from .access_log import Attempt
from .enforcer import ClientContext, Enforcer, ProxyError
from .sockets import AsyncSocket, TooLongError

_BAD_HOST = "a connection was asked for to something that is not a host name or a plainly written address"
_LOGIN = re.compile(rb"(?im)^proxy-authorization:[ \t]*basic +(\S+)")
_SOCKS_NO_LOGIN, _SOCKS_PASSWORD, _SOCKS_NEITHER = 0, 2, 255
_SOCKS_DONE, _SOCKS_NOT_ALLOWED = 0, 2


class ConnectRequest(NamedTuple):
    context: ClientContext
    target: tuple[str, int] | None  # None for plain requests, which are still unread.


async def greet(
    enforcer: Enforcer, sock: AsyncSocket, guarded: bool, name_of: Callable[[str], str]
) -> ConnectRequest | None:
    """None means that the client has been turned away."""
    data = await sock.peek()
    if data[0] == 5:
        return await _socks(enforcer, sock, guarded, name_of)
    try:
        return await _http(enforcer, sock, data, guarded, name_of)
    except ProxyError as failure:
        await http_server.reject(sock, failure)
        return None


async def _http(
    enforcer: Enforcer, sock: AsyncSocket, data: bytes, guarded: bool, name_of: Callable[[str], str]
) -> ConnectRequest:
    try:
        while not (end := http1.HEAD_END.search(data)):
            if not data.lstrip()[:1].isalpha():
                raise enforcer.malformed("tcp", "a client spoke neither HTTP nor SOCKS5 to the proxy")
            data = await sock.peek(len(data))
    except TooLongError:
        raise enforcer.malformed("http", http_server.TOO_LONG, 431) from None
    context = enforcer.admit(_password(data[: end.end()])) if guarded else enforcer.context()
    if not context:
        raise ProxyError(407, "this proxy belongs to another run")
    if not data.startswith(b"CONNECT "):
        return ConnectRequest(context, None)
    try:
        name, port = hostnames.split_authority((await sock.take(end.end())).split()[1].decode())
    except (ValueError, IndexError):
        name, port = "", None
    target = await _admit(enforcer, context, name, port or 0, name_of)
    await sock.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
    return ConnectRequest(context, target)


def _password(head: bytes) -> str:
    with suppress(ValueError):
        if login := _LOGIN.search(head):
            return b64decode(login[1]).decode().partition(":")[2]
    return ""


async def _socks(
    enforcer: Enforcer, sock: AsyncSocket, guarded: bool, name_of: Callable[[str], str]
) -> ConnectRequest | None:
    """RFC 1928, and RFC 1929 for the password."""

    async def counted() -> bytes:
        return await sock.take((await sock.take(1))[0])

    await sock.take(1)
    offered = await counted()
    way = _SOCKS_NO_LOGIN if _SOCKS_NO_LOGIN in offered and not guarded else _SOCKS_PASSWORD
    await sock.write(bytes([5, way if way in offered else _SOCKS_NEITHER]))
    context: ClientContext | None = enforcer.context()
    if way == _SOCKS_PASSWORD and way in offered:
        _, _, password = await sock.take(1), await counted(), await counted()
        context = enforcer.admit(password.decode("latin-1")) if guarded else context
        await sock.write(bytes([1, not context]))
    if not context or way not in offered:
        return None
    _, command, _, kind = await sock.take(4)
    if kind == 3:
        name = (await counted()).decode(errors="replace")
    else:
        family, size = (socket.AF_INET, 4) if kind == 1 else (socket.AF_INET6, 16)
        name = socket.inet_ntop(family, await sock.take(size))
    port, wish = int.from_bytes(await sock.take(2)), None
    with suppress(ProxyError):
        if command != 1:
            raise enforcer.malformed(
                "tcp", "SOCKS5 can only make TCP connections here, not listen or carry UDP"
            )
        wish = ConnectRequest(context, await _admit(enforcer, context, name, port, name_of))
    await sock.write(bytes([5, _SOCKS_DONE if wish else _SOCKS_NOT_ALLOWED, 0, 1]) + bytes(6))
    return wish


async def _admit(
    enforcer: Enforcer, context: ClientContext, name: str, port: int, name_of: Callable[[str], str]
) -> tuple[str, int]:
    try:
        host = name_of(hostnames.normalise(name))
    except ValueError:
        host = ""
    if not host or not port:
        raise enforcer.malformed("tcp", _BAD_HOST)
    verdict = await enforcer.connection(context, host, port)
    if not verdict.allowed:
        raise enforcer.refuse(Attempt("tcp", host, port, call=context.call), verdict)
    return host, port
