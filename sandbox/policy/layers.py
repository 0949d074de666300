"""Find and merge the config layers.

Lowest first: the organisation's baseline, the user's file, the profiles, the workspace's file, the denials of the other
files at and above the starting folder, `--config`, then flags.
"""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sandbox.policy import anchors, profiles, project, trust
from sandbox.policy.agent_tables import STRICTEST_FIRST, without_other_provider
from sandbox.policy.config_files import ConfigFile
from sandbox.policy.files import WORKSPACE_FILE as WORKSPACE_FILE
from sandbox.policy.files import Layer, is_present, parse_layer, read_small
from sandbox.policy.models import Policy
from sandbox.policy.project import Notify, ignore
from sandbox.policy.taint import Taint
from sandbox.util import paths
from sandbox.util.errors import PolicyError
from sandbox.util.text import printable

FLAGS = "the command line"
PATH_GRANTS = ("read", "write", "sockets")


class Config(NamedTuple):
    """The workspace and the layers of a run that starts in some folder."""

    workspace: Path
    layers: list[Layer]
    discovered: list[Layer]  # All but `--config`, the flags and the profiles that only those name.


def user_file() -> Path:
    return paths.config() / "config.toml"


def load_policy(
    workspace: str | os.PathLike[str] = ".",
    config: str | os.PathLike[str] | None = None,
    *,
    discover: bool = True,
) -> Policy:
    """Read the config files as the command line does, from the baseline to the workspace's, and then `config`.

    Without `discover`, only `config` and the profiles that it names are read.
    """
    from sandbox.policy.system_policy import SystemPolicy  # It imports this module.

    found = load(Path(Taint().resolve(workspace)), Path(config) if config else None, discover=discover)
    tables = merged(found.layers)
    # With their names still in it, a `Sandbox` would apply the profiles again, over what the caller has changed.
    if names := tables.pop("profiles", ()):
        SystemPolicy.load().apply(Policy(profiles=names), found.workspace)
    return Policy(**tables)


def load(
    cwd: Path,
    config: Path | None = None,
    flags: Layer | None = None,
    *,
    discover: bool = True,
    notify: Notify = ignore,
) -> Config:
    """`cwd` is the real path of the starting folder. Without `discover`, only `config` is read."""
    own, named = user_layers() if discover else [], [named_layer(config)] if config else []
    typed, untrusted = [flags] if flags else [], list[str]()
    switch = [found] if discover and (found := project.switch(cwd, untrusted.append)) else []
    chosen = _profile_layers([*own, *named, *typed])
    keys = [key for key in map(project.key_of, (*own, *chosen, *switch, *named, *typed)) if key is not None]
    workspace = project.find_top(cwd, notify) if keys and keys[-1] else cwd
    for notice in untrusted if not keys else ():
        notify(notice)
    places = project.holding(WORKSPACE_FILE, cwd) if discover else []
    local = [_workspace_layer(workspace / WORKSPACE_FILE, own + chosen)] if workspace in places else []
    if any("profiles" in layer.tables for layer in local):  # Only now is it known to be trusted.
        chosen = _profile_layers([*own, *local, *named, *typed])
    typed_profiles = {layer.source for layer in chosen}
    typed_profiles -= {layer.source for layer in (_profile_layers([*own, *local]) if chosen else ())}
    if workspace != cwd:
        own, chosen, named = (
            [Layer(layer.source, anchors.also_from(cwd, layer.tables)) for layer in layers]
            for layers in (own, chosen, named)
        )
        typed = [Layer(layer.source, anchors.typed_in(cwd, layer.tables)) for layer in typed]
    layers = own + chosen + local
    for place in (place for place in reversed(places) if place != workspace):
        if layer := other_layer(place, notify):
            kept = restrictions(layer, merged(layers))
            layers.append(
                Layer(layer.source, merge(anchors.of_file_in(place, kept), addons_of(layer, place, notify)))
            )
            if place.is_relative_to(workspace) and trust.widenings(without_switch(layer), {}):
                notify(
                    f"only the denials of {layer.source} count, since the workspace is {workspace}\n"
                    "to work in that folder alone: --no-project"
                )
    layers = _without_missing_paths([*layers, *switch, *named, *typed], workspace)
    discovered = layers[: len(layers) - len(named) - len(typed)]
    return Config(workspace, layers, [each for each in discovered if each.source not in typed_profiles])


