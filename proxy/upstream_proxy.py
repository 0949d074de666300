"""Chains to an upstream proxy, HTTP or SOCKS5: the one that the host's HTTP_PROXY, HTTPS_PROXY or ALL_PROXY names."""

from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address, ip_network
from typing import NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

from sandbox.policy import hostnames
from sandbox.policy.rules import PROXY_PORTS

from . import http1, responses
from .errors import MalformedError, ProxyError
from .sockets import AsyncSocket

_CHECK_LOGIN = "check the user and password in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY"
# RFC 1928 section 6.
_SOCKS_FAILURES = {
    2: "its rules do not allow the connection",
    3: "the network is unreachable",
    4: "the host is unreachable",
    5: "the connection was refused",
    6: "it timed out",
    8: "it does not take this kind of address",
}


class UpstreamProxy(NamedTuple):
    scheme: str
    host: str
    port: int
    user: bytes
    password: bytes

    @property
    def authorization(self) -> bytes | None:
        return (
            b"Basic " + b64encode(b"%s:%s" % (self.user, self.password))
            if self.user or self.password
            else None
        )


def select(proxies: Mapping[str, str], scheme: str, host: str, port: int) -> UpstreamProxy | None:
    """The upstream proxy for this target, or None to connect directly."""
    url = proxies.get(scheme)
    if not url or hostnames.canonical(host) == "localhost" or is_exempt(proxies.get("no", ""), host, port):
        return None
    try:
        parts = urlsplit(url)
        login = [unquote_to_bytes(text or "") for text in (parts.username, parts.password)]
        if parts.scheme not in PROXY_PORTS or (parts.scheme != "http" and max(map(len, login)) > 255):
            raise ValueError
        name = hostnames.normalise(parts.hostname or "")
        return UpstreamProxy(parts.scheme, name, parts.port or PROXY_PORTS[parts.scheme], *login)
    except ValueError:
        form = "SCHEME://[USER:PASSWORD@]HOST:PORT, where SCHEME is http, socks5 or socks5h"
        raise ProxyError(
            502, f"the host's {scheme.upper()}_PROXY or ALL_PROXY must have the form {form}"
        ) from None


def is_exempt(no_proxy: str, host: str, port: int) -> bool:
    """As curl and Go read NO_PROXY: a name includes its subdomains, and an address may be a range."""
    for entry in no_proxy.lower().replace(",", " ").split():
        with suppress(ValueError):
            if ip_address(host) in ip_network(entry, strict=False):
                return True
        with suppress(ValueError):
            name, entry_port = hostnames.split_authority(entry)
            name = name.strip("*.[]")
            if entry == "*" or (entry_port in (None, port) and f".{host}".endswith(f".{name}")):
                return True
    return False


async def open_tunnel(sock: AsyncSocket, upstream: UpstreamProxy, host: str, port: int) -> None:
    """Nothing is read ahead, so what the origin sends first stays in the socket."""
    if upstream.scheme != "http":
        await _open_socks_tunnel(sock, upstream, host, port)
        return
    target = hostnames.join_authority(host, port).encode()
    login = b"Proxy-Authorization: %s\r\n" % upstream.authorization if upstream.authorization else b""
    await sock.write(b"CONNECT %s HTTP/1.1\r\nHost: %s\r\n%s\r\n" % (target, target, login))
    data = b""
    while not (end := http1.HEAD_END.search(data)):
        data = await sock.peek(len(data))
    status = responses.parse_head((await sock.read_exactly(end.end())).splitlines()).status_code
    if status // 100 != 2:
        raise error_for(status)


def error_for(status: int) -> ProxyError:
    return ProxyError(502, f"the host's own proxy answered {status}" + f": {_CHECK_LOGIN}" * (status == 407))


async def _open_socks_tunnel(sock: AsyncSocket, upstream: UpstreamProxy, host: str, port: int) -> None:
    """RFC 1928, and RFC 1929 for the password."""
    await sock.write(b"\5\2\0\2" if upstream.authorization else b"\5\1\0")
    version, method = await sock.read_exactly(2)
    if version != 5:
        raise MalformedError("it does not speak SOCKS5")
    if method == 2 and upstream.authorization:
        await sock.write(b"\1" + _with_length(upstream.user) + _with_length(upstream.password))
        method = (await sock.read_exactly(2))[1] and 255
    if method:
        raise ProxyError(502, f"the host's own proxy refused the login: {_CHECK_LOGIN}")
    if hostnames.is_address(host):
        target = (b"\4" if ":" in host else b"\1") + ip_address(host).packed
    else:
        target = b"\3" + _with_length(host.encode())
    await sock.write(b"\5\1\0" + target + port.to_bytes(2))
    _, failure, _, address_type = await sock.read_exactly(4)
    if failure:
        cause = _SOCKS_FAILURES.get(failure, f"SOCKS error {failure}")
        raise ProxyError(
            502, f"the host's own proxy cannot reach {hostnames.join_authority(host, port)}: {cause}"
        )
    address_bytes = {1: 4, 4: 16}.get(address_type) or (await sock.read_exactly(1))[0]
    await sock.read_exactly(address_bytes + 2)


def _with_length(data: bytes) -> bytes:
    return bytes([len(data)]) + data
