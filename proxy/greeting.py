"""How a client that knows of the proxy says where it wants to go: CONNECT, SOCKS5 or a plain request."""

import re
import socket
from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from proxy import http1, inspecting
from proxy.gate import FailedError, Gate, Visitor
from proxy.ledger import Attempt
from proxy.wire import TooLongError, Wire
from sandbox.policy import hostnames

_BAD_HOST = "a connection was asked for to something that is not a host name or a plainly written address"
_LOGIN = re.compile(rb"(?im)^proxy-authorization:[ \t]*basic +(\S+)")
_SOCKS_NO_LOGIN, _SOCKS_PASSWORD, _SOCKS_NEITHER = 0, 2, 255
_SOCKS_DONE, _SOCKS_NOT_ALLOWED = 0, 2


class Wish(NamedTuple):
    visitor: Visitor
    target: tuple[str, int] | None  # None for plain requests, which are still unread.


async def greet(gate: Gate, wire: Wire, guarded: bool, name_of: Callable[[str], str]) -> Wish | None:
    """None means that the client has been turned away."""
    data = await wire.peek()
    if data[0] == 5:
        return await _socks(gate, wire, guarded, name_of)
    try:
        return await _http(gate, wire, data, guarded, name_of)
    except FailedError as failure:
        await inspecting.turn_away(wire, failure)
        return None


async def _http(gate: Gate, wire: Wire, data: bytes, guarded: bool, name_of: Callable[[str], str]) -> Wish:
    try:
        while not (end := http1.HEAD_END.search(data)):
            if not data.lstrip()[:1].isalpha():
                raise gate.malformed("tcp", "a client spoke neither HTTP nor SOCKS5 to the proxy")
            data = await wire.peek(len(data))
    except TooLongError:
        raise gate.malformed("http", inspecting.TOO_LONG, 431) from None
    visitor = gate.admit(_password(data[: end.end()])) if guarded else gate.visitor()
    if not visitor:
        raise FailedError(407, "this proxy belongs to another run")
    if not data.startswith(b"CONNECT "):
        return Wish(visitor, None)
    try:
        name, port = hostnames.split_authority((await wire.take(end.end())).split()[1].decode())
    except (ValueError, IndexError):
        name, port = "", None
    target = await _admit(gate, visitor, name, port or 0, name_of)
    await wire.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
    return Wish(visitor, target)


def _password(head: bytes) -> str:
    with suppress(ValueError):
        if login := _LOGIN.search(head):
            return b64decode(login[1]).decode().partition(":")[2]
    return ""


async def _socks(gate: Gate, wire: Wire, guarded: bool, name_of: Callable[[str], str]) -> Wish | None:
    """RFC 1928, and RFC 1929 for the password."""

    async def counted() -> bytes:
        return await wire.take((await wire.take(1))[0])

    await wire.take(1)
    offered = await counted()
    way = _SOCKS_NO_LOGIN if _SOCKS_NO_LOGIN in offered and not guarded else _SOCKS_PASSWORD
    await wire.write(bytes([5, way if way in offered else _SOCKS_NEITHER]))
    visitor: Visitor | None = gate.visitor()
    if way == _SOCKS_PASSWORD and way in offered:
        _, _, password = await wire.take(1), await counted(), await counted()
        visitor = gate.admit(password.decode("latin-1")) if guarded else visitor
        await wire.write(bytes([1, not visitor]))
    if not visitor or way not in offered:
        return None
    _, command, _, kind = await wire.take(4)
    if kind == 3:
        name = (await counted()).decode(errors="replace")
    else:
        family, size = (socket.AF_INET, 4) if kind == 1 else (socket.AF_INET6, 16)
        name = socket.inet_ntop(family, await wire.take(size))
    port, wish = int.from_bytes(await wire.take(2)), None
    with suppress(FailedError):
        if command != 1:
            raise gate.malformed("tcp", "SOCKS5 can only make TCP connections here, not listen or carry UDP")
        wish = Wish(visitor, await _admit(gate, visitor, name, port, name_of))
    await wire.write(bytes([5, _SOCKS_DONE if wish else _SOCKS_NOT_ALLOWED, 0, 1]) + bytes(6))
    return wish


async def _admit(
    gate: Gate, visitor: Visitor, name: str, port: int, name_of: Callable[[str], str]
) -> tuple[str, int]:
    try:
        host = name_of(hostnames.normalise(name))
    except ValueError:
        host = ""
    if not host or not port:
        raise gate.malformed("tcp", _BAD_HOST)
    verdict = await gate.connection(visitor, host, port)
    if not verdict.allowed:
        raise gate.refuse(Attempt("tcp", host, port, call=visitor.call), verdict)
    return host, port
