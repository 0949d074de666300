"""The user's settings for package managers, as a flat list, and the registries that they name."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from sandbox.filesystem import environment, package_managers, registry_urls
from sandbox.filesystem.package_tools import TOOLS, PackageTool, squash
from sandbox.filesystem.settings_filter import Filter
from sandbox.filesystem.user_settings import SettingsSource
from sandbox.policy import hostnames
from sandbox.policy.rules import SCHEME_PORTS

URL_KINDS = ("registries", "urls", "skippable")
_URL = r"(?i)(?<![^\s,|])(?:([\w-]+)=)?((?:\w+\+)?)(https?)://([^/\s,|]+)([^\s,|]*)"


@dataclass(frozen=True)
class ToolSetting:
    """One value of a file, or one variable. `holder[slot]` is what the sandbox's copy is made from."""

    tool: PackageTool
    origin: str
    path: tuple[str, ...]
    value: str
    holder: Any
    slot: str | int
    is_own: bool
    is_copied: bool
    # What ties a credential to a registry.
    name: str | None = None

    def beside(self, key: str) -> str:
        return str(self.holder.get(key, "")) if isinstance(self.holder, dict) else ""


@dataclass(frozen=True)
class Registry:
    tool: PackageTool
    origin: str
    scheme: str
    host: str
    port: int
    path: str
    name: str | None = None
    is_git: bool = False
    # Otherwise it only serves files.
    is_index: bool = False


def read(
    source: SettingsSource, variables: dict[str, str]
) -> tuple[list[ToolSetting], package_managers.Held]:
    """The settings, and the trees that hold them. `variables` is a copy of the host's, and holds those."""
    found: list[ToolSetting] = []
    held = package_managers.Held(variables=variables)
    for file in package_managers.users_files(source):
        start = ToolSetting(file.tool, file.path, (), "", None, "", file.is_own, file.is_copied)
        found += _leaves(file.tree, start)
        if file.is_copied:
            held.trees[file.tool.title, file.path] = file.tree
    requested = environment.requested_variables(source.policy.env, source.environ)
    taken = set(map(squash, (*requested, *source.policy.secrets)))
    for name, value in (variables | requested).items():
        for tool in TOOLS if value and name not in source.policy.secrets else ():
            if (key := tool.key_of_variable(name)) is not None:
                is_copied = squash(name) not in taken
                found.append(ToolSetting(tool, f"${name}", (key,), value, variables, name, True, is_copied))
    return list(map(_named, found)), held


def _leaves(holder: Any, above: ToolSetting) -> Iterator[ToolSetting]:
    if isinstance(holder, dict) and isinstance(name := holder.get(above.tool.name_key), str):
        above = replace(above, name=squash(name))
    for slot, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        path = (*above.path, slot) if isinstance(slot, str) else above.path
        if isinstance(value, dict | list):
            yield from _leaves(value, replace(above, path=path))
        else:
            yield replace(above, path=path, value=str(value), holder=holder, slot=slot)


def _named(setting: ToolSetting) -> ToolSetting:
    found = re.fullmatch(setting.tool.named, squash("".join(setting.path)))
    return replace(setting, name=found[1] or "") if found else setting


def registries(setting: ToolSetting, environ: Mapping[str, str]) -> list[Registry]:
    """Those that one setting makes the tool download from."""
    tool, key, text = setting.tool, squash("".join(setting.path)), setting.value
    kind, bare_host = tool.kind(setting.path), tool.bare_hosts.get(setting.path[-1])
    if not (kind in URL_KINDS or bare_host) or any(fnmatchcase(key, squash(each)) for each in tool.unused):
        return []
    if setting.beside(tool.unused_beside) not in ("", "false"):
        return []
    with suppress(ValueError):  # The copy reports it.
        text = re.sub(bare_host, r"https://\1", text) if bare_host else text
        text = Filter(tool, environ, ()).keep(text, setting.path) or ""
        return [
            replace(each, name=each.name or setting.name, is_index=kind == "registries")
            for each in in_text(tool, setting.origin, text)
        ]
    return []


def in_text(tool: PackageTool, origin: str, text: str) -> Iterator[Registry]:
    """`text` has no credentials."""
    for name, protocol, scheme, authority, path in re.findall(_URL, text):
        with suppress(ValueError):
            host, port = endpoint(scheme, authority)
            is_git = bool(tool.git_unless) and protocol != tool.git_unless
            if host != registry_urls.UNUSABLE_HOST:
                yield Registry(tool, origin, scheme.lower(), host, port, path, squash(name) or None, is_git)


def endpoint(scheme: str, authority: str) -> tuple[str, int]:
    """Raises ValueError for anything but one host, such as a wildcard."""
    host, port = hostnames.split_authority(authority)
    return hostnames.normalise(host), port or SCHEME_PORTS[scheme.lower()]
