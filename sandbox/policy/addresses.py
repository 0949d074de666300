"""Classify IP addresses for the SSRF guard, `Rules.address`.

An attacker who controls the DNS of an allowed name can point it at the host, its network or a cloud
metadata service. So the address is checked as well as the name.
"""

from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import Literal

from sandbox.policy import hostnames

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


def unwrap(text: str) -> IPv4Address | IPv6Address:
    """An IPv6 address that embeds an IPv4 one counts as that, so ::ffff:127.0.0.1 is no bypass."""
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        if address.sixtofour:
            return address.sixtofour
        if any(address in network for network in _EMBEDS_IPV4):
            return IPv4Address(int(address) & 0xFFFFFFFF)
    return address


@lru_cache(maxsize=16384)
def network(text: str) -> IPv4Network | IPv6Network:
    """A range in CIDR notation, or the range of one address. `localhost` is 127.0.0.1."""
    return ip_network("127.0.0.1" if text == "localhost" else text)


def range_holds(cidr: str, host: str) -> bool:
    """Whether a range holds an address, or all of another range. It holds no name but `localhost`."""
    if host != "localhost" and not hostnames.is_address(host.partition("/")[0]):
        return False
    outer, inner = network(cidr), network(host)
    return inner.network_address in outer and inner.broadcast_address in outer


def range_opens(cidr: str, host: str) -> bool:
    """The same for an allow rule. Against SSRF, a wide range leaves out loopback, link-local and metadata addresses."""
    if not range_holds(cidr, host):
        return False
    if "/" in host and not network(host).is_loopback:
        return True  # As an allow rule, that range leaves them out too.
    return network(cidr).is_loopback or classify(str(network(host).network_address)) != "local"


def classify(text: str) -> AddressClass:
    address = unwrap(text)
    if isinstance(address, IPv6Address) and address.is_site_local:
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