def with_profiles(policy: Policy, workspace: Path) -> Policy:
    """For a policy that a program has made: with its profiles below it, and without its missing optional paths."""
    if not (policy.profiles or policy.optional):
        return policy
    layer = Layer("", policy.model_dump(exclude_unset=True))
    return combine(_without_missing_paths([*_profile_layers([layer]), layer], workspace))


def _profile_layers(naming: Iterable[Layer]) -> list[Layer]:
    names = (name for layer in naming for name in layer.tables.get("profiles", ()))
    return [profile.layer for profile in profiles.resolve(names)]


def _without_missing_paths(layers: list[Layer], workspace: Path) -> list[Layer]:
    optional = merged(layers).get("optional", ())
    missing = {path for path in optional if not os.path.exists(workspace / os.path.expanduser(path))}

    def without(layer: Layer) -> Layer:
        files = layer.tables["filesystem"]
        grants = {
            key: tuple(p for p in files[key] if p not in missing) for key in PATH_GRANTS if key in files
        }
        return Layer(layer.source, {**layer.tables, "filesystem": files | grants})

    return [without(layer) if missing and "filesystem" in layer.tables else layer for layer in layers]


def other_layer(folder: Path, notify: Notify) -> Layer | None:
    """The sandbox.toml of a folder that is not the workspace. Only its `restrictions` may be used."""
    path = folder / WORKSPACE_FILE
    if is_strangers(folder, WORKSPACE_FILE, notify):
        return None
    try:
        return parse_layer(path, ConfigFile.read(path).of_workspace())
    except PolicyError as error:
        raise PolicyError(
            f"{error}\nits denials hold in every folder below {folder}; to run without them: --no-config"
        ) from None


def is_strangers(folder: Path, name: str, notify: Notify) -> bool:
    """Whether another user left `name` in a folder such as /tmp, where it could stop every run below."""
    if foreign := project.is_shared(folder) and (folder / name).lstat().st_uid not in (0, os.getuid()):
        notify(f"{folder / name} is another user's, in a shared folder, so it is ignored")
    return foreign


