"""Judging lookups, connections, requests and addresses by the rules. Nothing here does I/O."""

import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from sandbox.policy import addresses, hostnames, urlpaths
from sandbox.policy.rules import WEB_PORTS, Rule, is_public_host, parse_rule

UNLISTED = "not on the allowlist"
_LISTED = "on the allowlist"


@dataclass(frozen=True, slots=True)
class Verdict:
    allowed: bool
    reason: str
    rule: Rule | None = None
    fix: str | None = None  # The flags that would allow it.


def flag(name: str, value: object) -> str:
    return f"--{name} {shlex.quote(str(value))}"


def host_rule(host: str, port: int | None) -> Rule:
    """The rule that a person would write for this host and port."""
    return Rule(host, None if port in WEB_PORTS else port)


class RuleIndex:
    """Rules by host and by the fixed start of their path, so that a look-up's cost ignores their number."""

    def __init__(self, rules: Iterable[str], *, denying: bool = False) -> None:
        self._denying = denying
        self._by_host: dict[str, dict[tuple[int | None, bool], Rule]] = {}
        self._by_folder: dict[tuple[str, str], list[Rule]] = {}
        self._deepest = 0
        for text in rules:
            self.add(parse_rule(text))

    def add(self, rule: Rule) -> None:
        host = hostnames.canonical(rule.host)
        self._by_host.setdefault(host, {}).setdefault((rule.port, rule.whole), rule)
        folder = (rule.path or "").partition("*")[0].rpartition("/")[0].lower()
        self._by_folder.setdefault((host, folder), []).append(rule)
        self._deepest = max(self._deepest, folder.count("/"))

    def for_host(self, host: str) -> list[Rule]:
        """A rule for each port and kind, the most exact host first."""
        return [rule for key in self._keys(host) for rule in self._by_host[key].values()]

    def for_port(self, host: str, port: int) -> list[Rule]:
        return [rule for rule in self.for_host(host) if self._has_port(rule, port)]

    def for_request(self, host: str, port: int, method: str, path: str) -> Rule | None:
        segments = path.lower().split("/", self._deepest + 1)[: self._deepest + 1]
        for key in self._keys(host):
            for depth in range(len(segments), 0, -1):
                for rule in self._by_folder.get((key, "/".join(segments[:depth])), ()):
                    if self._has_port(rule, port) and self._takes(rule, method, path):
                        return rule
        return None

    def _keys(self, host: str) -> Iterator[str]:
        host = hostnames.canonical(host)
        suffixes = (f"*{host[i:]}" for i, c in enumerate(host) if c == ".")
        yield from (key for key in (host, *suffixes) if key in self._by_host)
        if "*" in self._by_host and (self._denying or is_public_host(host)):
            yield "*"

    def _has_port(self, rule: Rule, port: int) -> bool:
        return rule.port == port if rule.port else self._denying or port in WEB_PORTS

    def _takes(self, rule: Rule, method: str, path: str) -> bool:
        if rule.methods and method not in rule.methods:
            return False
        if rule.path is None:
            return True
        if self._denying:  # Many servers ignore case and a final slash.
            glob, path = rule.path.lower(), path.lower()
            return urlpaths.matches(glob, path) or urlpaths.matches(glob.rstrip("/"), path.rstrip("/"))
        return urlpaths.matches(rule.path, path)


class Rules:
    def __init__(self, allow: Iterable[str], deny: Iterable[str] = (), tunnel: Iterable[str] = ()) -> None:
        self.allow = RuleIndex(allow)
        self.deny = RuleIndex(deny, denying=True)
        self._tunnel = RuleIndex(tunnel, denying=True)

    def tunnels(self, host: str, port: int) -> bool:
        return bool(self._tunnel.for_port(host, port))

    def lookup(self, host: str) -> Verdict:
        """May this name be reached on any port?"""
        if denial := next((r for r in self.deny.for_host(host) if r.whole and not r.port), None):
            return _denied(denial)
        return _first_or_unlisted(self.allow.for_host(host), host, None)

    def connection(self, host: str, port: int) -> Verdict:
        """May anything at all be sent to this host and port?"""
        if denial := next((rule for rule in self.deny.for_port(host, port) if rule.whole), None):
            return _denied(denial)
        return _first_or_unlisted(self.allow.for_port(host, port), host, port)

    def stream(self, host: str, port: int) -> Verdict:
        """May bytes that we cannot read be sent? Only if no rule needs them read."""
        verdict = self.connection(host, port)
        if not verdict.allowed:
            return verdict
        if denials := self.deny.for_port(host, port):
            return Verdict(
                False, f"the deny rule '{denials[0]}' cannot be checked in traffic that is not inspected"
            )
        whole = next((rule for rule in self.allow.for_port(host, port) if rule.whole), None)
        if not whole:
            reason = "only some HTTP requests are allowed, and this traffic cannot be inspected"
            return Verdict(False, reason, fix=flag("allow", host_rule(host, port)))
        if port in WEB_PORTS and not self.tunnels(host, port):
            return Verdict(
                False, f"this is not HTTP, which port {port} is kept for", fix=flag("tunnel", Rule(host))
            )
        return Verdict(True, _LISTED, whole)

    def request(self, host: str, port: int, method: str, path: str) -> Verdict:
        verdict = self.connection(host, port)
        if not verdict.allowed:
            return verdict
        method, readings = method.upper(), urlpaths.readings(path)
        for reading in readings:
            if denial := self.deny.for_request(host, port, method, reading):
                return _denied(denial)
        found = [self.allow.for_request(host, port, method, reading) for reading in readings]
        if all(found):
            return Verdict(True, _LISTED, found[0])
        if found[0]:
            reason = "servers read this path in different ways, and not all of them are allowed"
            return Verdict(
                False, reason, fix=flag("allow", Rule(host, host_rule(host, port).port, (method,)))
            )
        wanted = Rule(host, host_rule(host, port).port, (method,), readings[0].replace("*", "%2A"))
        return Verdict(False, "no rule allows this method and path", fix=flag("allow", wanted))

    def address(
        self, host: str, port: int, address: str, *, fixed: bool = False, own: bool = False
    ) -> Verdict:
        """May an allowed `host` be dialled at `address`?

        `fixed` means that the user chose the address, and `own` that it is one of this machine's.
        """
        if denial := next((r for r in self.deny.for_port(address, port) if r.whole and not r.wildcard), None):
            return _denied(denial)
        reach = addresses.reach(address)
        if reach == "public" and own:
            reach = "private"
        literal = any(rule.whole and not rule.wildcard for rule in self.allow.for_port(address, port))
        named = any(not rule.wildcard for rule in self.allow.for_port(host, port))
        same = hostnames.canonical(host) == hostnames.canonical(address)
        if fixed or literal or reach == "public" or (named and (same or reach == "private")):
            return Verdict(True, _LISTED)
        if reach == "private":
            reason = f"it resolves to the private address {address}, which a wildcard does not open"
            return Verdict(False, reason, fix=flag("allow", host_rule(host, port)))
        reason = f"it resolves to {address}, a loopback, link-local or metadata address"
        return Verdict(False, reason, fix=flag("resolve", f"{host}={address}"))


def _denied(rule: Rule) -> Verdict:
    return Verdict(False, f"denied by the rule '{rule}'", rule)


def _first_or_unlisted(rules: list[Rule], host: str, port: int | None) -> Verdict:
    if rules:
        return Verdict(True, _LISTED, rules[0])
    return Verdict(False, UNLISTED, fix=flag("allow", host_rule(host, port)))
