"""Evaluate the network rules for a DNS lookup, a connection, an HTTP request or a resolved address.

The default is to refuse, and a deny rule beats every allow rule. Hosts must already be normalised
(`hostnames.normalise`). Nothing here does I/O: the proxy asks, and enforces the verdict.
"""

import shlex
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from sandbox.policy import addresses, hostnames, urlpaths
from sandbox.policy.rules import WEB_PORTS, Rule, is_public_host, parse_rule

UNLISTED = "not on the allowlist"
_LISTED = "on the allowlist"


class Verdict(NamedTuple):
    """A decision, with its reason and the rule that made it."""

    allowed: bool
    reason: str
    rule: Rule | None = None
    # For a refusal, or for what is observed, the flag that would allow it.
    fix: str | None = None
    observed: bool = False  # It is allowed only because of --observe.
    ceiling: bool = False  # The system policy refuses it.


class Rules:
    """A run's allow, deny and tunnel rules, with a method for each question that the proxy asks."""

    def __init__(self, allow: Iterable[str], deny: Iterable[str] = (), tunnel: Iterable[str] = ()) -> None:
        self.allow = RuleIndex(allow)
        self.deny = RuleIndex(deny, broad=True)
        self._tunnel = RuleIndex(tunnel, broad=True)

    def with_lists(self, allow: "RuleIndex", deny: "RuleIndex") -> "Rules":
        """Plain rules with these lists, and the same tunnels."""
        rules = Rules.__new__(Rules)
        rules.allow, rules.deny, rules._tunnel = allow, deny, self._tunnel
        return rules

    def tunnels(self, host: str, port: int) -> bool:
        """Is TLS to this host passed through without inspection? This allows nothing by itself."""
        return bool(self._tunnel.for_port(host, port))

    def lookup(self, host: str) -> Verdict:
        """May this name be looked up? Only if an allow rule matches it, and it is not denied outright."""
        if denial := next(
            (rule for rule in self.deny.for_host(host) if rule.all_traffic and not rule.port), None
        ):
            return _denied(denial)
        return _allowed_if_any(self.allow.for_host(host), host, None)

    def connection(self, host: str, port: int) -> Verdict:
        """May anything at all be sent to this host and port? `request` or `uninspected` then decides what."""
        if denial := next((rule for rule in self.deny.for_port(host, port) if rule.all_traffic), None):
            return _denied(denial)
        return _allowed_if_any(self.allow.for_port(host, port), host, port)

    def uninspected(self, host: str, port: int, has_addons: bool = False) -> Verdict:
        """May traffic that the proxy cannot inspect be sent? Not if it would bypass a rule or an addon."""
        verdict = self.connection(host, port)
        if not verdict.allowed:
            return verdict
        if denials := self.deny.for_port(host, port):
            reason = f"the deny rule '{denials[0]}' cannot be checked in traffic that is not inspected"
            return Verdict(False, reason)
        whole_host_rule = next((rule for rule in self.allow.for_port(host, port) if rule.all_traffic), None)
        if not whole_host_rule:
            reason = "only some HTTP requests are allowed, and this traffic cannot be inspected"
            return Verdict(False, reason, fix=flag("allow", host_rule(host, port)))
        if port in WEB_PORTS and not self.tunnels(host, port):
            reason = f"this is not HTTP, which port {port} is kept for"
            return Verdict(False, reason, fix=flag("tunnel", Rule(host)))
        if has_addons and not self.tunnels(host, port):
            reason = "this is not HTTP, so the addons cannot see it"
            return Verdict(False, reason, fix=flag("tunnel", Rule(host, port)))
        return Verdict(True, _LISTED, whole_host_rule)

    def request(self, host: str, port: int, method: str, path: str) -> Verdict:
        """May this HTTP request be sent?

        Servers disagree on what a path such as `/docs/..%2Fadmin` means. To stop path traversal, no
        interpretation of the path may be denied, and every one must be allowed.
        """
        verdict = self.connection(host, port)
        if not verdict.allowed:
            return verdict
        by_path = self.allow.has_paths(host) or self.deny.has_paths(host)
        method, paths = (
            method.upper(),
            urlpaths.interpretations(path) if by_path else (urlpaths.normalise(path),),
        )
        if not paths:
            return Verdict(False, "servers could read this path in too many ways to check")
        for candidate in paths:
            if denial := self.deny.for_request(host, port, method, candidate):
                return _denied(denial)
        matches = [self.allow.for_request(host, port, method, candidate) for candidate in paths]
        if all(matches):
            return Verdict(True, _LISTED, matches[0])
        rule_port = host_rule(host, port).port
        if matches[0]:
            reason = "servers read this path in different ways, and not all of them are allowed"
            return Verdict(False, reason, fix=flag("allow", Rule(host, rule_port, (method,))))
        # The sandbox chose the path, so a `*` in it must not become a wildcard in the suggested rule.
        suggested = Rule(host, rule_port, (method,), paths[0].replace("*", "%2A"))
        return Verdict(False, "no rule allows this method and path", fix=flag("allow", suggested))

    def address(
        self, host: str, port: int, address: str, *, fixed: bool = False, own: bool = False
    ) -> Verdict:
        """The SSRF guard: may the proxy connect to `address`, which the allowed `host` resolved to?

        A public address needs nothing more. A private one needs a rule that names the host, and not a
        wildcard. A local one (loopback, link-local, metadata) must itself be named by the user. To stop
        DNS rebinding, the caller must connect to the address that was checked, and not resolve again.

        `fixed` means that the user chose the address with --resolve. `own` means that it is one of this
        machine's, which makes a public address count as private.
        """
        # Wildcards are for names. `*` would match the address of every host.
        denials = (
            rule for rule in self.deny.for_port(address, port) if rule.all_traffic and not rule.wildcard
        )
        if denial := next(denials, None):
            return _denied(denial)
        kind = addresses.classify(address)
        if kind == "public" and own:
            kind = "private"
        address_listed = any(
            rule.all_traffic and not rule.wildcard for rule in self.allow.for_port(address, port)
        )
        host_listed = any(not rule.wildcard for rule in self.allow.for_port(host, port))
        host_is_address = hostnames.canonical(host) == hostnames.canonical(address)
        if fixed or address_listed or kind == "public":
            return Verdict(True, _LISTED)
        if host_listed and (host_is_address or kind == "private"):
            return Verdict(True, _LISTED)
        if kind == "private":
            reason = f"it resolves to the private address {address}, which a wildcard does not open"
            return Verdict(False, reason, fix=flag("allow", host_rule(host, port)))
        reason = f"it resolves to {address}, a loopback, link-local or metadata address"
        return Verdict(False, reason, fix=flag("resolve", f"{host}={address}"))


