"""Saves a run's policy as plain data, and works out the policy of a run that resumes it.

A value that may be a secret is saved only as a salted hash. A resumed run takes it from the config or the flags.
Only a named sandbox's policy is saved `whole`.
"""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Self

from sandbox.policy.agent_tables import STRICTEST_FIRST
from sandbox.policy.env_files import hint_to_give_again
from sandbox.policy.extension_tables import GUARD_EVENTS, Hook
from sandbox.policy.files import Layer
from sandbox.policy.layers import merge, merged
from sandbox.policy.models import Policy
from sandbox.util.errors import PolicyError

Key = tuple[str, ...]
Settings = dict[Key, Any]  # A policy's tables, flattened, with JSON values.

# Lists in which an item only takes access away.
DENIALS = (
    ("filesystem", "hide"),
    ("filesystem", "protect"),
    ("network", "deny"),
    ("permissions", "deny"),
    ("permissions", "ask"),
    *(("hooks", event) for event in GUARD_EVENTS),
)
_PATH_GRANTS = (("filesystem", "read"), ("filesystem", "write"), ("filesystem", "sockets"))
_UPSTREAM_CA, _COLLECTORS = ("network", "upstream_ca"), ("audit", "forward")
_OBSERVE = ("network", "observe")
_CAPTURE, _ADDONS = ("network", "capture"), ("network", "addons")


@dataclass(frozen=True)
class SavedPolicy:
    settings: Settings
    # What the config files said then, to tell what they have gained since. None if that is not known.
    config: Settings | None
    salt: str = ""
    whole: bool = False  # Whether `settings` has the secret values themselves.

    @classmethod
    def of(cls, policy: Policy, config: Policy, *, whole: bool = False) -> Self:
        salt = os.urandom(16).hex()
        settings, from_files = (
            {
                key: _digest(salt, value) if _is_secret(key) else value
                for key, value in _settings(each).items()
            }
            for each in (policy, config)
        )
        return cls(_settings(policy) if whole else settings, from_files, salt, whole)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(_flatten(data["policy"]), _flatten(data["config"]), data["salt"], "whole" in data)

    @classmethod
    def from_start_event(cls, start: Mapping[str, Any]) -> Self | None:
        """The policy in a run's `start` event, which has no secret values, and only the origin of a URL."""
        try:
            recorded = _flatten(start["policy"])
        except (KeyError, AttributeError):
            return None
        # The log spells out every default. A hook must equal the config's, or it would run twice.
        for key in (key for key in recorded if key[0] == "hooks"):
            recorded[key] = [Hook(**hook).model_dump(exclude_defaults=True) for hook in recorded[key]]
        defaults = _flatten(Policy().model_dump(mode="json"))
        if any(key[0] == "programs" for key in recorded):  # There `false` declines the shared login.
            del defaults["filesystem", "keep_home"]
        return cls({key: value for key, value in recorded.items() if value != defaults.get(key)}, None)

    @property
    def hooks(self) -> list[Hook]:
        return [
            Hook(**fields) for key, value in self.settings.items() if key[0] == "hooks" for fields in value
        ]

    def to_json(self) -> dict[str, Any]:
        data = {"policy": _nest(self.settings), "config": _nest(self.config or {}), "salt": self.salt}
        return data | ({"whole": True} if self.whole else {})

    @property
    def policy(self) -> Policy:
        """For one that was saved whole."""
        return Policy(**_nest(self.settings))

    def with_policy(self, policy: Policy) -> Self:
        return replace(self, settings=_settings(policy))

    def resume(
        self, workspace: str, config: Policy, flags: Sequence[Layer], notify: Callable[[str], None]
    ) -> Policy:
        """This policy, with the restrictions that `config` has gained, and then the flags. Each change is named."""
        from_files, given = _settings(config), _settings(Policy(**merged(flags)))
        # `-e NAME` takes the place of the value that the earlier run was given.
        replaced = {("env", "set", name) for name in given.get(("env", "keep"), ())} - from_files.keys()
        kept = {key: value for key, value in self.settings.items() if key not in replaced}
        if not self.whole:
            kept = self._with_secrets(kept, from_files | given, notify)
        _drop_missing_paths(kept, workspace, notify)
        capture = kept.get(_CAPTURE)
        if (
            capture
            and "{run}" not in capture
            and _CAPTURE not in given
            and from_files.get(_CAPTURE) != capture
        ):
            notify(f"this run is not captured, since that would replace {kept.pop(_CAPTURE)}")
        # A rollout must be able to end. The audit log does not say whether a flag or the config asked for it.
        was_configured = not self.whole if self.config is None else self.config.get(_OBSERVE)
        if kept.get(_OBSERVE) and was_configured and not from_files.get(_OBSERVE) and _OBSERVE not in given:
            del kept[_OBSERVE]
            notify("the earlier run was observed, and this one is not; to observe it too: --observe")
        before = Policy(**_nest(kept))
        gained = dict(self._gained(_flatten(before.model_dump(mode="json")), from_files))
        narrowed = Policy(**merge(_tables(before), _tables(Policy(**_nest(gained)))))
        policy = Policy(**merged([Layer("", _tables(narrowed)), *flags]))
        for change in _changes(before, narrowed):
            notify(f"the config has become stricter: {change}")
        for change in dict.fromkeys(_changes(narrowed, policy)):
            notify(f"changed at your request: {change}")
        if ignored := dict.fromkeys(
            ".".join(_shown_as(key))
            for key in self._changed_keys(from_files)
            if key not in (*gained, *given, _OBSERVE) and not (_is_secret(key) and key in self.settings)
        ):
            notify(f"the config has changed, but a resumed run keeps its own {', '.join(ignored)}")
        return policy

    def _with_secrets(self, saved: Settings, current: Settings, notify: Callable[[str], None]) -> Settings:
        kept = {key: value for key, value in saved.items() if not _is_secret(key)}
        url_lists = (kept[key] for key in kept if key[0] == "servers" and key[-1] == "url_from")
        base_urls = {("env", "set", name) for names in url_lists for name in names}
        for key, digest in saved.items():
            name = ".".join(key)
            if _is_secret(key) and key in current:
                kept[key] = current[key]
                if _digest(self.salt, current[key]) != digest:
                    notify(f"{name} has the value that it is given now, which may not be the earlier run's")
            elif key in base_urls:
                raise PolicyError(
                    f"the earlier run's {key[-1]} was not saved, and without it your key could go to another server\n"
                    + hint_to_give_again(key[-1])
                )
            elif _is_secret(key):
                cure = f"pass -e {key[-1]}=VALUE or --env-file" if key[0] == "env" else "put it in the config"
                notify(f"{name} is left out, since its value was not saved; to restore it, {cure}")
                # It may have stood in for the host's value, which `env.keep` would now let through.
                if key[0] == "env" and any(fnmatchcase(key[-1], p) for p in kept.get(("env", "keep"), ())):
                    kept[key] = ""
        return kept

    def _changed_keys(self, config: Settings) -> list[Key]:
        if self.config is None:
            return []
        now = {key: _digest(self.salt, value) if _is_secret(key) else value for key, value in config.items()}
        # `optional` repeats the names of the user's secrets, which earlier releases did not save.
        return [
            key for key in now | self.config if now.get(key) != self.config.get(key) and key != ("optional",)
        ]

    def _gained(self, policy: Settings, config: Settings) -> Iterator[tuple[Key, Any]]:
        # A strict value that the config had all along was overridden by a flag of the earlier run.
        changed = self._changed_keys(config)
        for key, value in config.items():
            stricter = key in changed and _laxity(key, value) < _laxity(key, policy.get(key))
            if stricter or key in (*DENIALS, _COLLECTORS, _ADDONS):
                yield key, value


