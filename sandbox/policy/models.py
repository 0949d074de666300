"""The policy: immutable pydantic models of the config's tables, validated once on input."""

import os
import re
from ipaddress import ip_address
from typing import Annotated, Any, Literal, Self

from sandbox.policy import hostnames
from sandbox.policy.agent_tables import AgentTables
from sandbox.policy.audit_table import Audit
from sandbox.policy.extension_tables import Name
from sandbox.policy.program_tables import ModelServer, Program
from sandbox.policy.rules import parse_rule
from sandbox.policy.table import (
    AfterValidator,
    BeforeValidator,
    Field,
    PathText,
    Seconds,
    Size,
    Table,
    Text,
    ValidationError,
    Variable,
    lower_case,
    model_validator,
)
from sandbox.policy.validation_errors import describe
from sandbox.util.errors import PolicyError

_MAX_LABELS = 64


def _host_only(text: str) -> str:
    rule = parse_rule(text)
    if rule.methods or rule.path:
        raise ValueError(f"{text!r} must be HOST or HOST:PORT, with no method or path")
    return str(rule)


def _secret_host(text: str) -> str:
    if parse_rule(text).host == "*":
        raise ValueError("a secret for every host is no secret: name the hosts")
    if parse_rule(text).is_range:
        raise ValueError("a secret cannot be for an address range: name the hosts")
    return _host_only(text)


def _address(text: str) -> str:
    try:
        return hostnames.normalise(str(ip_address(text.strip().strip("[]"))))
    except ValueError:
        raise ValueError(f"{text!r} is not an IP address") from None


def published_port(value: object) -> int | str:
    """A port that is the same on both sides stays a number."""
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    ports = [part.strip() for part in str(value).split(":")]
    if len(ports) > 2 or not all(re.fullmatch(r"\+?[0-9]{1,9}", p) and 0 < int(p) < 65536 for p in ports):
        raise ValueError(f"{value!r} is not PORT or HOST_PORT:PORT, with ports from 1 to 65535")
    host, guest = int(ports[0]), int(ports[-1])
    return host if host == guest else f"{host}:{guest}"


def _memory(size: int) -> int:
    if size < 4 << 20:
        raise ValueError(
            f"{size} bytes is too little to start anything: give at least 4M, with a unit, as in 512M"
        )
    return size


def _disk(size: int) -> int:
    if size < 1 << 20:
        raise ValueError(f"{size} bytes is too little: give at least 1M, with a unit, as in 2G")
    return size


def _capture_body(size: int) -> int:
    if size > 32 << 20:
        raise ValueError("a capture keeps at most 32M of a body")
    return size


def _profile_name(text: str) -> str:
    # A name is never a path, or a workspace could supply the file.
    if not re.fullmatch(r"\w[\w.-]{0,63}", name := text.strip().lower()):
        cure = "for a file, use --config" if "/" in name else "give one name at a time"
        raise ValueError(f"{text!r:.80} is not a profile's name; {cure}")
    return name


def user_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.$-]{0,63}(:\w[\w.$-]{0,63})?", name := text.strip(), re.ASCII):
        raise ValueError(f"{text!r:.80} is not NAME, UID or either with :GROUP")
    if any(part.isdigit() and int(part) > 0x7FFFFFFF for part in name.split(":")):
        raise ValueError(f"{name} is too large for an id")
    return name


def _guest_folder(text: str) -> str:
    path = "/" + os.path.normpath(text.strip()).lstrip("/")
    if not text.strip().startswith("/"):
        raise ValueError(f"{text!r:.80} is not an absolute path, such as /app")
    if path == "/" or path.split("/")[1] in ("proc", "dev", "sys") or path.startswith("/.sandbox"):
        raise ValueError(f"the sandbox needs {path} for itself")
    return path


