"""The system policy, /etc/sandbox/policy.toml: an administrator's upper bound on every run's policy.

No config layer, flag, approval or library call can exceed it. It grants nothing. A key that it sets bounds
that key, and a key that it leaves out is unrestricted. How a key bounds depends on its kind:

    denials, addons, collectors    are added to the run's own; so are labels, which replace the run's of the same key
    other lists                    must cover every item that the run asks for
    numeric limits                 are maxima, and the default
    other single values            are required, and the default
    secrets, resolve, mcp, hooks   list the only entries that may be used; so does tools

The keys bound results too. The mount plan is checked against the paths (`filesystem/bounds.py`), and the servers
that the launcher itself sends data to against the network rules. The table [system] exists only in this file.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from sandbox.policy import hostnames
from sandbox.policy.files import Layer, dotted_items, is_present, parse_toml, read_small
from sandbox.policy.layers import PATH_GRANTS, merge
from sandbox.policy.matcher import Rules
from sandbox.policy.models import HostAndPort, Policy
from sandbox.policy.rules import PROXY_PORTS, SCHEME_PORTS, parse_rule
from sandbox.policy.table import Field, PathText, Table, ValidationError
from sandbox.policy.taint import Taint
from sandbox.policy.trust import LIMIT_KEYS
from sandbox.policy.validation_errors import describe
from sandbox.util import paths, regex
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import trace, within

# The lists under these key prefixes are added to the run's policy.
_IMPOSED_KEYS = (
    "filesystem.hide",
    "filesystem.protect",
    "network.deny",
    "network.addons",
    "permissions.deny",
    "permissions.ask",
    "audit.",
)
_CHECKED_KEYS = regex.lazy(
    rf"(secrets|network\.resolve)\..*|filesystem\.({'|'.join(PATH_GRANTS)})", re.DOTALL
)
# The more permissive value of each key. A system policy that sets it leaves the choice to the user.
_PERMISSIVE_VALUES = {
    "filesystem.read_only": False,
    "filesystem.review": False,
    "filesystem.project": True,
    "filesystem.keep_home": True,
    "filesystem.host_caches": True,
    "filesystem.writable_root": True,
    "limits.allow_weaker": True,
    "network.debug": True,
    "network.observe": True,
    "network.registries": True,
    "network.remotes": True,
    "audit.trace": False,
    "backend": "auto",
}


class CeilingError(PolicyError):
    """The system policy refuses something. Unlike a mistake in a config, that goes on record."""

    def __init__(self, reason: str, hint: str = "") -> None:
        super().__init__(f"{reason}\n{hint}" if hint else reason)
        self.reason, self.is_recorded = reason, False


class _SystemTable(Table):
    workspaces: tuple[PathText, ...] | None = Field(
        None, description="The folders that may hold a workspace."
    )
    proxies: tuple[HostAndPort, ...] | None = Field(
        None, description="The upstream proxies that may be used."
    )


class SystemPolicy(NamedTuple):
    layer: Layer
    workspaces: tuple[str, ...] | None = None
    proxies: tuple[str, ...] | None = None

    @classmethod
    def load(cls) -> "SystemPolicy":
        """Only a missing file means no restrictions. One that cannot be read is an error, to fail closed."""
        if not is_present(paths.SYSTEM_POLICY):
            return cls(Layer(str(paths.SYSTEM_POLICY), {}))
        tables = parse_toml(paths.SYSTEM_POLICY, read_small(paths.SYSTEM_POLICY))
        try:
            system = _SystemTable.model_validate(tables.pop("system", {}))
        except ValidationError as error:
            raise PolicyError(f"{paths.SYSTEM_POLICY}: [system]: {describe(error, _SystemTable)}") from None
        layer = Layer.of(str(paths.SYSTEM_POLICY), tables)
        if addons := layer.tables.get("network", {}).get("addons"):
            # The user would choose what a relative path means, and could take traffic past an addon in a tunnel.
            if not all(map(os.path.isabs, addons)):
                raise PolicyError(f"{paths.SYSTEM_POLICY}: network.addons must be absolute paths")
            layer.tables["network"].setdefault("tunnel", ())
        return cls(layer, system.workspaces, system.proxies)

    def value(self, table: str, key: str) -> Any:
        """What the file sets a key to, or None."""
        return self.layer.tables.get(table, {}).get(key)

    @property
    def allow(self) -> tuple[str, ...] | None:
        """The rules that must cover every network allow rule, or None if there is no such bound."""
        rules: tuple[str, ...] | None = self.value("network", "allow")
        return rules

    def path_bound(self, key: str) -> tuple[str, ...] | None:
        """The folders that must hold what is granted by `read`, `write` or `sockets`, or None for no bound."""
        read, write = self.value("filesystem", "read"), self.value("filesystem", "write")
        # What can be written can also be read, so each of those two keys has a bearing on the other.
        bounds: dict[str, tuple[str, ...] | None] = {
            "read": None if read is None else read + (write or ()),
            "write": read if write is None else write,
            "sockets": self.value("filesystem", "sockets"),
        }
        return bounds[key]

    def permits_path(self, key: str, real: str, workspace: str | None) -> bool:
        bound = self.path_bound(key)
        return bound is None or is_within_bound(real, bound, workspace)

    def imposed_paths(self, key: str) -> tuple[str, ...]:
        """The patterns of `hide` or `protect`. `~` also means the account's home, or changing $HOME would lift them."""
        patterns: tuple[str, ...] = self.value("filesystem", key) or ()
        in_home = [pattern[1:] for pattern in patterns if within(pattern, "~")]
        return (
            (*patterns, *(home + rest for home in paths.homes()[1:] for rest in in_home))
            if in_home
            else patterns
        )

    def permits_variable(self, name: str) -> bool:
        """Whether the value of this variable of the host may enter a sandbox."""
        bound = self.value("env", "keep")
        return bound is None or any(fnmatchcase(name, pattern) for pattern in bound)

    def check_server(self, what: str, url: str, method: str = "POST") -> None:
        """Raise unless the network rules permit a request below `url`, which the launcher makes outside the proxy."""
        if self.allow is None and not self.value("network", "deny"):
            return
        host, port = _host_and_port(what, url)
        authority, path = hostnames.join_authority(host, port), urlsplit(url).path.rstrip("/") + "/"
        allow = (authority,) if self.allow is None else self.allow
        verdict = Rules(allow, self.value("network", "deny") or ()).request(host, port, method, path)
        if not verdict.allowed:
            raise self.exceeded(f"{what}: {authority} exceeds the system policy: {verdict.reason}")

    def check_proxies(self, proxies: Mapping[str, str]) -> None:
        """Raise unless each upstream proxy, given by scheme, is permitted. It could carry traffic anywhere."""
        for scheme, url in proxies.items():
            what = f"{scheme.upper()}_PROXY"
            if self.proxies is None:
                self.check_server(what, url)
            else:
                host = hostnames.join_authority(*_host_and_port(what, url))
                self.require(
                    any(_host_within(host, limit) for limit in self.proxies), what, host, self.proxies
                )

    def apply(self, policy: Policy, workspace: Path) -> Policy:
        """Return `policy` with the system's denials and defaults added. Raises if it asks for more."""
        if not self.layer.tables:
            return policy
        tables = policy.model_dump(exclude_unset=True)
        requested = dict(dotted_items(tables))
        self._check_secrets(tables)
        self._check_named_entries(tables)
        for name in PATH_GRANTS:
            for path in getattr(policy.filesystem, name):
                real = os.path.realpath(workspace / os.path.expanduser(path))
                permitted = self.permits_path(name, real, str(workspace))
                self.require(permitted, f"filesystem.{name}", path, self.path_bound(name))
        for key, bound in dotted_items(self.layer.tables):
            value = requested.get(key)
            already_checked = _CHECKED_KEYS.fullmatch(key)
            if already_checked or bound == _PERMISSIVE_VALUES.get(key):
                continue
            if key in ("filesystem.hide", "filesystem.protect"):
                bound = self.imposed_paths(key.removeprefix("filesystem."))
            if key.startswith("audit.labels."):  # A label's own key may have dots.
                tables = merge(tables, {"audit": {"labels": {key.split(".", 2)[2]: bound}}})
            elif key.startswith(_IMPOSED_KEYS) or (value is None and not isinstance(bound, tuple)):
                tables = merge(tables, _nested(key, bound))
            elif isinstance(bound, tuple):
                is_within = _containment_test(key)
                for item in value or ():
                    self.require(any(is_within(item, limit) for limit in bound), key, item, bound)
            else:
                self.require(value <= bound if key in LIMIT_KEYS else value == bound, key, value, bound)
        return Policy(**tables)

    def _check_secrets(self, tables: dict[str, Any]) -> None:
        """With a [secrets] table, only its variables may be used, and each only for its hosts."""
        if (listed := self.layer.tables.get("secrets")) is not None:
            for variable, hosts in tables.get("secrets", {}).items():
                self.require(variable in listed, "secrets", variable, tuple(listed))
                for host in hosts:
                    permitted = any(_host_within(host, limit) for limit in listed[variable])
                    self.require(permitted, f"secrets.{variable}", host, listed[variable])

    def _check_named_entries(self, tables: dict[str, Any]) -> None:
        """In tables whose keys the user chooses, each entry must equal the system policy's of that name."""
        for table, subtable in (("network", "resolve"), ("mcp", None), ("hooks", None), ("tools", None)):
            allowed, requested = self.layer.tables.get(table), tables.get(table, {})
            if subtable and allowed is not None:
                allowed, requested = allowed.get(subtable), requested.get(subtable, {})
            if allowed is not None:
                for name, value in requested.items():
                    self.require(allowed.get(name) == value, subtable or table, name, tuple(allowed))

    def require(self, condition: bool, key: str, value: object, bound: object) -> None:
        if not condition:
            permitted = (", ".join(map(str, bound)) or "none") if isinstance(bound, tuple) else bound
            raise self.exceeded(f"{key}: {value} exceeds the system policy, which permits: {permitted}")

    def exceeded(self, problem: str) -> CeilingError:
        return CeilingError(problem, f"only an administrator can change that, in {self.layer.source}")


