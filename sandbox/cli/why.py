"""`sandbox why`."""

import os
import re
from typing import Annotated

from typer import Argument

from sandbox.cli.options import PolicyOptions, with_policy
from sandbox.filesystem import explain
from sandbox.filesystem.plan import build_mount_plan
from sandbox.policy import hostnames
from sandbox.policy.files import Layer
from sandbox.policy.matcher import Rules
from sandbox.policy.models import Policy
from sandbox.policy.rules import WEB_PORTS, parse_rule
from sandbox.policy.system_policy import SystemPolicy
from sandbox.util.errors import PolicyError
from sandbox.util.text import printable

_PLACE = re.compile(r"([A-Za-z]+\s+)?([a-zA-Z]+://|localhost\b|\[|[\w-]+:\d|[\w-]+(\.[\w-]+)+\.?([:/]|$))")


@with_policy
def command(
    target: Annotated[list[str], Argument(metavar="TARGET", help="[METHOD ]URL, HOST[:PORT] or a path.")],
    chosen: PolicyOptions,
) -> int:
    """Say whether a URL or a path is allowed, by which rule, and where that rule comes from.

    It takes exec's options. The exit status is 0 for allowed and 1 for refused.
    """
    ceiling, text = SystemPolicy.load(), " ".join(target)
    policy, layers = ceiling.apply(chosen.policy, chosen.workspace), [*chosen.layers, ceiling.layer]
    if _PLACE.match(text) and not os.path.lexists(chosen.workspace / text):
        allowed, lines = _network(text, policy, layers)
    else:
        allowed, lines = _path(text, policy, layers, chosen)
    print("\n  ".join(map(printable, lines)))
    return 0 if allowed else 1


def _network(text: str, policy: Policy, layers: list[Layer]) -> tuple[bool, list[str]]:
    bare = re.split("[?#]", text)[0]
    try:
        asked = parse_rule(bare)
    except ValueError as error:
        raise PolicyError(str(error)) from None
    network, host, port = policy.network, asked.host, asked.port or 443
    rules = Rules(network.allow, network.deny, network.tunnel)
    web = port in WEB_PORTS or asked.methods or asked.path or re.search("(?i)(http|ws)s?://", bare)
    path = re.search("/.*|$", bare.split("://", 1)[-1])  # As typed, since servers read odd ones differently.
    subject = hostnames.join_authority(host, port)
    if web and not (tunnelled := rules.tunnels(host, port)):
        method, where = (*asked.methods, "GET")[0], (path and path[0]) or "/"
        verdict, subject = rules.request(host, port, method, where), f"{method} {subject}{where}"
    else:
        verdict, tunnelled = rules.stream(host, port), True
    if verdict.allowed and hostnames.is_address(address := network.resolve.get(host, host)):
        reach = rules.address(host, port, address, fixed=host in network.resolve)
        verdict = verdict if reach.allowed else reach
    lines = [f"{'allowed' if verdict.allowed else 'refused'}: {subject}", verdict.reason]
    if verdict.rule:
        key = "allow" if verdict.allowed else "deny"
        sources = [each.source for each in layers if str(verdict.rule) in _values(each, "network", key)]
        lines.append(f"rule: {key} {verdict.rule}, from {' and '.join(sources)}")
    if verdict.allowed and tunnelled:
        lines.append("it is carried without being read")
    return verdict.allowed, lines + ([f"to allow it: {verdict.fix}"] if verdict.fix else [])


def _path(text: str, policy: Policy, layers: list[Layer], chosen: PolicyOptions) -> tuple[bool, list[str]]:
    it = explain.path_access(build_mount_plan(policy.filesystem, chosen.workspace, os.environ), text)
    state = "writable" if it.writable else "read-only" if it.readable else "hidden"
    lines = [f"{state}: {it.path}", it.why + "; it does not exist" * (not os.path.lexists(it.path))]
    found = [
        f"rule: {key} {value}, from {layer.source}"
        for layer in layers
        for key in ("read", "write", "sockets", "hide", "protect")
        for value in _values(layer, "filesystem", key)
        if it.mount and _decided(key, value, it.mount.why, it.mount.path, str(chosen.workspace))
    ]
    lines += found[-1:] or ["rule: built in"]
    if not it.writable and (fix := it.fix(writing=it.readable)):
        lines.append(f"to {'write' if it.readable else 'reach'} it: {fix}")
    return it.readable, lines


def _decided(key: str, value: str, why: str, path: str, workspace: str) -> bool:
    if key in ("hide", "protect"):
        return why in (f"hidden by --hide {value}", f"protected by {value}")
    real = os.path.realpath(os.path.join(workspace, os.path.expanduser(value)))
    return why == f"granted by --{key.removesuffix('s')}" and real in (path, "/")


def _values(layer: Layer, table: str, key: str) -> tuple[str, ...]:
    return tuple(layer.tables.get(table, {}).get(key, ()))
