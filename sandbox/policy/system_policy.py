"""The system's ceiling, which no layer, flag, answer or library call can exceed.

It grants nothing. A key that it sets bounds that key; a key that it leaves out is free.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from sandbox.policy.files import Layer, read_layer, settings
from sandbox.policy.layers import merge
from sandbox.policy.models import Policy
from sandbox.policy.rules import parse_rule
from sandbox.policy.trust import MAXIMA
from sandbox.util import paths
from sandbox.util.errors import PolicyError

# These lists are added to the policy's own. Every other list is the most that may be asked for.
_IMPOSED = (
    "filesystem.hide",
    "filesystem.protect",
    "network.deny",
    "permissions.deny",
    "permissions.ask",
    "audit.",
)
_PATHS = ("filesystem.read", "filesystem.write", "filesystem.sockets")
# For these, the value named is the looser one: a ceiling that holds it leaves the choice free.
_LOOSE = {
    "filesystem.read_only": False,
    "filesystem.review": False,
    "filesystem.keep_home": True,
    "limits.allow_weaker": True,
    "backend": "auto",
}


@dataclass(frozen=True)
class SystemPolicy:
    layer: Layer

    @classmethod
    def load(cls) -> "SystemPolicy":
        try:
            paths.SYSTEM_POLICY.lstat()
        except (FileNotFoundError, NotADirectoryError):
            return cls(Layer(str(paths.SYSTEM_POLICY), {}))
        except OSError as error:
            raise PolicyError(f"cannot read {paths.SYSTEM_POLICY}: {error.strerror}") from None
        return cls(read_layer(paths.SYSTEM_POLICY))

    @property
    def allow(self) -> tuple[str, ...] | None:
        """The most that may ever be allowed on the network, if that is bounded."""
        rules: tuple[str, ...] | None = self.layer.tables.get("network", {}).get("allow")
        return rules

    def apply(self, policy: Policy, workspace: Path) -> Policy:
        """Add the ceiling's denials and limits to `policy`, or refuse it if it asks for more."""
        if not self.layer.tables:
            return policy
        tables = policy.model_dump(exclude_unset=True)
        asked = dict(settings(tables))
        self._bound_tables(tables)
        for key, bound in settings(self.layer.tables):
            value = asked.get(key)
            if key.startswith(("secrets.", "network.resolve.")) or bound == _LOOSE.get(key):
                continue
            if key.startswith(_IMPOSED) or (value is None and not isinstance(bound, tuple)):
                tables = merge(tables, _nested(key, bound))
            elif isinstance(bound, tuple):
                if key == "filesystem.read":
                    bound += self.layer.tables["filesystem"].get("write", ())
                for item in value or ():
                    self._require(
                        any(_within(key, workspace)(item, limit) for limit in bound), key, item, bound
                    )
            else:
                self._require(value <= bound if key in MAXIMA else value == bound, key, value, bound)
        return Policy(**tables)

    def _bound_tables(self, tables: dict[str, Any]) -> None:
        """Where the user chooses the keys, a table in the ceiling lists all that may be chosen."""
        bounds = self.layer.tables
        if "secrets" in bounds:
            for variable, hosts in tables.get("secrets", {}).items():
                limits = bounds["secrets"].get(variable, ())
                for host in hosts:
                    self._require(
                        any(_host_within(host, limit) for limit in limits),
                        f"secrets.{variable}",
                        host,
                        limits,
                    )
        for outer, inner in (("network", "resolve"), ("mcp", None), ("hooks", None), ("tools", None)):
            allowed, chosen = bounds.get(outer), tables.get(outer, {})
            if inner and allowed is not None:
                allowed, chosen = allowed.get(inner), chosen.get(inner, {})
            if allowed is not None:
                for name, value in chosen.items():
                    self._require(allowed.get(name) == value, inner or outer, name, tuple(allowed))

    def _require(self, holds: bool, key: str, value: object, bound: object) -> None:
        if not holds:
            permitted = (", ".join(map(str, bound)) or "none") if isinstance(bound, tuple) else bound
            raise PolicyError(
                f"{key}: {value} exceeds the system's ceiling, which permits: {permitted}\n"
                f"only an administrator can change that, in {self.layer.source}"
            )


def _nested(key: str, value: object) -> dict[str, Any]:
    first, _, rest = key.partition(".")
    return {first: _nested(rest, value) if rest else value}


def _host_within(host: str, limit: str) -> bool:
    inner, outer = parse_rule(host), parse_rule(limit)
    return outer.names(inner.host) and outer.port in (None, inner.port)


def _within(key: str, workspace: Path) -> Callable[[Any, Any], bool]:
    def real(path: str) -> Path:
        return Path(os.path.realpath(workspace / os.path.expanduser(path)))

    if key in _PATHS:
        return lambda path, limit: real(path).is_relative_to(real(limit))
    if key == "network.allow":
        return lambda rule, limit: parse_rule(limit).covers(parse_rule(rule))
    if key == "network.tunnel":
        return _host_within
    if key == "env.keep":
        return fnmatchcase
    return lambda item, limit: bool(item == limit)