def is_within_bound(real: str, bound: Iterable[str], workspace: str | None) -> bool:
    """A relative folder of the bound starts at `workspace`. One that a planted symlink redirects permits nothing."""
    taint = Taint([workspace] if workspace else ())
    folders = (os.path.join(workspace or "", os.path.expanduser(folder)) for folder in bound)
    limits = map(trace, filter(os.path.isabs, folders))
    return any(within(real, limit.real) and not taint.planted_link(limit, strict=False) for limit in limits)


def _host_and_port(what: str, url: str) -> tuple[str, int]:
    try:
        parts = urlsplit(url)
        return hostnames.normalise(parts.hostname or ""), parts.port or (SCHEME_PORTS | PROXY_PORTS)[
            parts.scheme
        ]
    except (ValueError, KeyError):  # The URL may hold a password, so it is not shown.
        raise PolicyError(
            f"{what} is not an HTTP URL, so it cannot be checked against the system policy"
        ) from None


def _nested(key: str, value: object) -> dict[str, Any]:
    """`a.b` and 1 become `{"a": {"b": 1}}`."""
    first, _, rest = key.partition(".")
    return {first: _nested(rest, value) if rest else value}


def _host_within(host: str, limit: str) -> bool:
    inner, outer = parse_rule(host), parse_rule(limit)
    return outer.matches_host(inner.host) and outer.port in (None, inner.port)


def _containment_test(key: str) -> Callable[[Any, Any], bool]:
    """For the list at `key`, the test of whether a requested item is within one of the system policy's."""
    if key == "network.allow":
        return lambda rule, limit: parse_rule(limit).covers(parse_rule(rule))
    if key == "network.tunnel":
        return _host_within
    if key == "env.keep":
        # In the limit only `*` can stand for a wildcard: `A?` matches the text `A*`, but not all that it matches.
        return lambda item, limit: (
            item == limit
            or (
                fnmatchcase(item, limit)
                and "[" not in item
                and not (set(item) & set("*?") and set(limit) & set("?["))
            )
        )
    return lambda item, limit: bool(item == limit)