class RuleIndex:
    """Rules indexed by host and by the literal prefix of their path, so that a lookup does not try them all.

    Allow rules match narrowly: no port means 80 and 443, `*` means public hosts, and a path is exact.
    `broad` is for deny and tunnel rules: no port means every port, `*` means every host, and a path
    matches whatever its case or trailing slash.
    """

    def __init__(self, rules: Iterable[str], *, broad: bool = False) -> None:
        self._broad = broad
        self._by_host: dict[str, dict[tuple[int | None, bool], Rule]] = {}
        self._by_prefix: dict[tuple[str, str], list[Rule]] = {}
        self._with_paths: set[str] = set()
        self._ranges: list[str] = []
        self._max_depth = 0
        # Most requests are for the same host as the one before.
        self._host_patterns = lru_cache(maxsize=64)(lambda host: tuple(self._find_patterns(host)))
        for text in rules:
            self.add(parse_rule(text))

    def add(self, rule: Rule) -> None:
        self._host_patterns.cache_clear()
        host = hostnames.canonical(rule.host)
        if rule.is_range and host not in self._by_host:
            self._ranges.append(host)
        if rule.path not in (None, "/**"):
            self._with_paths.add(host)
        self._by_host.setdefault(host, {}).setdefault((rule.port, rule.all_traffic), rule)
        prefix = (rule.path or "").partition("*")[0].rpartition("/")[0].lower()
        self._by_prefix.setdefault((host, prefix), []).append(rule)
        self._max_depth = max(self._max_depth, prefix.count("/"))

    def for_host(self, host: str) -> list[Rule]:
        """The rules for `host`, most specific first. Of a pattern's rules, one for each port and `all_traffic`."""
        return [rule for pattern in self._host_patterns(host) for rule in self._by_host[pattern].values()]

    def has_paths(self, host: str) -> bool:
        return not self._with_paths.isdisjoint(self._host_patterns(host))

    def for_port(self, host: str, port: int) -> list[Rule]:
        return [rule for rule in self.for_host(host) if self._matches_port(rule, port)]

    def for_request(self, host: str, port: int, method: str, path: str) -> Rule | None:
        """The matching rule with the most specific host and the longest path prefix, if any."""
        segments = path.lower().split("/", self._max_depth + 1)[: self._max_depth + 1]
        for pattern in self._host_patterns(host):
            for depth in range(len(segments), 0, -1):
                for rule in self._by_prefix.get((pattern, "/".join(segments[:depth])), ()):
                    if self._matches_port(rule, port) and self._matches_request(rule, method, path):
                        return rule
        return None

    def _find_patterns(self, host: str) -> Iterator[str]:
        """The indexed patterns that match `host`: for a.b.c, those among a.b.c, *.b.c, *.c and *."""
        forms = dict.fromkeys((hostnames.canonical(host), host))
        if self._broad and ":" in host:  # A denial holds for each spelling of an address.
            forms[hostnames.canonical(str(addresses.unwrap(host)))] = None
        host = hostnames.canonical(host)
        wildcards = (f"*{host[i:]}" for i, character in enumerate(host) if character == ".")
        yield from (pattern for pattern in (*forms, *wildcards) if pattern in self._by_host)
        if self._ranges and (host == "localhost" or hostnames.is_address(host)):
            holds = addresses.range_holds if self._broad else addresses.range_opens
            yield from (cidr for cidr in self._ranges if any(holds(cidr, form) for form in forms))
        if "*" in self._by_host and (self._broad or is_public_host(host)):
            yield "*"

    def _matches_port(self, rule: Rule, port: int) -> bool:
        return rule.port == port if rule.port else self._broad or port in WEB_PORTS

    def _matches_request(self, rule: Rule, method: str, path: str) -> bool:
        if rule.methods and method not in rule.methods:
            return False
        if rule.path is None:
            return True
        if self._broad:
            # Many servers ignore case and a trailing slash, so /ADMIN/ must not bypass a denial of /admin.
            glob, path = rule.path.lower(), path.lower()
            return urlpaths.matches(glob, path) or urlpaths.matches(glob.rstrip("/"), path.rstrip("/"))
        return urlpaths.matches(rule.path, path)


def flag(name: str, value: object) -> str:
    """A command-line flag for a hint. It is quoted against shell injection, since the user will paste it."""
    return f"--{name} {shlex.quote(str(value))}"


def host_rule(host: str, port: int | None) -> Rule:
    """The rule that a person would write for this host and port."""
    return Rule(host, None if port in WEB_PORTS else port)


def is_host_loopback(host: str, port: int, resolve: Mapping[str, str], published: Container[int]) -> bool:
    """Whether a connection is sure to end at a server of the host's own, on its loopback.

    Another name may resolve to loopback now and elsewhere later. A published port leads back into the sandbox.
    """
    names = {hostnames.canonical(name) for name in (host, resolve.get(host, host))}
    return names == {"localhost"} and port not in published


def _denied(rule: Rule) -> Verdict:
    return Verdict(False, f"denied by the rule '{rule}'", rule)


def _allowed_if_any(rules: list[Rule], host: str, port: int | None) -> Verdict:
    if rules:
        return Verdict(True, _LISTED, rules[0])
    return Verdict(False, UNLISTED, fix=flag("allow", host_rule(host, port)))
