"""What `package_managers.toml` says of each tool, whose head explains the fields."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from sandbox.util import facts

DATA = facts.load("filesystem/package_managers.toml")
_KINDS = ("credentials", "companions", "registries", "urls", "skippable", "paths", "plain")
_SEPARATORS = str.maketrans("", "", "-_/")


def squash(key: str) -> str:
    """One spelling for `ignore-scripts`, `ignoreScripts` and `IGNORE_SCRIPTS`."""
    return key.lower().translate(_SEPARATORS)


@dataclass(frozen=True)
class PackageTool:
    name: str
    # The name of its table, and of the one that it is `like` in the end.
    title: str
    family: str
    format: str
    files: Sequence[str]
    into: Sequence[str]
    markers: Sequence[str]
    commands: Sequence[str]
    failure: str
    on_stdout: Sequence[str] = ()
    off: Mapping[str, str] = field(default_factory=dict)
    lists: str = ""
    unique: Sequence[str] = ()
    relative_to: str = ""
    prefixes: Sequence[str] = ()
    whole_names: bool = False
    sections: Sequence[str] = ()
    reference: str = "(?!)"
    logins: Sequence[str] = ()
    stop: Mapping[str, Any] = field(default_factory=dict)
    opaque: Mapping[str, str] = field(default_factory=dict)
    not_copied: Mapping[str, str] = field(default_factory=dict)
    scripts: Mapping[str, Any] = field(default_factory=dict)
    credentials: Sequence[str] = ()
    companions: Sequence[str] = ()
    registries: Sequence[str] = ()
    urls: Sequence[str] = ()
    skippable: Sequence[str] = ()
    paths: Sequence[str] = ()
    options: Mapping[str, str] = field(default_factory=dict)
    plain: Sequence[str] = ()
    unused: Sequence[str] = ()
    unused_beside: str = ""
    bare_hosts: Mapping[str, str] = field(default_factory=dict)
    posts: Sequence[str] = ()
    git_unless: str = ""
    index_answers: str = ""
    named: str = "(?!)"
    name_key: str = ""
    host_key: str = "(?!)"
    host_beside: str = ""
    forms: Mapping[str, str] = field(default_factory=dict)
    encrypted: str = "(?!)"

    def key_of_variable(self, name: str) -> str | None:
        """The key that an environment variable sets, or None if it is not this tool's."""
        if prefix := next((each for each in self.prefixes if name.upper().startswith(each)), None):
            return name if self.whole_names else name[len(prefix) :]
        return None

    def kind(self, path: Sequence[str]) -> str | None:
        """The list that names a key, or for one of `options` its regular expression."""
        key = squash("".join(path[1:] if len(path) > 1 and path[0] in self.sections else path))
        exact, globs = self.patterns
        return exact.get(key) or next((kind for glob, kind in globs if glob.fullmatch(key)), None)

    @cached_property
    def patterns(self) -> tuple[dict[str, str], list[tuple[re.Pattern[str], str]]]:
        kinds = {squash(key): kind for kind in _KINDS for key in getattr(self, kind)}
        kinds |= {squash(key): found for keys, found in self.options.items() for key in keys.split(",")}
        globs = sorted((key for key in kinds if "*" in key), key=len, reverse=True)
        return kinds, [(re.compile(re.escape(key).replace(r"\*", ".*")), kinds[key]) for key in globs]


def _fields(name: str, group: str = "tools") -> dict[str, Any]:
    table = dict(DATA[group][name])
    return _fields(table.pop("like")) | table if "like" in table else {"family": name} | table


TOOLS = [PackageTool(name.split()[0], name, **_fields(name)) for name in DATA["tools"]]
LOGIN_FILES = [PackageTool(name, name, **_fields(name, "login_files")) for name in DATA["login_files"]]
