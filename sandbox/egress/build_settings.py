"""Turning a policy and the host's environment into a proxy's settings."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from sandbox.egress import ca_bundle
from sandbox.egress.settings import ProxySettings, Secret
from sandbox.policy.models import Policy
from sandbox.policy.system_policy import SystemPolicy
from sandbox.util.errors import PolicyError

_SHORTEST_STAND_IN = 16


def from_policy(policy: Policy, workspace: str, environ: Mapping[str, str], *, asks: bool) -> ProxySettings:
    network = policy.network
    trusted = ca_bundle.named_by_host(environ)
    if network.upstream_ca:
        trusted += ca_bundle.read_certificates(Path(workspace, os.path.expanduser(network.upstream_ca)))
    return ProxySettings(
        allow=network.allow,
        deny=network.deny,
        tunnel=network.tunnel,
        publish=network.publish,
        resolve=network.resolve,
        asks=asks,
        ceiling=SystemPolicy.load().allow,
        upload=policy.limits.upload,
        secrets=[_secret(name, hosts, environ) for name, hosts in policy.secrets.items()],
        trusted=trusted,
        proxies=_proxies(environ),
    )


def passwords(settings: ProxySettings) -> list[str]:
    """Those of the host's proxies."""
    found = []
    for scheme in ("http", "https"):
        try:
            found.append(urlsplit(settings.proxies.get(scheme, "")).password or "")
        except ValueError:
            continue  # The proxy reports it, if it is ever needed.
    return [password for password in found if len(password) >= 8]


def _secret(name: str, hosts: Sequence[str], environ: Mapping[str, str]) -> Secret:
    value = environ.get(name, "").strip()
    if not value:
        raise PolicyError(f"the secret {name} has no value: set that variable where you start the sandbox")
    if not value.isprintable():
        raise PolicyError(
            f"the secret {name} has a line break or a control character, so no header can carry it"
        )
    # With a stand-in of equal length, a response keeps its Content-Length when the two are swapped.
    length = max(len(value.encode()), _SHORTEST_STAND_IN)
    return Secret(name, os.urandom(length).hex()[:length], value, hosts)


def _proxies(environ: Mapping[str, str]) -> dict[str, str]:
    def named(kind: str) -> str:
        return (environ.get(f"{kind}_proxy") or environ.get(f"{kind.upper()}_PROXY") or "").strip()

    urls = {scheme: url for scheme in ("http", "https") if (url := named(scheme) or named("all"))}
    return {scheme: url if "://" in url else f"http://{url}" for scheme, url in urls.items()} | {
        "no": named("no")
    }
