"""Builds the proxy's settings from a policy and the host's environment."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from sandbox.egress import ca_bundle
from sandbox.egress.capture_file import is_har
from sandbox.egress.placeholders import Placeholders
from sandbox.egress.settings import AddonSource, CaptureFormat, ProxySettings, Secret
from sandbox.policy.config_files import ConfigFile
from sandbox.policy.models import Network, Policy
from sandbox.policy.rules import parse_rule
from sandbox.policy.system_policy import SystemPolicy
from sandbox.util.errors import PolicyError


def from_policy(
    policy: Policy,
    workspace: str,
    environ: Mapping[str, str],
    *,
    may_ask: bool,
    placeholders: Placeholders | None = None,
) -> ProxySettings:
    network, system_policy, proxies = policy.network, SystemPolicy.load(), upstream_proxies(environ)
    if network.allow or may_ask or network.observe:
        system_policy.check_proxies(proxies)
    trusted = "" if system_policy.value("network", "upstream_ca") else ca_bundle.from_environment(environ)
    if network.upstream_ca:
        # Whoever adds a CA to it can pose as a host that receives a secret.
        file = ConfigFile.read(
            Path(workspace, os.path.expanduser(network.upstream_ca)), ca_bundle.MAX_FILE_BYTES
        )
        trusted += ca_bundle.certificates_in(file.path, file.accepted())
    # The system policy's addons come last, so that no other can undo what they did.
    required = system_policy.value("network", "addons") or ()
    addons = sorted(network.addons, key=lambda path: path in required)
    return ProxySettings(
        allow=network.allow,
        deny=network.deny,
        tunnel=network.tunnel,
        publish=list(network.ports.items()),
        resolve=network.resolve,
        may_ask=may_ask,
        observe=network.observe,
        system_allow=system_policy.allow,
        system_deny=system_policy.value("network", "deny") or (),
        upload_limit=policy.limits.upload,
        secrets=[
            _secret(name, hosts, environ, placeholders or Placeholders())._replace(
                in_url=name in network.secrets_in_url
            )
            for name, hosts in policy.secrets.items()
        ],
        upstream_ca_pem=trusted,
        upstream_proxies=proxies | {"no": _proxy_variable(environ, "no")},
        capture=CaptureFormat(is_har(network.capture), network.capture_body) if network.capture else None,
        addons=[_addon(Path(workspace, os.path.expanduser(path))) for path in addons],
        debug=network.debug,
    )


def updated(settings: ProxySettings, network: Network, *, may_ask: bool) -> ProxySettings:
    if set(network.allow) - set(settings.allow) or may_ask > settings.may_ask:
        proxies = {scheme: url for scheme, url in settings.upstream_proxies.items() if scheme != "no"}
        SystemPolicy.load().check_proxies(proxies)
    publish = list(network.ports.items())
    return settings._replace(allow=network.allow, deny=network.deny, publish=publish, may_ask=may_ask)


def for_proxy(settings: ProxySettings) -> ProxySettings:
    """Withhold the value of each secret whose hosts cannot be reached. A capture needs all, to redact them."""
    if settings.may_ask or settings.capture:
        return settings
    allow = list(map(parse_rule, settings.allow)) if settings.secrets else []
    secrets = [
        secret
        if any(rule.overlaps(parse_rule(host)) for host in secret.hosts for rule in allow)
        else secret._replace(value="")
        for secret in settings.secrets
    ]
    return settings._replace(secrets=secrets)


def _addon(path: Path) -> AddonSource:
    """It is read once, before the sandbox runs, and must not be a file that an earlier one changed."""
    file = ConfigFile.read(path)
    return AddonSource(str(file.path), file.accepted().decode("latin-1"))


def upstream_passwords(settings: ProxySettings) -> list[str]:
    """The upstream proxies' passwords, for redaction from the audit log. Short ones would match ordinary text."""
    found = []
    for scheme in ("http", "https"):
        try:
            found.append(urlsplit(settings.upstream_proxies.get(scheme, "")).password or "")
        except ValueError:
            continue  # The proxy reports it, if it is ever needed.
    return [password for password in found if len(password) >= 8]


def _secret(
    name: str, hosts: Sequence[str], environ: Mapping[str, str], placeholders: Placeholders
) -> Secret:
    value = environ.get(name, "").strip()
    if not value:
        raise PolicyError(
            f"the secret {name} has no value: set that variable where you start the sandbox\n"
            f'to run without it, put at the top of the config that names it: optional = ["{name}"]'
        )
    if not value.isprintable():
        raise PolicyError(
            f"the secret {name} has a line break or a control character, so no header can carry it"
        )
    return Secret(name, placeholders.get(name, value), value, hosts)


def upstream_proxies(environ: Mapping[str, str]) -> dict[str, str]:
    """The URL of the host's proxy for each scheme that has one."""
    urls = {
        scheme: _proxy_variable(environ, scheme) or _proxy_variable(environ, "all")
        for scheme in ("http", "https")
    }
    return {scheme: url if "://" in url else f"http://{url}" for scheme, url in urls.items() if url}


def _proxy_variable(environ: Mapping[str, str], kind: str) -> str:
    return (environ.get(f"{kind}_proxy") or environ.get(f"{kind.upper()}_PROXY") or "").strip()
