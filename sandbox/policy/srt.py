"""Converts the settings of Anthropic's sandbox runtime: an srt file, or the `sandbox` block of Claude Code's."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sandbox.policy.files import Layer, dotted_items
from sandbox.util import paths
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import within

SRT_FILE, CLAUDE_FILE = ".srt-settings.json", ".claude/settings.json"
_SRT_TABLES = ("filesystem", "network", "credentials")
# With these values a setting asks for what every run has anyway. For any other setting that value is false.
_NO_EFFECT = {
    "enabled": True,
    "failIfUnavailable": True,
    "autoAllowBashIfSandboxed": True,
    "network.strictAllowlist": True,
    "network.allowLocalBinding": True,
    "credentials.preset": "standard",
}
_PRIVATE = ("/tmp", "/private/tmp", "/var/tmp")  # A sandbox has its own.
_WILDCARD = re.compile(r"[*?\[]")

Tables = dict[str, Any]


@dataclass
class Converted:
    denials: Tables = field(default_factory=dict)
    grants: Tables = field(default_factory=dict)
    # The settings, or entries of them, that are in neither.
    left_out: list[str] = field(default_factory=list)


def is_srt_file(given: dict[str, Any]) -> bool:
    return not given.keys() & {"sandbox", "permissions", "hooks"} and any(
        table in given for table in _SRT_TABLES
    )


def convert(path: Path, given: dict[str, Any], workspace: Path) -> Converted:
    """`given` is the whole file. A denial that cannot be read is an error, and such a grant is left out."""
    block = given if (is_srt := is_srt_file(given)) else given.get("sandbox") or {}
    if not isinstance(block, dict) or not all(isinstance(block.get(key) or {}, dict) for key in _SRT_TABLES):
        raise PolicyError(
            f"{path}: the sandbox's settings, and their {', '.join(_SRT_TABLES)}, must be objects"
        )
    converter = _Converter(path, dict(dotted_items(block)), str(workspace))
    converter.add_denials()
    converter.add_grants(is_srt)
    return converter.finish()


class _Converter:
    def __init__(self, path: Path, settings: dict[str, Any], workspace: str) -> None:
        self._path, self._settings, self._workspace = path, settings, workspace
        self._home, self._result = str(paths.home()), Converted()
        self._is_users = os.path.abspath(path) == f"{self._home}/{CLAUDE_FILE}"
        self._readable = self._paths("filesystem.allowRead")

    def add_denials(self) -> None:
        denials = self._result.denials
        files = self._entries("credentials.files", "path")
        for pattern in (
            *self._paths("filesystem.denyRead"),
            *self._patterns(entry["path"] for entry in files),
        ):
            if hidden := self._hidden(pattern):
                _append(denials, "filesystem", "hide", hidden)
        for pattern in self._paths("filesystem.denyWrite"):
            _append(denials, "filesystem", "protect", pattern)
        for host in self._texts("network.deniedDomains"):
            _append(denials, "network", "deny", host)
        Layer.of(str(self._path), denials)

    def add_grants(self, is_srt: bool) -> None:
        # srt lets a command write only what is listed. Claude Code adds the project.
        is_listed = is_srt and "filesystem.allowWrite" in self._settings
        writable = self._paths("filesystem.allowWrite")
        if read_only := is_listed and not any(within(self._workspace, self._absolute(p)) for p in writable):
            self._result.grants["filesystem"] = {"read_only": True}
        for pattern in writable:
            is_inside = within(path := self._absolute(pattern), self._workspace)
            if path not in _PRIVATE and (read_only or not is_inside):
                self._grant_path("filesystem.allowWrite", "write", pattern)
        hidden = [self._absolute(each) for each in self._result.denials.get("filesystem", {}).get("hide", ())]
        for pattern in self._readable:
            if (path := self._absolute(pattern)) != self._workspace and any(
                within(path, each) and not within(self._workspace, each) for each in hidden
            ):
                self._result.left_out.append(f"filesystem.allowRead {pattern}, since a denial always wins")
            elif not within(path, self._workspace):
                self._grant_path("filesystem.allowRead", "read", pattern)
        for pattern in self._paths("network.allowUnixSockets"):
            self._grant_path("network.allowUnixSockets", "sockets", pattern)
        for setting, key in (
            ("network.allowedDomains", "allow"),
            ("network.tlsTerminate.excludeDomains", "tunnel"),
        ):
            for host in self._texts(setting):
                if self._is_valid(f"{setting} {host}", {"network": {key: [host]}}):
                    _append(self._result.grants, "network", key, host)
        # A sandbox gets only the variables that are named, so one with the mode `deny` needs nothing.
        for entry in self._entries("credentials.envVars", "name"):
            secrets = {"secrets": {entry["name"]: entry.get("injectHosts")}}
            if entry.get("mode") != "deny" and self._is_valid(
                f"credentials.envVars {entry['name']}", secrets
            ):
                self._result.grants.setdefault("secrets", {}).update(secrets["secrets"])
                self._result.grants.setdefault("optional", []).append(entry["name"])

    def finish(self) -> Converted:
        self._result.left_out += (
            setting
            for setting, value in self._settings.items()
            if value not in (None, [], _NO_EFFECT.get(setting, False))
        )
        return self._result

    def _hidden(self, pattern: str) -> str | None:
        """srt shows the whole host, so people deny a folder above the project and then allow parts of it again.

        `hide` has no exceptions, but for the workspace in a hidden home.
        """
        path = self._absolute(pattern)
        others = [each for each in map(self._absolute, self._readable) if not within(each, self._workspace)]
        has_exception = any(within(each, path) and each != path for each in others)
        holds_home = within(self._home, path)
        if path == self._workspace or not (holds_home or within(self._workspace, path)):
            return pattern
        if path != self._home or has_exception:
            self._result.left_out.append(
                f"filesystem.denyRead {pattern}, where only the workspace, system folders, toolchains and grants show"
            )
        return "~" if holds_home and not has_exception else None

    def _grant_path(self, setting: str, key: str, pattern: str) -> None:
        if _WILDCARD.search(pattern) or within(self._home, self._absolute(pattern)):
            self._result.left_out.append(f"{setting} {pattern}")
        elif self._is_valid(f"{setting} {pattern}", {"filesystem": {key: [pattern]}}):
            _append(self._result.grants, "filesystem", key, pattern)
            self._result.grants.setdefault("optional", []).append(pattern)

    def _is_valid(self, name: str, tables: Tables) -> bool:
        try:
            Layer.of("", tables)
        except PolicyError:
            self._result.left_out.append(name)
            return False
        return True

    def _absolute(self, pattern: str) -> str:
        return os.path.normpath(os.path.join(self._workspace, os.path.expanduser(pattern)))

    def _paths(self, setting: str) -> list[str]:
        return list(self._patterns(self._texts(setting)))

    def _patterns(self, texts: Iterator[str]) -> Iterator[str]:
        for text in map(str.strip, texts):
            pattern = os.path.normpath(re.sub("^/+", "/", text)).removesuffix("/**") or "/"
            if pattern.startswith(("/", "~")):
                yield pattern
                continue
            # In the user's settings, Claude Code starts such a path at ~/.claude. People often mean the project.
            if self._is_users and pattern != ".":
                yield (own := os.path.normpath(f"~/.claude/{pattern}"))
                if os.path.lexists(os.path.expanduser(own)):
                    continue
            yield pattern if pattern == "." or pattern.startswith("**/") else f"./{pattern}"

    def _take(self, setting: str) -> object:
        is_object = any(name.startswith(f"{setting}.") for name in self._settings)
        return {} if is_object else self._settings.pop(setting, None) or []

    def _texts(self, setting: str) -> Iterator[str]:
        value = self._take(setting)
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise PolicyError(f"{self._path}: {setting} must be a list of texts in quotes")
        return filter(None, map(str.strip, value))

    def _entries(self, setting: str, key: str) -> list[dict[str, Any]]:
        value = self._take(setting)
        if not isinstance(value, list) or not all(
            isinstance(entry, dict) and isinstance(entry.get(key), str) and entry[key].strip()
            for entry in value
        ):
            raise PolicyError(f"{self._path}: {setting} must be a list of objects, each with a {key}")
        return value


def _append(tables: Tables, table: str, key: str, value: str) -> None:
    if value not in (values := tables.setdefault(table, {}).setdefault(key, [])):
        values.append(value)
