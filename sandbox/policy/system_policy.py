"""The system policy, /etc/sandbox/policy.toml: an administrator's upper bound on every run's policy.

No config layer, flag, approval or library call can exceed it. It grants nothing. A key that it sets bounds
that key, and a key that it leaves out is unrestricted. How a key bounds depends on its kind:

    denials and audit collectors   are added to the run's own
    other lists                    must cover every item that the run asks for
    numeric limits                 are maxima, and the default
    other single values            are required, and the default
    secrets, resolve, mcp, hooks   list the only entries that may be used; so does tools
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from sandbox.policy.files import Layer, dotted_items, read_layer
from sandbox.policy.layers import merge
from sandbox.policy.models import Policy
from sandbox.policy.rules import parse_rule
from sandbox.policy.trust import LIMIT_KEYS
from sandbox.util import paths
from sandbox.util.errors import PolicyError

# The lists under these key prefixes are added to the run's policy.
_IMPOSED_KEYS = (
    "filesystem.hide",
    "filesystem.protect",
    "network.deny",
    "permissions.deny",
    "permissions.ask",
    "audit.",
)
_PATH_KEYS = ("filesystem.read", "filesystem.write", "filesystem.sockets")
# The more permissive value of each key. A system policy that sets it leaves the choice to the user.
_PERMISSIVE_VALUES = {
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
        """Only a missing file means no restrictions. One that cannot be read is an error, to fail closed."""
        try:
            paths.SYSTEM_POLICY.lstat()
        except (FileNotFoundError, NotADirectoryError):
            return cls(Layer(str(paths.SYSTEM_POLICY), {}))
        except OSError as error:
            raise PolicyError(f"cannot read {paths.SYSTEM_POLICY}: {error.strerror}") from None
        return cls(read_layer(paths.SYSTEM_POLICY))

    @property
    def allow(self) -> tuple[str, ...] | None:
        """The rules that must cover every network allow rule, or None if there is no such bound."""
        rules: tuple[str, ...] | None = self.layer.tables.get("network", {}).get("allow")
        return rules

    def apply(self, policy: Policy, workspace: Path) -> Policy:
        """Return `policy` with the system's denials and defaults added. Raises if it asks for more."""
        if not self.layer.tables:
            return policy
        tables = policy.model_dump(exclude_unset=True)
        requested = dict(dotted_items(tables))
        self._check_secrets(tables)
        self._check_named_entries(tables)
        for key, bound in dotted_items(self.layer.tables):
            value = requested.get(key)
            already_checked = key.startswith(("secrets.", "network.resolve."))
            if already_checked or bound == _PERMISSIVE_VALUES.get(key):
                continue
            if key.startswith(_IMPOSED_KEYS) or (value is None and not isinstance(bound, tuple)):
                tables = merge(tables, _nested(key, bound))
            elif isinstance(bound, tuple):
                if key == "filesystem.read":
                    # What may be written may also be read.
                    bound += self.layer.tables["filesystem"].get("write", ())
                is_within = _containment_test(key, workspace)
                for item in value or ():
                    self._require(any(is_within(item, limit) for limit in bound), key, item, bound)
            else:
                self._require(value <= bound if key in LIMIT_KEYS else value == bound, key, value, bound)
        return Policy(**tables)

    def _check_secrets(self, tables: dict[str, Any]) -> None:
        """With a [secrets] table, only its variables may be used, and each only for its hosts."""
        if "secrets" in self.layer.tables:
            for variable, hosts in tables.get("secrets", {}).items():
                limits = self.layer.tables["secrets"].get(variable, ())
                for host in hosts:
                    permitted = any(_host_within(host, limit) for limit in limits)
                    self._require(permitted, f"secrets.{variable}", host, limits)

    def _check_named_entries(self, tables: dict[str, Any]) -> None:
        """In tables whose keys the user chooses, each entry must equal the system policy's of that name."""
        for table, subtable in (("network", "resolve"), ("mcp", None), ("hooks", None), ("tools", None)):
            allowed, requested = self.layer.tables.get(table), tables.get(table, {})
            if subtable and allowed is not None:
                allowed, requested = allowed.get(subtable), requested.get(subtable, {})
            if allowed is not None:
                for name, value in requested.items():
                    self._require(allowed.get(name) == value, subtable or table, name, tuple(allowed))

    def _require(self, condition: bool, key: str, value: object, bound: object) -> None:
        if not condition:
            permitted = (", ".join(map(str, bound)) or "none") if isinstance(bound, tuple) else bound
            raise PolicyError(
                f"{key}: {value} exceeds the system policy, which permits: {permitted}\n"
                f"only an administrator can change that, in {self.layer.source}"
            )


def _nested(key: str, value: object) -> dict[str, Any]:
    """`a.b` and 1 become `{"a": {"b": 1}}`."""
    first, _, rest = key.partition(".")
    return {first: _nested(rest, value) if rest else value}


def _host_within(host: str, limit: str) -> bool:
    inner, outer = parse_rule(host), parse_rule(limit)
    return outer.matches_host(inner.host) and outer.port in (None, inner.port)


def _containment_test(key: str, workspace: Path) -> Callable[[Any, Any], bool]:
    """For the list at `key`, the test of whether a requested item is within one of the system policy's."""

    def real(path: str) -> Path:
        # Resolved, so that neither `..` nor a symlink leads out of a permitted folder.
        return Path(os.path.realpath(workspace / os.path.expanduser(path)))

    if key in _PATH_KEYS:
        return lambda path, limit: real(path).is_relative_to(real(limit))
    if key == "network.allow":
        return lambda rule, limit: parse_rule(limit).covers(parse_rule(rule))
    if key == "network.tunnel":
        return _host_within
    if key == "env.keep":
        return fnmatchcase
    return lambda item, limit: bool(item == limit)
