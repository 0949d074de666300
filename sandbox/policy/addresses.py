"""Classify IP addresses for the SSRF guard, `Rules.address`.

An attacker who controls the DNS of an allowed name can point it at the host, its network or a cloud
metadata service. So the address is checked as well as the name.
"""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Literal

# public   globally routable
# local    loopback, link-local, multicast, 0.0.0.0/8 and cloud metadata: never an ordinary server
# private  everything else, such as RFC 1918 and carrier-grade NAT
AddressClass = Literal["public", "private", "local"]

# Cloud metadata services outside the link-local range: AWS and Google over IPv6, Alibaba, Azure, Oracle.
_CLOUD_METADATA = frozenset(
    map(
        ip_address,
        ("fd00:ec2::254", "fd00:ec2::23", "fd20:ce::254", "100.100.100.200", "168.63.129.16", "192.0.0.192"),
    )
)
# A connection to 0.0.0.0 reaches the host itself.
_THIS_NETWORK = ip_network("0.0.0.0/8")
# IPv6 ranges whose last 32 bits are an IPv4 address: NAT64 (two), IPv4-mapped, -translated and -compatible.
_EMBEDS_IPV4 = tuple(
    map(ip_network, ("64:ff9b::/96", "64:ff9b:1::/48", "::ffff:0:0/96", "::ffff:0:0:0/96", "::/96"))
)


def classify(text: str) -> AddressClass:
    """An IPv6 address that embeds an IPv4 one is classified as that, so ::ffff:127.0.0.1 is no bypass."""
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        if address.sixtofour:
            address = address.sixtofour
        elif any(address in network for network in _EMBEDS_IPV4):
            address = IPv4Address(int(address) & 0xFFFFFFFF)
        elif address.is_site_local:
            return "private"
    if (
        address.is_loopback
        or address.is_link_local
        or address.is_multicast
        or address in _THIS_NETWORK
        or address in _CLOUD_METADATA
    ):
        return "local"
    return "public" if address.is_global else "private"
