"""All that a proxy needs to know, as plain data. It reads no config, variable or file of the user's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Secret(NamedTuple):
    name: str
    placeholder: str
    value: str
    hosts: Sequence[str]


class CertificateAuthority(NamedTuple):
    """A run's certificate authority, in PEM."""

    certificate: str
    key: str


class Placement(NamedTuple):
    """Where a proxy that is not the launcher's child finds its sockets."""

    factory: str | None = None  # The path at which `factory.py` listens, in the sandbox's network.
    address: str = "127.0.0.1"  # Where the proxy listens for doors and published ports.
    door_port: int = 0
    host_loopback: str | None = None  # The address to dial in place of the host's loopback.


@dataclass(frozen=True, repr=False)
class ProxySettings:
    allow: Sequence[str] = ()
    deny: Sequence[str] = ()
    tunnel: Sequence[str] = ()
    publish: Sequence[int] = ()
    resolve: Mapping[str, str] = field(default_factory=dict)
    asks: bool = False
    ceiling: Sequence[str] | None = None  # The most that an answer or a door may allow.
    upload: int | None = None
    secrets: Sequence[Secret] = ()
    authority: CertificateAuthority | None = None
    trusted: str = ""  # Authorities for origins, beyond the system's, in PEM.
    proxies: Mapping[str, str] = field(default_factory=dict)  # The host's own, by `http`, `https` and `no`.
    record: str | None = None  # With no path, events go over the control channel.
    credential: str | None = None  # What a client of a `guarded` socket must show.
    sockets: Sequence[tuple[str, int]] = ()  # The role and number of each inherited descriptor.
    placement: Placement = field(default_factory=Placement)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "ProxySettings":
        typed: dict[str, Any] = {
            "secrets": [Secret(*secret) for secret in fields["secrets"]],
            "authority": fields["authority"] and CertificateAuthority(*fields["authority"]),
            "placement": Placement(*fields["placement"]),
        }
        return cls(**{**fields, **typed})
