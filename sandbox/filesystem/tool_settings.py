"""Copies the files by which version managers choose a version, so that they choose the same one in a sandbox.

Each copy is at the original's own path, or at the default one in home, so the manager applies its own precedence.
"""

import json
import os
import re
import shlex
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandbox.filesystem import toolchains
from sandbox.filesystem.listing import existing
from sandbox.filesystem.user_settings import SettingsSource, UserSettings
from sandbox.filesystem.version_files import keep_keys, keep_lines, parse_json, to_toml
from sandbox.policy import trust
from sandbox.policy.files import parse_toml, read_small
from sandbox.util import facts, regex
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import ancestors, link_target, trace, within

_Keys = Sequence[Sequence[str]]
_DATA = facts.load("filesystem/tool_settings.toml")
_KEYS = {name: [key.split(".") for key in keys] for name, keys in _DATA["keys"].items()}
_MISE = _DATA["mise"]
_MISE_SETTINGS = [key.split(".") for key in _MISE["settings"]]
_MISE_KEYS = [
    *(key.split(".") for key in _MISE["keys"]),
    *(["tools", "*", option] for option in _MISE["tool_options"]),
    *(["settings", *key] for key in _MISE_SETTINGS),
]
_MISE_VARIABLES = frozenset("_".join(["MISE", *key]).upper() for key in _MISE_SETTINGS)
_MISE_FOLDER_FILES = tuple(_MISE["folder_files"])
_MISE_PROJECT_FILES = (
    *_MISE["project_files"],
    *(f"{folder}/{name}" for folder in _MISE["project_folders"] for name in _MISE_FOLDER_FILES),
)
_MISE_CONFIG, _MISE_STATE, _MISE_SYSTEM = ".config/mise", ".local/state/mise", "/etc/mise"
_NPM_PREFIX = regex.lazy(r"(?m)^\ufeff?[ \t]*prefix[ \t]*=([^;#\n]*)")


def settings(source: SettingsSource) -> UserSettings:
    copier = _Copier(source)
    copier.add_version_files()
    copier.add_stand_ins()
    copier.add_npm_prefix()
    copier.add_mise()
    return copier.settings


def preload() -> None:
    """Do in advance, for the fork server, the work that every start repeats."""
    keep_lines(b"3.12\n", _DATA["version_line"])
    to_toml(tomllib.loads('[tools]\nnode = "22"'))
    for patterns in (_MISE_PROJECT_FILES, _MISE_FOLDER_FILES, ("*",)):
        list(existing(os.path.dirname(__file__), patterns))


