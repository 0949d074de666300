"""Suggest the fewest rules that would allow the traffic in a run's audit log, for `sandbox learn`."""

import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from sandbox.policy.matcher import host_rule
from sandbox.policy.rules import Rule, parse_rule


def suggest_rules(events: Iterable[Mapping[str, Any]]) -> dict[str, list[str]]:
    """The `allow` and `tunnel` lists for a run's network events. What a deny rule refused stays refused."""
    allow: set[Rule] = set()
    tunnel: set[Rule] = set()
    for event in events:
        # The log may come from anywhere, so a malformed event is skipped.
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            if event["verdict"] == "allow" and event["protocol"] != "dns":
                allow.add(_narrowed(parse_rule(event["rule"]), event["host"], event["port"]))
                if event["protocol"] == "tls":
                    tunnel.add(parse_rule(event["host"]))
            elif event.get("fix"):
                name, value = shlex.split(event["fix"])
                {"--allow": allow, "--tunnel": tunnel}[name].add(parse_rule(value))
    return {"allow": _without_redundant(allow), "tunnel": _without_redundant(tunnel)}


def _narrowed(rule: Rule, host: str, port: int) -> Rule:
    """`rule`, for just the host and port that were used."""
    return parse_rule(str(Rule(host, host_rule(host, port).port, rule.methods, rule.path)))


def _without_redundant(rules: set[Rule]) -> list[str]:
    whole_hosts = {(rule.host, rule.port) for rule in rules if not rule.methods and not rule.path}
    kept = (r for r in rules if not (r.methods or r.path) or (r.host, r.port) not in whole_hosts)
    return [str(rule) for rule in sorted(kept, key=lambda rule: (rule.host, str(rule)))]
