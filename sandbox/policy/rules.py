"""Parse and compare network rules: `[METHOD[,METHOD] ]HOST[:PORT][/PATH-GLOB]`. HOST may be a CIDR range."""

import re
from contextlib import suppress
from functools import lru_cache
from ipaddress import ip_interface, ip_network
from typing import NamedTuple

from sandbox.policy import addresses, hostnames, urlpaths
from sandbox.util import regex

WEB_PORTS = (80, 443)
SCHEME_PORTS = {
    "http": 80,
    "https": 443,
    "ws": 80,
    "wss": 443,
    "ssh": 22,
    "postgres": 5432,
    "postgresql": 5432,
}
# The kinds of upstream proxy, with their usual ports.
PROXY_PORTS = {"http": 80, "socks5": 1080, "socks5h": 1080}
_METHODS = r"(?:(?P<methods>[A-Za-z]+(?:\s*,\s*[A-Za-z]+)*)\s+)?"
# A range has a path only after a port, since 192.0.2.1/8/a is a path on one address.
_RANGE_SYNTAX = regex.lazy(
    _METHODS + r"\[?(?P<address>[0-9]+(?:\.[0-9]+){3}|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*)\]?"
    r"/(?P<prefix>[0-9]+)\]?(?:(?P<port>:[0-9]+)(?P<path>/[^\s?#]*)?)?"
)
_SYNTAX = regex.lazy(
    _METHODS + r"(?:(?P<scheme>[A-Za-z]+)://)?(?P<authority>[^\s/?#]+)(?P<path>/[^\s?#]*)?(?P<query>[?#]\S*)?"
)
_MAX_LENGTH = 2048


class Rule(NamedTuple):
    """A parsed rule. `str` gives its normal spelling."""

    # A normalised host, a CIDR range, `*.suffix` or `*`.
    host: str
    port: int | None = None
    methods: tuple[str, ...] = ()
    path: str | None = None

    def __str__(self) -> str:
        methods = ",".join(self.methods) + " " if self.methods else ""
        text = methods + hostnames.join_authority(self.host, self.port) + (self.path or "")
        if (
            self.path
            and not self.is_range
            and (_RANGE_SYNTAX.fullmatch(text) or _range_meant(self.host, self.path))
        ):
            # The sandbox may have chosen the path of a suggested rule, and must not turn it into a range.
            return f"{text.removesuffix(self.path)}/%3{self.path[1:]}"
        return text

    @property
    def is_range(self) -> bool:
        return "/" in self.host

    @property
    def wildcard(self) -> bool:
        return self.host.startswith("*")

    @property
    def all_traffic(self) -> bool:
        """Whether this applies to all traffic to its host and port, and not only to some methods or paths."""
        return not self.methods and self.path in (None, "/**")

    @property
    def allowed_ports(self) -> tuple[int, ...]:
        return (self.port,) if self.port else WEB_PORTS

    def matches_host(self, host: str) -> bool:
        """Whether this rule's host pattern matches `host`, which may itself be a wildcard or a range."""
        if self.is_range:
            return addresses.range_opens(self.host, host)
        if self.host == "*":
            return "/" not in host and is_public_host(host)
        if self.wildcard:
            return host.endswith(self.host[1:])
        return hostnames.canonical(host) == hostnames.canonical(self.host)

    def covers(self, other: "Rule") -> bool:
        """Whether this, as an allow rule, permits all that `other` would. If that is unclear, it returns False."""
        other_path = other.path or "/**"
        if self.path is None or self.path == other_path:
            covers_path = True
        elif "*" in other_path:
            covers_path = self.path.endswith("**") and other_path.startswith(self.path[:-2])
        else:
            covers_path = urlpaths.matches(self.path, other_path)
        covers_methods = not self.methods or (bool(other.methods) and set(other.methods) <= set(self.methods))
        covers_ports = set(other.allowed_ports) <= set(self.allowed_ports)
        return self.matches_host(other.host) and covers_ports and covers_methods and covers_path

    def overlaps(self, other: "Rule") -> bool:
        """Whether some host and port fall under both. A rule without a port counts for every port."""
        ports = not self.port or not other.port or self.port == other.port
        return ports and (self.matches_host(other.host) or other.matches_host(self.host))


def is_public_host(host: str) -> bool:
    """Whether `*` may allow `host`: a public address, or a name that is not localhost or under it."""
    if hostnames.is_address(host):
        return addresses.classify(host) == "public"
    return host.rpartition(".")[2] != "localhost"


@lru_cache(maxsize=16384)
def parse_rule(text: str) -> Rule:
    try:
        return _parse(text.strip())
    except ValueError as error:
        raise ValueError(f"bad rule {text[:100]!r}: {error}") from None


def _parse(text: str) -> Rule:
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"it is longer than {_MAX_LENGTH} characters")
    if match := _RANGE_SYNTAX.fullmatch(text):
        port = hostnames.split_authority(match["port"] or "")[1]
        return _rule(_range(match["address"], match["prefix"]), port, match["methods"], match["path"])
    match = _SYNTAX.fullmatch(text)
    if not match:
        raise ValueError("write [METHOD ]HOST[:PORT][/PATH], one host a rule")
    if "," in match["authority"]:
        raise ValueError("give each host a rule of its own")
    host, port = hostnames.split_authority(match["authority"])
    path = match["path"]
    if match["scheme"]:
        port = port or SCHEME_PORTS.get(match["scheme"].lower())
        if not port:
            raise ValueError(f"add the port, which is not known for {match['scheme']}://")
        # A URL copied from a browser ends in this slash, and means the whole site.
        path = None if path == "/" else path
    elif match["query"]:
        raise ValueError("queries are never matched, so leave that part out")
    if path and (meant := _range_meant(_host_pattern(host), path)):
        raise ValueError(f"for a range write {meant}, {meant}:PORT or {meant}:PORT/PATH")
    return _rule(_host_pattern(host), port, match["methods"], path)


def _rule(host: str, port: int | None, methods: str | None, path: str | None) -> Rule:
    names = tuple(sorted(set(re.findall("[A-Z]+", (methods or "").upper()))))
    return Rule(host, port, names, urlpaths.normalise(path) if path else None)


def _range(address: str, prefix: str) -> str:
    try:
        interface = ip_interface(f"{address}/{prefix}")
    except ValueError:
        raise ValueError(
            f"{address}/{prefix} is not an address range; a path of digits needs a port"
        ) from None
    if interface.ip != interface.network.network_address:
        raise ValueError(f"a range is written with its first address: {interface.network}")
    if getattr(interface.ip, "ipv4_mapped", None) and interface.network.num_addresses > 1:
        raise ValueError("write an IPv4 range in the IPv4 form")
    return str(interface.network) if interface.network.num_addresses > 1 else hostnames.normalise(address)


def _range_meant(host: str, path: str) -> str | None:
    """The range that a host and the start of its path spell. As a path on one address, a denial would miss it."""
    with suppress(ValueError):
        network = ip_network(f"{host}/{re.split('[/:]', path)[1]}")
        return hostnames.join_authority(str(network), None) if network.num_addresses > 1 else None
    return None


def _host_pattern(host: str) -> str:
    if host == "*":
        return host
    suffix = host.removeprefix("*.")
    if "*" in suffix or host.startswith("."):
        raise ValueError("a wildcard is `*` or starts with `*.`, as in *.example.com")
    name = hostnames.normalise(suffix)
    if suffix != host and hostnames.is_address(name):
        raise ValueError("a wildcard cannot stand before an address")
    return name if suffix == host else f"*.{name}"
