"""`sandbox why`: explain the policy's verdict on a URL or a path."""

import os
import re
from contextlib import suppress
from typing import Annotated

from typer import Argument

from sandbox.cli.options import PolicyOptions, with_policy
from sandbox.discovery.effective import EffectivePolicy, effective_policy
from sandbox.egress.placeholders import Placeholders
from sandbox.filesystem import explain, globs
from sandbox.filesystem.plan import build_mount_plan
from sandbox.policy import anchors, hostnames, project
from sandbox.policy.files import Layer
from sandbox.policy.matcher import Rules, is_host_loopback
from sandbox.policy.models import Policy, account_of
from sandbox.policy.rules import WEB_PORTS, parse_rule
from sandbox.policy.run_rules import RunRules
from sandbox.policy.system_policy import SystemPolicy
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import within
from sandbox.util.text import printable

_NETWORK_TARGET = re.compile(
    r"([A-Za-z]+\s+)?([a-zA-Z]+://|localhost\b|\[|[\w-]+:\d|[\w-]+(\.[\w-]+)+\.?([:/]|$))"
)


@with_policy
def command(
    target: Annotated[list[str], Argument(metavar="TARGET", help="[METHOD ]URL, HOST[:PORT] or a path.")],
    options: PolicyOptions,
) -> int:
    """Say whether a URL or a path is allowed, by which rule, and where that rule comes from.

    It takes exec's options. The exit status is 0 for allowed and 1 for refused. Write ./notes.txt for a file
    that does not exist yet, or its name is taken for a host.
    """
    system_policy, text = SystemPolicy.load(), " ".join(target)
    effective = effective_policy(options.policy, options.workspace, os.environ, Placeholders().get)
    policy, layers = effective.policy, [*options.layers, *effective.found.layers, system_policy.layer]
    if _NETWORK_TARGET.match(text) and not os.path.lexists(options.cwd / text):
        allowed, lines = _explain_network(text, policy, system_policy, layers, effective.found.scopes)
        if not allowed:  # These tell what a profile has left out.
            lines += "\n".join(effective.found.settings.warnings).splitlines()
    else:
        allowed, lines = _explain_path(text, effective, layers, options)
    print("\n  ".join(map(printable, lines)))
    return 0 if allowed else 1


def _explain_network(
    text: str, policy: Policy, system_policy: SystemPolicy, layers: list[Layer], scopes: dict[str, list[str]]
) -> tuple[bool, list[str]]:
    bare = re.split("[?#]", text)[0]
    try:
        parsed = parse_rule(bare)
    except ValueError as error:
        raise PolicyError(str(error)) from None
    if parsed.is_range:
        raise PolicyError(f"{parsed.host} is a range: ask about one address in it, as in http://ADDRESS/")
    network, host, port = policy.network, parsed.host, parsed.port or 443
    rules = RunRules(
        network.allow,
        network.deny,
        network.tunnel,
        observe=network.observe,
        system_allow=system_policy.allow,
        system_deny=system_policy.value("network", "deny") or (),
    )
    web = port in WEB_PORTS or parsed.methods or parsed.path or re.search("(?i)(http|ws)s?://", bare)
    path = re.search("/.*|$", bare.split("://", 1)[-1])  # As typed, since servers disagree on unusual paths.
    subject = hostnames.join_authority(host, port)
    if web and not (tunnelled := rules.tunnels(host, port)):
        method, url_path = (*parsed.methods, "GET")[0], (path and path[0]) or "/"
        verdict, subject = rules.request(host, port, method, url_path), f"{method} {subject}{url_path}"
    else:
        verdict, tunnelled = rules.uninspected(host, port, bool(network.addons)), True
    if verdict.allowed and hostnames.is_address(address := network.resolve.get(host, host)):
        address_verdict = rules.address(host, port, address, fixed=host in network.resolve)
        verdict = verdict if address_verdict.allowed else address_verdict
    lines = [f"{'allowed' if verdict.allowed else 'refused'}: {subject}", verdict.reason]
    if verdict.rule:
        key = "allow" if verdict.allowed else "deny"
        sources = [layer.source for layer in layers if str(verdict.rule) in _values(layer, "network", key)]
        lines.append(f"rule: {key} {verdict.rule}, from {' and '.join(sources)}")
    elif verdict.observed:
        sources = [layer.source for layer in layers if layer.tables.get("network", {}).get("observe")]
        lines.append(
            f"rule: observe, from {' and '.join(each for each in sources if each != system_policy.layer.source)}"
        )
    elif verdict.ceiling:
        lines.append(f"only an administrator can change that, in {system_policy.layer.source}")
    if verdict.allowed and tunnelled:
        lines.append("it is carried without being read")
    elif verdict.allowed:
        out_of_scope = [
            n for n in scopes if not Rules(scopes[n]).request(host, port, method, url_path).allowed
        ]
        lines += _inspection(policy, host, port, list(policy.secrets) if verdict.observed else out_of_scope)
    hint = f"to allow it{' without --observe' * verdict.observed}: {verdict.fix}"
    return verdict.allowed, lines + ([hint] if verdict.fix else [])