class _Copier:
    def __init__(self, source: SettingsSource) -> None:
        self.source, self.environ, self.home = source, source.environ, source.home
        self.settings = UserSettings(variables=toolchains.moved_folders(source.environ, source.home))
        self.above = [
            folder.rstrip("/") for folder in dict.fromkeys((*ancestors(source.workspace), self.home))
        ]

    def add_version_files(self) -> None:
        renamed = filter(None, map(self.environ.get, _DATA["name_variables"]))
        for path in self.files_above((*_DATA["version_files"], *renamed)):
            self.copy(path, path, _KEYS.get(os.path.basename(path)))
        for name, moved_by in _DATA["home_files"].items():
            path, place = toolchains.in_home(name, self.environ, self.home), f"{self.home}/{name}"
            if "file" in moved_by:
                path = self.environ.get(moved_by["file"]) or path
            elif "folder" in moved_by:
                for folder in toolchains.folders_of(moved_by["folder"], self.environ, self.home):
                    path = place = trace(folder).real + "/" + os.path.basename(name)
            self.copy(path, place, _KEYS.get(os.path.basename(name)))

    def files_above(self, patterns: tuple[str, ...]) -> Iterator[str]:
        for folder in self.above:
            for path in existing(folder, patterns):
                resolved = trace(path)
                # A cloned project may ship `.nvmrc -> ~/.token`. In home, such a symlink leads to the user's dotfiles.
                is_usual = folder == self.home or os.path.basename(resolved.real) in patterns
                link = next((link for link, _ in resolved.links if not trust.is_vouched_for(link)), None)
                if is_usual or not link:
                    yield path
                elif not self.source.mounts.is_visible(path):
                    self.warn(
                        path,
                        f"{link} is a symlink that a cloned project could have made",
                        f"if it is yours: sandbox trust {shlex.quote(link)}",
                    )

    def add_stand_ins(self) -> None:
        mounts = self.source.mounts
        for path in (mount.path for mount in mounts if mount.role == "toolchain" and not mount.from_host):
            for ending, content in _DATA["stand_ins"].items():
                if path.endswith(ending) and mounts.is_visible(os.path.dirname(path)):
                    self.settings.copies[path] = content.encode()
                    if content:
                        with suppress(PolicyError, LookupError, TypeError):
                            names = parse_json(Path(path), read_small(path))["env_vars"]
                            self.hint(path, map(re.escape, names))

    def add_npm_prefix(self) -> None:
        """Where the global packages are, which `npm ls -g` and `npm root -g` would otherwise get wrong."""
        if not self.environ.get("NPM_CONFIG_PREFIX"):
            with suppress(PolicyError):
                found = _NPM_PREFIX.findall(os.fsdecode(self.source.read(f"{self.home}/.npmrc") or b""))
                named = self.environ.get("npm_config_prefix") or (found or [""])[-1].strip().strip("\"'")
                prefix = re.sub(r"^(~|\$\{HOME\})(?=/)", lambda _: self.home, named)
                if os.path.isabs(prefix) and os.path.isdir(prefix):
                    self.settings.variables["NPM_CONFIG_PREFIX"] = prefix

    # mise.

    def add_mise(self) -> None:
        variables, users = self.settings.variables, f"{self.home}/{_MISE_CONFIG}"
        variables |= {name: self.environ[name] for name in _MISE_VARIABLES if name in self.environ}
        config = self.mise_folder("MISE_CONFIG_DIR", _MISE_CONFIG)
        if not (os.access(config, os.F_OK) or toolchains.folders_of("mise", self.environ, self.home)):
            return
        renamed = filter(None, [self.environ.get("MISE_DEFAULT_CONFIG_FILENAME")])
        places = {path: path for path in self.files_above((*_MISE_PROJECT_FILES, *renamed))}
        system = self.environ.get("MISE_SYSTEM_CONFIG_DIR") or _MISE_SYSTEM
        for folder, place in ((system, _MISE_SYSTEM), (config, users)):
            places |= {
                place + path.removeprefix(folder): path for path in existing(folder, _MISE_FOLDER_FILES)
            }
        if named := self.environ.get("MISE_GLOBAL_CONFIG_FILE") or self.environ.get("MISE_CONFIG_FILE"):
            place = variables["MISE_GLOBAL_CONFIG_FILE"] = f"{users}/{os.path.basename(named)}"
            places[place] = named
        for place, path in places.items():
            self.copy(path, place, _MISE_SETTINGS if place.endswith("miserc.toml") else _MISE_KEYS)
        self.add_mise_trust(self.mise_folder("MISE_STATE_DIR", _MISE_STATE))

    def mise_folder(self, variable: str, default: str) -> str:
        return self.environ.get(variable) or toolchains.in_home(default, self.environ, self.home)

    def add_mise_trust(self, state: str) -> None:
        """mise keeps a symlink to each folder that the user trusts or ignores. For trust, only its name counts."""
        for link, target in self.decisions(f"{state}/trusted-configs"):
            place = f"{self.home}/{_MISE_STATE}{link.removeprefix(state)}"
            self.place(place, os.fsencode(target))
            for ending in (".hash", ".monorepo"):
                self.copy(link + ending, place + ending, None)
        ignored = [
            path
            for _, target in self.decisions(f"{state}/ignored-configs")
            for path in ([target] if os.path.isfile(target) else existing(target, _MISE_PROJECT_FILES))
        ]
        if ignored:
            already = filter(None, [self.environ.get("MISE_IGNORED_CONFIG_PATHS")])
            self.settings.variables["MISE_IGNORED_CONFIG_PATHS"] = ":".join((*already, *ignored))

    def decisions(self, folder: str) -> Iterator[tuple[str, str]]:
        """The symlinks in `folder` that bear on this run, with their targets. The others name other projects."""
        for link in existing(folder, ("*",)):
            target = link_target(link) or ""
            owner = os.path.dirname(target) if target.endswith(".toml") else target
            is_near = within(self.source.workspace, owner) or target.startswith(f"{self.home}/{_MISE_CONFIG}")
            if target.startswith("/") and (is_near or self.source.mounts.is_visible(target)):
                yield link, target

    def explain_mise(self, path: str, tables: dict[str, Any], kept: dict[str, Any]) -> None:
        tools = kept.get("tools", {})
        if "{{" in str(tools):
            self.warn(path, "its [tools] has a template, and the variables are left out")
        elif isinstance(tables.get("tools"), dict) and len(tools) < len(tables["tools"]):
            self.warn(path, "a tool is left out, since its URL may hold a credential")
        names = tables["env"].keys() - {"_"} if isinstance(tables.get("env"), dict) else ()
        self.hint(path, [*map(re.escape, names), *(["no tasks?"] if "tasks" in tables else [])])

    # One file.

    def copy(self, path: str, place: str, keys: _Keys | None) -> None:
        """Put at `place` the harmless part of the file at `path`: its `keys`, or else its lines of versions."""
        if not (os.access(path, os.F_OK) and os.path.isabs(path)) or os.path.isdir(path):
            return
        if self.source.mounts.is_visible(place):
            return
        # A run may have left anything above this workspace, so an unusable file does not stop this one.
        try:
            if (content := self.source.read(path)) is None:
                return
            if not self.source.mounts.is_visible(trace(path).real):
                content = self.reduce(path, content, keys)
        except (PolicyError, RecursionError) as error:
            self.warn(path, *str(error).split("\n", 1))
            return
        if content is not None:
            self.place(place, content)

    def reduce(self, path: str, content: bytes, keys: _Keys | None) -> bytes | None:
        if path.endswith("/rust-toolchain") and b"[toolchain]" in content:
            keys = _KEYS["rust-toolchain.toml"]
        if keys is None:
            content, is_whole = keep_lines(content, _DATA["version_line"])
            if not is_whole:
                self.warn(path, "it has a line that is not a version")
            return content
        if path.endswith(".json"):
            kept = keep_keys(parse_json(Path(path), content), keys)
            return json.dumps(kept).encode() if kept else None
        tables = parse_toml(Path(path), content)
        kept = keep_keys(tables, keys) or {}
        if keys is _MISE_KEYS:
            self.explain_mise(path, tables, kept)
        return to_toml(kept)

    def place(self, path: str, content: bytes) -> None:
        over = self.source.mounts.covering(path)
        if over and over.path == self.home:
            self.settings.files[os.path.relpath(path, self.home)] = content
        elif over is None or (over.role == "private" and over.access != "link"):
            self.settings.copies[path] = content

    def warn(self, path: str, reason: str, cure: str | None = None) -> None:
        cure = cure or f"to allow it: --read {shlex.quote(path)}"
        self.settings.warnings.append(f"the versions that {path} chooses may not hold: {reason}\n{cure}")

    def hint(self, path: str, signs: Iterable[str]) -> None:
        if sign := "|".join(filter(None, signs)):
            self.settings.hints[rf"\b(?:{sign})\b"] = (
                f"the variables and tasks of {path} are left out, since they may hold secrets\n"
                f"to allow them: --read {shlex.quote(path)}"
            )
