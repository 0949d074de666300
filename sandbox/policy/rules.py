"""Parse and compare network rules: `[METHOD[,METHOD] ]HOST[:PORT][/PATH-GLOB]`."""

import re
from dataclasses import dataclass
from functools import lru_cache

from sandbox.policy import addresses, hostnames, urlpaths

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
_SYNTAX = re.compile(
    r"(?:(?P<methods>[A-Za-z]+(?:\s*,\s*[A-Za-z]+)*)\s+)?"
    r"(?:(?P<scheme>[A-Za-z]+)://)?(?P<authority>[^\s/?#]+)(?P<path>/[^\s?#]*)?(?P<query>[?#]\S*)?"
)
_MAX_LENGTH = 2048


@dataclass(frozen=True, slots=True)
class Rule:
    """A parsed rule. `str` gives its normal spelling."""

    # A normalised host, `*.suffix` or `*`.
    host: str
    port: int | None = None
    methods: tuple[str, ...] = ()
    path: str | None = None

    def __str__(self) -> str:
        methods = ",".join(self.methods) + " " if self.methods else ""
        return methods + hostnames.join_authority(self.host, self.port) + (self.path or "")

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
        """Whether this rule's host pattern matches `host`, which may itself be a wildcard."""
        if self.host == "*":
            return is_public_host(host)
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
    methods = tuple(sorted(set(re.findall("[A-Z]+", (match["methods"] or "").upper()))))
    host = _host_pattern(host)
    if path and hostnames.is_address(host) and path[1:].isdigit() and not port:
        raise ValueError("address ranges are not supported: list each address")
    return Rule(host, port, methods, urlpaths.normalise(path) if path else None)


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