def _one_or_many(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_text(value: object) -> object:
    return str(value).lower() if isinstance(value, int) else value


RuleText = Annotated[str, AfterValidator(lambda text: str(parse_rule(text)))]
HostAndPort = Annotated[str, AfterValidator(_host_only)]
HostName = Annotated[str, AfterValidator(lambda text: hostnames.normalise(text.strip()))]
BackendName = Literal["auto", "bubblewrap", "seatbelt", "docker", "gvisor"]
Backend = Annotated[BackendName, BeforeValidator(lower_case)]
ProfileNames = Annotated[
    tuple[Annotated[str, AfterValidator(_profile_name)], ...], BeforeValidator(_one_or_many)
]


class Filesystem(Table):
    read: tuple[PathText, ...] = Field((), description="More paths to read.")
    write: tuple[PathText, ...] = Field(
        (), description="More paths to write. Naming a built-in protected path makes it writable."
    )
    hide: tuple[PathText, ...] = Field((), description="Globs that cannot be read, whatever else is granted.")
    protect: tuple[PathText, ...] = Field(
        (), description="Globs that stay read-only, whatever else is granted."
    )
    sockets: tuple[PathText, ...] = Field(
        (), description="Unix sockets of the host that may be connected to."
    )
    project: bool = Field(
        False, description="Make the project's top the workspace. Commands still start where you are."
    )
    read_only: bool = Field(False, description="Make the workspace read-only.")
    keep_home: bool = Field(False, description="Keep one private home for this workspace between runs.")
    host_caches: bool = Field(
        False, description="Show the host's package caches, under a private layer that takes the changes."
    )
    review: bool | None = Field(None, description="Hold changes for review. Unset, only the agent does.")
    writable_root: bool = Field(
        False, description="Let commands change the image's files, in a private layer, by default as root."
    )
    workspace_at: Annotated[PathText, AfterValidator(_guest_folder)] | None = Field(
        None, description="Where commands find the workspace, such as '/app'."
    )


class Network(Table):
    allow: tuple[RuleText, ...] = Field((), description="Rules: [METHOD[,METHOD] ]HOST[:PORT][/PATH-GLOB].")
    deny: tuple[RuleText, ...] = Field((), description="Rules that override every allow rule.")
    observe: bool = Field(
        False, description="Let through what no rule allows, and mark it. Denials still hold."
    )
    registries: bool = Field(False, description="Allow downloads from your package managers' registries.")
    remotes: bool = Field(False, description="Allow fetching from and pushing to this repository's remotes.")
    tunnel: tuple[HostAndPort, ...] = Field(
        (), description="Allowed hosts whose TLS is passed through without inspection."
    )
    publish: tuple[Annotated[int | str, BeforeValidator(published_port)], ...] = Field(
        (), description="The sandbox's ports to publish on the host's loopback: PORT or 'HOST_PORT:PORT'."
    )
    resolve: dict[HostName, Annotated[str, AfterValidator(_address)]] = Field(
        {}, description="Fixed addresses for names. This allows nothing."
    )
    upstream_ca: PathText | None = Field(
        None, description="A PEM file of more CA certificates to trust for origins."
    )
    secrets_in_url: tuple[Variable, ...] = Field(
        (), description="The secrets that are also put into a request's path and query."
    )
    capture: PathText | None = Field(
        None, description="A file for the inspected traffic: mitmproxy's flows, or HAR if it ends in .har."
    )
    capture_body: Annotated[Size, AfterValidator(_capture_body)] = Field(
        1 << 20, description="How much of each body a capture keeps."
    )
    addons: tuple[PathText, ...] = Field((), description="mitmproxy addons to run on allowed requests.")
    debug: bool = Field(False, description="Print what the proxy does, and the details of its errors.")

    @property
    def ports(self) -> dict[int, int]:
        """The sandbox's port for each published port of the host."""
        pairs = (str(entry).split(":") for entry in self.publish)
        return {int(ports[0]): int(ports[-1]) for ports in pairs}

    @model_validator(mode="after")
    def _check_ports(self) -> Self:
        if len(self.ports) < len(set(self.publish)):
            raise ValueError("a port of the host can lead to only one of the sandbox's")
        return self


class Env(Table):
    keep: tuple[Variable, ...] = Field((), description="The host's variables to pass in; globs work.")
    set: dict[Variable, Annotated[Text, BeforeValidator(_as_text)]] = Field(
        {}, description="Variables to set."
    )


class Limits(Table):
    timeout: Seconds | None = Field(None, description="How long a command may run, such as 90 or '5m'.")
    memory: Annotated[Size, AfterValidator(_memory)] | None = Field(
        None, description="Memory for all processes."
    )
    pids: int | None = Field(None, gt=0, le=4_000_000, description="How many processes and threads at once.")
    cpus: float | None = Field(None, ge=0.01, le=100_000, description="How many processors' worth of time.")
    disk: Annotated[Size, AfterValidator(_disk)] | None = Field(
        None, description="Space for /tmp, home and held changes together."
    )
    upload: Size | None = Field(None, description="How much the run may send, such as '10M'.")
    allow_weaker: bool = Field(
        False, description="With no cgroup, accept per-process limits instead of refusing."
    )


class Policy(AgentTables):
    """What a sandbox may do. Give each table as a dict, as in `Policy(network={"allow": ["example.com"]})`."""

    version: Literal[1] = Field(1, description="The version of this format.")
    profiles: ProfileNames = Field((), description="Named layers: after your config, before the workspace's.")
    optional: tuple[PathText, ...] = Field(
        (), description="Secrets and granted paths that are left out when they are missing."
    )
    backend: Backend = "auto"
    image: Text | None = Field(None, description="The image whose programs run, in place of the host's.")
    user: Annotated[str, BeforeValidator(_as_text), AfterValidator(user_name)] | None = Field(
        None, description="Whom commands run as: NAME or UID, and perhaps :GROUP."
    )
    # Before `network`, so that a misplaced `allow` suggests `network.allow`. See `validation_errors`.
    servers: dict[Name, ModelServer] = Field({}, description="Servers whose URL a variable can change.")
    programs: dict[Name, Program] = Field(
        {}, description="The settings and logins of programs such as agents."
    )
    filesystem: Filesystem = Field(default_factory=Filesystem)
    network: Network = Field(default_factory=Network)
    secrets: dict[Variable, tuple[Annotated[str, AfterValidator(_secret_host)], ...]] = Field(
        {}, description="For each variable, the hosts that may receive its value."
    )
    env: Env = Field(default_factory=Env)
    limits: Limits = Field(default_factory=Limits)
    audit: Audit = Field(default_factory=Audit)

    def __init__(self, /, **tables: Any) -> None:
        try:
            super().__init__(**tables)
        except ValidationError as error:
            raise PolicyError(describe(error, Policy)) from None

    @model_validator(mode="after")
    def _check_label_count(self) -> Self:
        if len(self.audit.labels) > _MAX_LABELS:
            raise ValueError(
                f"a run can have at most {_MAX_LABELS} labels, with those that are added to yours"
            )
        return self

    @model_validator(mode="after")
    def _check_tunnel_conflicts(self) -> Self:
        """The proxy cannot read a tunnel, so it can neither inject a secret nor check a path in one."""
        for tunnel in map(parse_rule, self.network.tunnel):
            for variable, hosts in self.secrets.items():
                if any(tunnel.overlaps(parse_rule(host)) for host in hosts):
                    raise ValueError(f"{variable} cannot be put into traffic that is tunnelled to {tunnel}")
            for rule in map(parse_rule, self.network.deny):
                if not rule.all_traffic and not rule.wildcard and tunnel.overlaps(rule):
                    raise ValueError(f"the deny rule '{rule}' cannot be checked in a tunnel to {tunnel}")
        return self


def account_of(policy: Policy) -> str | None:
    """Whom commands run as. None is the caller, with the same ids as outside."""
    return policy.user or ("root" if policy.filesystem.writable_root else None)