def _laxity(key: Key, value: Any) -> float:
    """Orders the values of one setting, with the strictest lowest. All are equal if it has no such order."""
    if key == ("permissions", "mode"):
        return STRICTEST_FIRST.index(value)
    if key in (("filesystem", "read_only"), ("filesystem", "review"), ("audit", "trace")):
        return not value
    if key[0] == "limits" or key[:2] in (
        ("filesystem", "keep_home"),
        ("filesystem", "host_caches"),
        ("filesystem", "writable_root"),
        ("network", "observe"),
        ("network", "registries"),
        ("network", "remotes"),
        ("agent", "max_turns"),
        ("agent", "max_tokens"),
    ):
        return math.inf if value is None else value
    return value is not False if key[:2] == ("agent", "tools") else 0


def _drop_missing_paths(settings: Settings, workspace: str, notify: Callable[[str], None]) -> None:
    """No flag takes a grant away, so one for a path that is gone would keep the run from ever resuming."""

    def exists(path: str) -> bool:
        if not (found := os.path.exists(os.path.join(workspace, os.path.expanduser(path)))):
            notify(f"{path} no longer exists, so it is left out of the policy")
        return found

    for key in settings.keys() & _PATH_GRANTS:
        settings[key] = list(filter(exists, settings[key]))
    if settings.get(_UPSTREAM_CA) and not exists(settings[_UPSTREAM_CA]):
        del settings[_UPSTREAM_CA]


def _changes(before: Policy, after: Policy) -> Iterator[str]:
    old, new = (_flatten(policy.model_dump(mode="json")) for policy in (before, after))
    for key, value in new.items():
        if value == (earlier := old.get(key)) or (earlier is None and value == []):
            continue
        name = ".".join(_shown_as(key))
        if _is_secret(key) or key != _shown_as(key):
            yield f"{name} has a new value"
        elif isinstance(value, list) and key[-1] != "command":
            yield f"{name} gains {_show([item for item in value if item not in (earlier or ())])}"
        else:
            yield f"{name} is {_show(value)}, and was {'not set' if earlier is None else _show(earlier)}"


def _shown_as(key: Key) -> Key:
    """A profile sets dozens of keys in these tables."""
    return key[:2] if key[0] in ("servers", "programs") else key


def _show(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _is_secret(key: Key) -> bool:
    in_server = key[0] == "mcp" and key[2] in ("env", "headers", "url")
    return in_server or key[:2] in (("env", "set"), _COLLECTORS)


def _digest(salt: str, value: object) -> str:
    return hashlib.sha256(json.dumps([salt, value]).encode()).hexdigest()


def _tables(policy: Policy) -> dict[str, Any]:
    return policy.model_dump(exclude_unset=True)


def _settings(policy: Policy) -> Settings:
    flat = _flatten(policy.model_dump(mode="json", exclude_unset=True))
    return {key: value for key, value in flat.items() if value not in (None, [])}


def _flatten(tables: Mapping[str, Any], prefix: Key = ()) -> Settings:
    """Keys are tuples, since a name such as a host's may hold dots."""
    flat: Settings = {}
    for name, value in tables.items():
        key = (*prefix, name)
        is_schema = key[0] == "tools" and key[2:] == ("parameters",)
        flat |= _flatten(value, key) if isinstance(value, Mapping) and not is_schema else {key: value}
    return flat


def _nest(settings: Settings) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for (*parents, name), value in settings.items():
        table = tables
        for parent in parents:
            table = table.setdefault(parent, {})
        table[name] = value
    return tables
