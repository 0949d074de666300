"""Validate and normalise host names and IP addresses.

The rule matcher, the resolver and the audit log must all see the same host. Otherwise another spelling
(upper case, a trailing dot, Unicode, 0x7f.1) could pass the rules as one host and connect to another.
"""

import ipaddress

from sandbox.util import regex

_DNS_NAME = regex.lazy(r"[a-z0-9_-]{1,63}(?:\.[a-z0-9_-]{1,63})*")
# Resolvers read 127.1, 0x7f000001 and 2130706433 as addresses, a common SSRF bypass. So a host that ends in
# a number must be a plain dotted quad.
_ENDS_IN_NUMBER = regex.lazy(r"(?:^|\.)(?:[0-9]+|0x[0-9a-f]*)$")
_AUTHORITY = regex.lazy(r"(\[[^\]]*\]|[^:]*)(?::([0-9]{1,5}))?")
LOCALHOST = frozenset({"localhost", "127.0.0.1", "::1"})


def normalise(host: str) -> str:
    """Return a name in lower-case ASCII (IDNA) with no trailing dot, or an address in its standard form.

    Raises ValueError for anything else.
    """
    try:
        if ":" in host:
            address = ipaddress.IPv6Address(host[1:-1] if host[0] + host[-1] == "[]" else host)
            # A zone, as in fe80::1%eth0, is free text that picks one of the host's interfaces.
            if address.scope_id:
                raise ValueError
            return str(address.ipv4_mapped or address)
        name = host
        if not name.isascii():
            import idna

            name = idna.encode(name, uts46=True).decode()
        name = name.lower().removesuffix(".")
        if len(name) > 253 or not _DNS_NAME.fullmatch(name):
            raise ValueError
        return str(ipaddress.IPv4Address(name)) if _ENDS_IN_NUMBER.search(name) else name
    except ValueError:
        raise ValueError(f"{host[:100]!r} is not a host name or a plainly written address") from None


def split_authority(authority: str) -> tuple[str, int | None]:
    """Split `HOST[:PORT]`. The host is returned as written, and still has to be normalised."""
    match = _AUTHORITY.fullmatch(authority)
    if not match:
        raise ValueError(f"{authority[:100]!r} is not HOST or HOST:PORT (an IPv6 address goes in brackets)")
    port = int(match[2]) if match[2] else None
    if port is not None and not 0 < port < 65536:
        raise ValueError(f"port {port} is not between 1 and 65535")
    return match[1], port


def join_authority(host: str, port: int | None) -> str:
    return (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")


def is_address(host: str) -> bool:
    """Whether a normalised host is an IP address."""
    return ":" in host or host.rpartition(".")[2].isdigit()


def canonical(host: str) -> str:
    """The key under which rules match a normalised host: localhost, 127.0.0.1 and ::1 count as one."""
    return "localhost" if host in LOCALHOST else host
