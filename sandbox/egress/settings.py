"""The proxy's settings, as plain data. The proxy reads none of the user's config, variables or files."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Secret(NamedTuple):
    name: str
    placeholder: str
    value: str  # Empty for a proxy that can never need it.
    hosts: Sequence[str]
    in_url: bool = False
    # With any rules here, it goes only into the requests that they match.
    scope: Sequence[str] = ()


class AddonSource(NamedTuple):
    path: str
    source: str  # The file's bytes, as Latin-1.


class CaptureFormat(NamedTuple):
    is_har: bool
    max_body_bytes: int


class CertificateAuthority(NamedTuple):
    """A run's certificate authority, in PEM."""

    certificate: str
    key: str


class HostEndpoint(NamedTuple):
    """An authenticated proxy port through which host code uses the run's rules and audit log."""

    proxy_url: str
    ca_pem: str


# The settings that an `update` message may change, besides the secrets.
UPDATABLE = ("allow", "deny", "publish", "may_ask", "is_watched")


class ProxyPlacement(NamedTuple):
    """Where a proxy that is not the launcher's child finds its sockets."""

    netns_helper_path: str | None = None  # The Unix socket on which `netns_helper.py` listens.
    listen_address: str = "127.0.0.1"  # For host endpoints and published ports.
    host_endpoint_port: int = 0
    host_loopback: str | None = None  # The address to connect to in place of the host's loopback.
    reaches_loopback: bool = True  # Whether that address does lead there.


class ProxySettings(NamedTuple):
    allow: Sequence[str] = ()
    deny: Sequence[str] = ()
    tunnel: Sequence[str] = ()
    publish: Sequence[tuple[int, int]] = ()  # Each host port, with the sandbox's.
    resolve: Mapping[str, str] = {}
    may_ask: bool = False
    observe: bool = False
    # The system policy's allowlist, which bounds what an answer, observing or a host endpoint can add.
    system_allow: Sequence[str] | None = None
    system_deny: Sequence[str] = ()  # Those of `deny` that are the system policy's.
    upload_limit: int | None = None
    secrets: Sequence[Secret] = ()
    ca: CertificateAuthority | None = None
    upstream_ca_pem: str = ""  # CAs for origins, beyond the system's.
    # The host's *_PROXY variables, under the keys `http`, `https` and `no`.
    upstream_proxies: Mapping[str, str] = {}
    audit_log_path: str | None = None  # With no path, events go over the control channel.
    # How each value starts that the launcher redacts. An event that may hold one goes over the control channel too.
    redacted_beginnings: Sequence[str] = ()
    credential: str | None = None  # The sandbox's password for an `authenticated` listener.
    sockets: Sequence[tuple[str, int]] = ()  # The role and number of each descriptor that it is passed.
    placement: ProxyPlacement = ProxyPlacement()
    capture: CaptureFormat | None = None
    addons: Sequence[AddonSource] = ()
    debug: bool = False
    is_updatable: bool = False  # Whether the rules may change while it runs.
    is_watched: bool = False  # Whether the launcher wants each refusal at once, to show on a terminal.
    # What a proxy takes over from those that died before it in this run.
    restarts: int = 0
    uploaded: int = 0
    names: Mapping[str, str] = {}  # By the address that each has in the sandbox.

    def __repr__(self) -> str:
        """The generated one would print the secrets and the CA's key."""
        return "ProxySettings(...)"

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "ProxySettings":
        typed: dict[str, Any] = {
            "secrets": [Secret(*secret) for secret in fields["secrets"]],
            "ca": fields["ca"] and CertificateAuthority(*fields["ca"]),
            "placement": ProxyPlacement(*fields["placement"]),
            "capture": fields["capture"] and CaptureFormat(*fields["capture"]),
            "addons": [AddonSource(*addon) for addon in fields["addons"]],
        }
        return cls(**{**fields, **typed})
