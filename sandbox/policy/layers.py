"""Find and merge the config layers, lowest first: the user's file, the workspace's, `--config`, then flags."""

import os
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from sandbox.policy import trust
from sandbox.policy.config_files import ConfigFile
from sandbox.policy.files import Layer, parse_layer
from sandbox.policy.models import Policy
from sandbox.policy.taint import Taint
from sandbox.util import paths
from sandbox.util.errors import PolicyError

WORKSPACE_FILE = "sandbox.toml"


def user_file() -> Path:
    return paths.config() / "config.toml"


def load_policy(
    workspace: str | os.PathLike[str] = ".", config: str | os.PathLike[str] | None = None
) -> Policy:
    """Read the config files as the command line does: the user's, the workspace's, then `config`."""
    return combine(find_layers(Path(Taint().resolve(workspace)), Path(config) if config else None))


def find_layers(workspace: Path, config: Path | None = None, *, discover: bool = True) -> list[Layer]:
    """The layers that come from files. Without `discover`, only `config` is read."""
    layers = user_layers() if discover else []
    workspace_file = workspace / WORKSPACE_FILE
    if discover and os.path.lexists(workspace_file):
        layers.append(_workspace_layer(workspace_file, layers))
    if config:
        layers.append(named_layer(config))
    return layers


def user_layers() -> list[Layer]:
    return [named_layer(user_file())] if os.path.lexists(user_file()) else []


def named_layer(path: Path) -> Layer:
    """Read a file that the user chose. It needs no trust, unless a sandbox could have changed it."""
    return parse_layer(path, ConfigFile.read(path).accepted())


def combine(layers: Iterable[Layer]) -> Policy:
    return Policy(**merged(layers))


def extended(policy: Policy, tables: Mapping[str, Any]) -> Policy:
    """`policy` with `tables` as a layer above it."""
    return Policy(**merge(policy.model_dump(exclude_unset=True), tables))


def merged(layers: Iterable[Layer]) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for layer in layers:
        tables = merge(tables, layer.tables)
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
    layer = parse_layer(path, content)
    widenings = trust.widenings(layer, merged(below))
    if widenings and not trust.is_trusted(path, content):
        listing = "".join(f"\n  {line}" for line in widenings)
        where = "" if os.path.realpath(".") == str(path.parent) else f" -C {shlex.quote(str(path.parent))}"
        raise PolicyError(
            f"{path} is not trusted, or has changed since. It asks for:{listing}\n"
            f"to accept it: sandbox trust{where}\nto run without it: --no-config"
        )
    return layer