def _inspection(policy: Policy, host: str, port: int, out_of_scope: list[str]) -> list[str]:
    """What else happens to an allowed request."""
    network = policy.network
    lines = [f"the addon {path} may refuse or edit it" for path in network.addons]
    for name, hosts in (item for item in policy.secrets.items() if item[0] not in out_of_scope):
        ports = {rule.port for rule in map(parse_rule, hosts) if rule.matches_host(host)}
        if ports & {None, port}:
            in_clear = port in ports and is_host_loopback(host, port, network.resolve, network.ports)
            where = "headers, path and query" if name in network.secrets_in_url else "headers"
            lines.append(f"over TLS{' or plain HTTP' * in_clear}, the secret {name} is put into its {where}")
    return lines + ([f"it is captured to {network.capture}"] if network.capture else [])


def _explain_path(
    text: str, effective: EffectivePolicy, layers: list[Layer], options: PolicyOptions
) -> tuple[bool, list[str]]:
    policy, path = effective.policy, os.path.join(options.cwd, os.path.expanduser(text))
    for link, target in effective.found.links.items():
        path = target + path.removeprefix(link) if within(path, link) else path
    mount_plan = build_mount_plan(policy.filesystem, options.workspace, os.environ, policy)
    access = explain.path_access(mount_plan, path)
    if access.is_in_image:
        return True, [f"{mount_plan.image}: {path}", *_image_lines(policy, layers)]
    state = "writable" if access.writable else "read-only" if access.readable else "hidden"
    lines = [
        f"{state}: {access.path}",
        access.why + "; it does not exist" * (not os.path.lexists(access.path)),
    ]
    found = [
        f"rule: {key} {anchors.split(value)[1]}, from {layer.source}"
        for layer in layers
        for key in ("read", "write", "sockets", "hide", "protect")
        for value in _values(layer, "filesystem", key)
        if access.mount
        and _caused_mount(key, value, access.mount.why, access.mount.path, str(options.workspace))
    ]
    if access.mount and access.mount.role == "workspace" and policy.filesystem.read_only:
        found = [f"rule: read_only, from {source}" for source in _sources(layers, "read_only")]
    elif not access.mount or access.mount.role == "private":
        found = [
            f"rule: hide {anchors.split(value)[1]}, from {layer.source}"
            for layer in layers
            for value in _values(layer, "filesystem", "hide")
            if globs.covers(value, mount_plan.workspace, access.path)
        ]
        if found:
            return False, [*lines, found[-1]]
    lines += found[-1:] or ["rule: built in"]
    if within(access.path, mount_plan.workspace) and options.cwd != options.workspace:
        lines.append(
            f"the workspace is the project's top, {options.workspace}, by {_sources(layers, 'project')[-1]}"
        )
    elif not (access.readable or within(access.path, mount_plan.workspace)) and _is_in_project(
        access.path, options
    ):
        lines.append("to work in the whole project: --project")
    if (inside := mount_plan.to_guest(access.path)) != access.path:
        lines.append(
            f"commands find it at {inside}, by workspace_at from {_sources(layers, 'workspace_at')[-1]}"
        )
    if not access.writable and (fix := access.fix(writing=access.readable)):
        lines.append(f"to {'write' if access.readable else 'reach'} it: {fix}")
    return access.readable, lines


def _image_lines(policy: Policy, layers: list[Layer]) -> list[str]:
    lines = [f"the image {policy.image} has its own files here, and not the host's"]
    if policy.filesystem.writable_root:
        lines.append(f"rule: writable_root, from {_sources(layers, 'writable_root')[-1]}")
    else:
        lines.append("to write it, in a private layer: --writable-root")
    return lines + [f"commands run as {account}" for account in filter(None, [account_of(policy)])]


def _is_in_project(path: str, options: PolicyOptions) -> bool:
    with suppress(PolicyError):
        return within(path, str(project.find_top(options.cwd)))
    return False


def _sources(layers: list[Layer], switch: str) -> list[str]:
    return [layer.source for layer in layers if layer.tables.get("filesystem", {}).get(switch)]


def _caused_mount(key: str, value: str, why: str, path: str, workspace: str) -> bool:
    """Whether the setting `key = value` caused the mount at `path`, whose stated reason is `why`."""
    if key in ("hide", "protect"):
        return why in (f"hidden by --hide {value}", f"protected by {value}")
    real = os.path.realpath(os.path.join(workspace, os.path.expanduser(value)))
    return why == f"granted by --{key.removesuffix('s')}" and real in (path, "/")


def _values(layer: Layer, table: str, key: str) -> tuple[str, ...]:
    return tuple(layer.tables.get(table, {}).get(key, ()))
