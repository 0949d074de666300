"""Finds the package managers' registries, for `network.registries`.

They are those that the user's own settings name, or else the tools' defaults. Each is allowed for downloads, and the
proxy holds its credentials. What a project or a sandbox could have written adds neither a rule nor a secret.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from sandbox.discovery import registry_defaults, registry_settings
from sandbox.discovery.findings import Findings
from sandbox.discovery.registry_logins import Logins
from sandbox.discovery.registry_settings import Registry
from sandbox.filesystem import package_managers, settings_trust
from sandbox.filesystem.package_tools import LOGIN_FILES
from sandbox.filesystem.settings_places import Places
from sandbox.filesystem.user_settings import SettingsSource
from sandbox.policy.models import Policy
from sandbox.policy.rules import Rule, is_public_host, parse_rule
from sandbox.policy.system_policy import SystemPolicy
from sandbox.util.errors import PolicyError

_READING = ("GET", "HEAD")
_REFUSED_UPLOAD = r"(?im)\b403\b.*\b(?:PUT|publish|upload|deploy)|\b(?:PUT|publish|upload|deploy).*\b403\b"


def find(findings: Findings) -> None:
    source, system_policy = findings.source, SystemPolicy.load()
    settings, held = registry_settings.read(source, dict(source.environ))
    own = [setting for setting in settings if setting.is_own]
    found = [each for setting in own for each in registry_settings.registries(setting, source.environ)]
    found += registry_defaults.find(source, settings, found)
    found += [server for each in found if each.tool.index_answers for server in _file_servers(source, each)]

    # A tool that the run never uses must not stop it, so what the system policy does not permit is left out.
    rules = {index: list(_permitted(_rules(each), system_policy)) for index, each in enumerate(found)}
    by_origin = defaultdict[str, list[str]](list)
    for index, each in enumerate(found):
        by_origin[each.origin] += map(str, rules[index])
    for origin, allow in by_origin.items():
        findings.grant(origin, {"network": {"allow": tuple(dict.fromkeys(allow))}})

    allowed = [each for index, each in enumerate(found) if rules[index]]
    logins = Logins(findings, allowed, partial(_is_permitted, source, system_policy))
    logins.hold_all([setting for setting in own if setting.is_copied])
    held.placeholders = logins.placeholders
    for title, path in list(held.trees):
        if path not in logins.origins and any(tool.title == title for tool in LOGIN_FILES):
            del held.trees[title, path]

    network = source.policy.network
    network = network.model_copy(update={"allow": sum(map(tuple, by_origin.values()), network.allow)})
    # Uploads by accident: a rule for a whole host, or for every host, does not bring the user's token with it.
    deliberate = [rule for rule in map(parse_rule, network.allow) if rule.methods]
    for name in logins.names:
        hosts = list(map(parse_rule, findings.secrets[name][1]))
        findings.scopes[name] = [
            *(str(host._replace(methods=_READING)) for host in hosts),
            *(str(rule) for rule in deliberate if any(map(rule.overlaps, hosts))),
        ]
    policy = source.policy.model_copy(update={"network": network})
    findings.settings = package_managers.settings(source._replace(policy=policy), held) | findings.settings
    findings.settings.hints[_REFUSED_UPLOAD] = (
        "`-p packages` allows downloads from your registries, and no uploads"
    )


def _rules(registry: Registry) -> list[Rule]:
    """Files lie anywhere on a registry's host. But a git server has much else, so there the path counts."""
    host, port, path = registry.host, registry.port, registry.path.rstrip("/").replace("*", "%2A")
    if registry.is_git:
        return [
            Rule(host, port, ("GET",), f"{path}/info/refs"),
            Rule(host, port, ("POST",), f"{path}/git-upload-pack"),
        ]
    posts = registry.tool.posts if registry.is_index else ()
    return [Rule(host, port, _READING), *(Rule(host, port, ("POST",), f"{path}/{end}") for end in posts)]


def _permitted(rules: Sequence[Rule], system_policy: SystemPolicy) -> Iterator[Rule]:
    """The parts of `rules` that the system policy permits."""
    for rule in rules:
        with suppress(ValueError):  # Such as a path that is too long.
            rule = parse_rule(str(rule))
            if system_policy.allow is None:
                yield rule
            for limit in map(parse_rule, system_policy.allow or ()):
                methods = tuple(
                    method for method in rule.methods if method in (limit.methods or rule.methods)
                )
                if methods and limit.covers(
                    part := rule._replace(methods=methods, path=rule.path or limit.path)
                ):
                    yield part


def _is_permitted(source: SettingsSource, system_policy: SystemPolicy, tables: Mapping[str, Any]) -> bool:
    """A tunnel also rules out a secret."""
    try:
        policy = Policy(network={"tunnel": source.policy.network.tunnel}, **tables)
        system_policy.apply(policy, Path(source.workspace))
    except PolicyError:
        return False
    return True


def _file_servers(source: SettingsSource, registry: Registry) -> Iterator[Registry]:
    """The hosts that an index has named for its files, when the user's own tool last asked it."""
    for place in Places(source, source.environ).existing([registry.tool.index_answers]):
        if re.fullmatch(rf"{re.escape(registry.host)}-[0-9a-f]{{16}}", os.path.basename(place.path)):
            with suppress(PolicyError, ValueError, LookupError, TypeError, RecursionError):
                content = settings_trust.read_own(source, path := f"{place.path}/config.json")
                url = re.match(r"https?://[^/?#@\s]+(?![^/])", json.loads(content or b"")["dl"])
                for server in registry_settings.in_text(registry.tool, path, url[0] if url else ""):
                    # SSRF: a registry on the internet must not open a port of this machine.
                    if is_public_host(server.host) or not is_public_host(registry.host):
                        yield replace(server, is_git=False)
