"""The address guard: how far inside a network an address lies."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Literal

Reach = Literal["public", "private", "local"]

# Cloud metadata services outside the link-local range: AWS and Google over IPv6, Alibaba, Azure, Oracle.
_METADATA = frozenset(
    map(
        ip_address,
        ("fd00:ec2::254", "fd00:ec2::23", "fd20:ce::254", "100.100.100.200", "168.63.129.16", "192.0.0.192"),
    )
)
_THIS_NETWORK = ip_network("0.0.0.0/8")
_CARRY_IPV4 = tuple(
    map(ip_network, ("64:ff9b::/96", "64:ff9b:1::/48", "::ffff:0:0/96", "::ffff:0:0:0/96", "::/96"))
)


def reach(text: str) -> Reach:
    """`local` is loopback, link-local, metadata and whatever else is never an ordinary server."""
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        if address.sixtofour:
            address = address.sixtofour
        elif any(address in network for network in _CARRY_IPV4):
            address = IPv4Address(int(address) & 0xFFFFFFFF)
        elif address.is_site_local:
            return "private"
    if (
        address.is_loopback
        or address.is_link_local
        or address.is_multicast
        or address in _THIS_NETWORK
        or address in _METADATA
    ):
        return "local"
    return "public" if address.is_global else "private"