def restrictions(layer: Layer, below: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of `layer` that only take access away from the tables `below` it. They need no trust."""
    kept: dict[str, Any] = {}
    for table in ("filesystem", "network", "permissions", "limits"):
        for key, value in layer.tables.get(table, {}).items():
            if not trust.widenings(Layer(layer.source, {table: {key: value}}), below):
                kept = merge(kept, {table: {key: value}})
    modes = [tables.get("permissions", {}).get("mode", "auto") for tables in (below, layer.tables)]
    if (mode := min(modes, key=STRICTEST_FIRST.index)) != modes[0]:
        kept = merge(kept, {"permissions": {"mode": mode}})
    switches = layer.tables.get("agent", {}).get("tools", {})
    if disabled := {name: False for name, enabled in switches.items() if not enabled}:
        kept["agent"] = {"tools": disabled}
    return kept


def addons_of(layer: Layer, folder: Path, notify: Notify) -> dict[str, Any]:
    """Those of a sandbox.toml in another folder. An addon may be a guard, but it can also edit, so it needs trust."""
    addons = tuple(
        str(folder / os.path.expanduser(path)) for path in layer.tables.get("network", {}).get("addons", ())
    )
    if addons and not trust.is_vouched_for(os.path.realpath(layer.source)):
        hint = f"to accept it: {trust.command(folder)}"
        if trust.was_ever_trusted(Path(layer.source)):  # An edit must not lift a guard that was in force.
            raise PolicyError(f"{layer.source} names an addon, and has changed since it was trusted\n{hint}")
        notify(f"the addons of {layer.source} are not run, since it is not trusted\n{hint}")
        return {}
    return {"network": {"addons": addons}} if addons else {}


def user_layers() -> list[Layer]:
    """The baseline and the user's file. They hold for every command, so their secrets are optional."""
    own = [_optional(named_layer(user_file()))] if os.path.lexists(user_file()) else []
    return [*_baseline_layers(), *own]


def _baseline_layers() -> list[Layer]:
    """Only an administrator can write the file, so it needs no trust. Not every user has the paths that it grants."""
    if not is_present(path := paths.baseline()):
        return []
    layer = parse_layer(path, read_small(path))
    return [_optional(layer, *_granted_paths(layer))]


def _optional(layer: Layer, *granted_paths: str) -> Layer:
    optional = (*layer.tables.get("secrets", ()), *granted_paths)
    return Layer(layer.source, merge(layer.tables, {"optional": optional})) if optional else layer


def _granted_paths(layer: Layer) -> list[str]:
    return [path for key in PATH_GRANTS for path in layer.tables.get("filesystem", {}).get(key, ())]


def named_layer(path: Path) -> Layer:
    """Read a file that the user chose. It needs no trust, unless a sandbox could have changed it."""
    return parse_layer(path, ConfigFile.read(path).accepted())


def combine(layers: Iterable[Layer]) -> Policy:
    return Policy(**merged(layers))


def summary(policy: Policy) -> str:
    """The line that `--dry-run` prints. The other settings may hold tokens."""
    keys = ("profiles", "image", "user", "filesystem", "network", "secrets", "limits")
    shown: dict[str, Any] = dict.fromkeys(keys, True)
    shown |= {"audit": {"labels", "trace"}} if policy.audit.labels or policy.audit.trace else {}
    shown |= {"agent": {"api"}} if "api" in policy.agent.model_fields_set else {}
    tables = policy.model_dump(mode="json", include=shown, exclude_defaults=True)
    return f"policy: {printable(json.dumps(tables, ensure_ascii=False, separators=(',', ':')))}"


def extended(policy: Policy, tables: Mapping[str, Any]) -> Policy:
    """`policy` with `tables` as a layer above it."""
    return Policy(**merge(policy.model_dump(exclude_unset=True), tables))


def merged(layers: Iterable[Layer]) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for layer in layers:
        if "optional" in tables:  # What a later layer asks for is required again, unless it says otherwise.
            required = {*layer.tables.get("secrets", ()), *_granted_paths(layer)}
            tables["optional"] = tuple(item for item in tables["optional"] if item not in required)
        tables = merge(without_other_provider(tables, layer.tables), layer.tables)
    return tables


def merge(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Later values win and lists are joined, except `command` and `args`: an argv is one value."""
    tables = dict(earlier)
    for key, value in later.items():
        before = tables.get(key)
        if isinstance(before, Mapping) and isinstance(value, Mapping):
            tables[key] = merge(before, value)
        elif isinstance(before, tuple) and isinstance(value, tuple) and key not in ("command", "args"):
            tables[key] = before + tuple(item for item in value if item not in before)
        else:
            tables[key] = value
    return tables


def _workspace_layer(path: Path, below: list[Layer]) -> Layer:
    """Read the workspace's file, and refuse it if it widens the policy without the user's trust."""
    content = ConfigFile.read(path).of_workspace()
    whole, tables = parse_layer(path, content), merged(below)
    layer = without_switch(whole)
    if trust.widenings(layer, tables) and not trust.is_trusted(path, content):
        listing = "".join(f"\n  {line}" for line in trust.widenings(whole, tables))
        raise PolicyError(
            f"{path} is not trusted, or has changed since. It asks for:{listing}\n"
            f"to accept it: {trust.command(path.parent)}\nto run without it: --no-config"
        )
    return layer


def without_switch(layer: Layer) -> Layer:
    """`filesystem.project` comes only from `project.switch`, which ignores it in a file that is not trusted."""
    if project.key_of(layer) is None:
        return layer
    files = {key: value for key, value in layer.tables["filesystem"].items() if key != "project"}
    return Layer(layer.source, {**layer.tables, "filesystem": files})
