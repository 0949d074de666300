"""Finds profiles, which are named config layers: the user's own, and those built in.

A workspace has none. Its sandbox.toml can name one, which needs trust like any other grant.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sandbox.policy.config_files import ConfigFile
from sandbox.policy.files import Layer, parse_toml
from sandbox.policy.models import Policy
from sandbox.util import paths
from sandbox.util.errors import PolicyError

SOURCE = "the profile "  # How the source of a profile's layer starts.
_BUILT_IN = Path(__file__).with_name("builtin")
_MAX_DEPTH = 50


class ConfigProfile(NamedTuple):
    name: str
    path: Path
    content: bytes
    description: str
    extends: tuple[str, ...]
    layer: Layer

    @classmethod
    def read(cls, path: Path) -> "ConfigProfile":
        # A run that can write the user's profiles, as in a dotfiles repository, must not widen the next one.
        content = path.read_bytes() if path.parent == _BUILT_IN else ConfigFile.read(path).accepted()
        name, tables = path.stem.lower(), parse_toml(path, content)
        description, extends = str(tables.pop("description", "")), tables.pop("extends", ())
        if key := next((key for key in ("profiles", "profile", "extend", "inherits") if key in tables), None):
            raise PolicyError(f"{path}: a profile names others with `extends`, and not with `{key}`")
        try:
            extends = Policy(profiles=extends).profiles
        except PolicyError as error:
            raise PolicyError(f"{path}: {str(error).replace('profiles:', 'extends:')}") from None
        layer = Layer(SOURCE + name, Layer.of(str(path), tables).tables)
        return cls(name, path, content, description, extends, layer)

    @property
    def is_built_in(self) -> bool:
        return self.path.parent == _BUILT_IN


def user_folder() -> Path:
    return paths.config() / "profiles"


def files() -> dict[str, list[Path]]:
    """Each name's files: the user's before the built-in one that it replaces."""
    found: dict[str, list[Path]] = {}
    for folder in (user_folder(), _BUILT_IN):
        # Any other error is raised, or a built-in profile would take the place of the user's stricter one.
        with suppress(FileNotFoundError, NotADirectoryError):
            for path in sorted(folder.iterdir()):
                if re.fullmatch(r"(?i)[^.].*\.toml", path.name):
                    found.setdefault(path.stem.lower(), []).append(path)
    return dict(sorted(found.items()))


def complete(incomplete: str) -> list[str]:
    """For the shell."""
    return [name for name in files() if name.startswith(incomplete.lower())]


def for_command(command: str) -> str | None:
    """The built-in profile for the program that a command line starts with."""
    name = command.rpartition("/")[2]
    found = (path for path in _BUILT_IN.iterdir() if f"{path.stem}-".startswith(f"{name}-"))
    return next((path.stem for path in found if "programs" in ConfigProfile.read(path).layer.tables), None)


def resolve(names: Iterable[str]) -> list[ConfigProfile]:
    """The named profiles, each after those that it extends. One that is named twice counts where it comes first."""
    names, done = list(names), set[Path]()
    available = files() if names else {}

    def walk(name: str, chain: tuple[ConfigProfile, ...]) -> Iterator[ConfigProfile]:
        if not (found := available.get(name)):
            raise _unknown(name, available, chain)
        if len(found) > 1 and found[0].parent == found[1].parent:
            raise PolicyError(f"{found[0]} and {found[1].name} are both the profile {name}; remove one")
        # The user's `claude` may extend the built-in one.
        path = found[-1] if chain and chain[-1].name == name else found[0]
        if any(path == each.path for each in chain):
            cycle = " -> ".join((*(each.name for each in chain), name))
            raise PolicyError(f"profiles extend each other in a cycle: {cycle}")
        if len(chain) > _MAX_DEPTH:
            raise PolicyError(f"the profile {chain[0].name} extends others more than {_MAX_DEPTH} deep")
        if path not in done:
            done.add(path)
            for base in (profile := ConfigProfile.read(path)).extends:
                yield from walk(base, (*chain, profile))
            yield profile

    return [profile for name in names for profile in walk(name, ())]


def _unknown(name: str, available: Iterable[str], chain: tuple[ConfigProfile, ...]) -> PolicyError:
    where = f"{chain[-1].path} extends {name}, but there is no such profile" if chain else ""
    from difflib import get_close_matches

    nearest = get_close_matches(name, list(available), n=1) or [
        each for each in available if each.startswith(name)
    ]
    return PolicyError(
        (where or f"there is no profile {name}")
        + (f"; did you mean {nearest[0]}?" if nearest else "")
        + f"\n`sandbox profiles` lists them; your own go in {user_folder()}"
    )
