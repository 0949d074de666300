"""Chains to an upstream proxy: the one that the host's HTTP_PROXY or HTTPS_PROXY names."""

from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address, ip_network
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from sandbox.policy import hostnames

from .enforcer import ProxyError
from .sockets import AsyncSocket


class UpstreamProxy(NamedTuple):
    host: str
    port: int
    authorization: bytes | None


def select(proxies: Mapping[str, str], scheme: str, host: str, port: int) -> UpstreamProxy | None:
    """The upstream proxy for this target, or None to connect directly."""
    url = proxies.get(scheme)
    if not url or hostnames.canonical(host) == "localhost" or is_exempt(proxies.get("no", ""), host, port):
        return None
    try:
        parts = urlsplit(url)
        if parts.scheme != "http" or not parts.hostname:
            raise ValueError
        login = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}".encode()
        return UpstreamProxy(
            parts.hostname, parts.port or 80, b"Basic " + b64encode(login) if login != b":" else None
        )
    except ValueError:
        message = f"the host's {scheme.upper()}_PROXY must have the form http://[USER:PASSWORD@]HOST:PORT"
        raise ProxyError(502, message) from None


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
    target = hostnames.join_authority(host, port).encode()
    login = b"Proxy-Authorization: %s\r\n" % upstream.authorization if upstream.authorization else b""
    await sock.write(b"CONNECT %s HTTP/1.1\r\nHost: %s\r\n%s\r\n" % (target, target, login))
    data = b""
    while b"\r\n\r\n" not in data:
        data = await sock.peek(len(data))
    status = (await sock.read_exactly(data.index(b"\r\n\r\n") + 4))[9:12]
    if not status.startswith(b"2"):
        raise error_for(int(status) if status.isdigit() else 0)


def error_for(status: int) -> ProxyError:
    hint = ": check the user and password in HTTPS_PROXY and HTTP_PROXY" if status == 407 else ""
    return ProxyError(502, f"the host's own proxy answered {status}{hint}")
