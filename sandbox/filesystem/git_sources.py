"""Reads the config that the host's git would, and tells which of it applies in a repository. See git-config(1)."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from sandbox.filesystem import git_authorship, gitconfig
from sandbox.filesystem.user_settings import SettingsSource
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import trace

_MAX_DEPTH = 10  # Git's own limit on includes.
_MAX_FILES = 200
_IDENTITY = ("user.name", "user.email")
_DECIDES_COMMITS = r"filter\.|core\.(hookspath|excludesfile|attributesfile)|.*\.gpgsign"


class Setting(NamedTuple):
    key: str
    value: str
    # Whether git in the sandbox reads the file that holds it.
    is_seen_inside: bool = False
    # Whether a sandbox could have written that file, or one that includes it.
    is_suspect: bool = False
    # For the key `includeif`, whose value is the condition.
    included: tuple["Setting", ...] = ()
    # The file that holds it, after those that include that. A variable's setting has none.
    files: tuple[str, ...] = ()


class GitSources:
    def __init__(self, source: SettingsSource) -> None:
        self.source, self.environ = source, source.environ
        self.problems: list[str] = []
        self.on_path = cache(self._on_path)
        self._files_left = _MAX_FILES
        self.xdg_folder = f"{self.environ.get('XDG_CONFIG_HOME') or source.home + '/.config'}/git"
        # The system's and the user's files, and the variables that override a repository's own config.
        self.user = [setting for path, is_seen in self._user_files() for setting in self._read(path, is_seen)]
        self.command = list(self._expand(self._from_variables(), (), False, False))

    def effective(self, git_dir: str, *, own: bool = True) -> list[Setting]:
        """What applies in a repository, in order. With `own`, that includes its own config."""
        self._files_left, settings = _MAX_FILES, list(self.user)
        for path in git_authorship.configs_of(git_dir):
            entries = gitconfig.parse(gitconfig.read_text(path))[0]
            settings += self._expand(entries, (path,), True, True)
        urls = [s.value for s in settings if s.key.startswith("remote.") and s.key.endswith(".url")]
        return list(_applying([*(settings if own else self.user), *self.command], git_dir, urls))

    def path(self, value: str) -> str:
        """A value that names a path, with `~` expanded."""
        if value == "~" or value.startswith("~/"):
            return self.source.home + value[1:]
        return os.path.expanduser(value)

    def is_visible(self, path: str, *, host_tools: bool = False) -> bool:
        """Whether the sandbox finds the host's `path` by that name. A container has its own system folders."""
        mounts, resolved = self.source.mounts, trace(path)
        mount = mounts.covering(resolved.real)
        if not mount or not mount.from_host or mount.role == "private":
            return False
        links = (mounts.covering(link) for link, _ in resolved.links)
        return (host_tools or mount.role not in ("system", "toolchain")) and all(
            link and (link.access == "link" or (link.from_host and link.role != "private")) for link in links
        )

    def _on_path(self, program: str) -> str | None:
        folders = filter(os.path.isabs, self.environ.get("PATH", os.defpath).split(":"))
        return next(filter(os.path.isfile, (f"{folder}/{program}" for folder in folders)), None)

    def _user_files(self) -> Iterator[tuple[str, bool]]:
        if not is_true(self.environ.get("GIT_CONFIG_NOSYSTEM", "")):
            yield self.environ.get("GIT_CONFIG_SYSTEM", self._system_file()), False
        if "GIT_CONFIG_GLOBAL" in self.environ:
            yield self.environ["GIT_CONFIG_GLOBAL"], False
            return
        usual = (f"{self.source.home}/.config/git/config", f"{self.source.home}/.gitconfig")
        for path in filter(os.path.exists, (f"{self.xdg_folder}/config", usual[1])):
            yield path, path in usual and self.is_visible(path)

    def _system_file(self) -> str:
        """A git from Homebrew or conda has it under its own prefix."""
        prefix = os.path.dirname(os.path.dirname(self.on_path("git") or "/usr/bin/git"))
        return path if os.path.exists(path := f"{prefix}/etc/gitconfig") else "/etc/gitconfig"

    def _from_variables(self) -> Iterator[gitconfig.ConfigEntry]:
        """`git -c` hands its settings to an alias or a hook in GIT_CONFIG_PARAMETERS."""
        pairs = []
        with suppress(KeyError, ValueError):
            for number in range(int(self.environ.get("GIT_CONFIG_COUNT", 0))):
                pairs.append([self.environ[f"GIT_CONFIG_{part}_{number}"] for part in ("KEY", "VALUE")])
        with suppress(ValueError):
            words = shlex.split(self.environ.get("GIT_CONFIG_PARAMETERS", ""))
            pairs += ([*word.split("=", 1), "true"][:2] for word in words)
        if "GIT_TEMPLATE_DIR" in self.environ:
            pairs.append(["init.templatedir", self.environ["GIT_TEMPLATE_DIR"]])
        for key, value in pairs:
            if parts := re.fullmatch(r"([A-Za-z0-9-]+)(\..+)?(\.[A-Za-z][A-Za-z0-9-]*)", key):
                yield parts[1].lower() + (parts[2] or "") + parts[3].lower(), value

    def _read(
        self, path: str, is_seen: bool, is_suspect: bool = False, above: tuple[str, ...] = ()
    ) -> list[Setting]:
        if not os.path.isfile(path) or len(above) > _MAX_DEPTH or self._files_left <= 0:
            return []
        self._files_left -= 1
        path = os.path.join(self.source.workspace, path)
        try:
            content = self.source.read(path)
        except PolicyError as error:
            self.problems.append(f"git ran without some of your settings: {error}")
            return []
        text = gitconfig.read_text(path) if content is None else gitconfig.decode(content)
        entries, is_whole = gitconfig.parse(text)
        if content is None:  # The user hides it, but git cannot commit without a name.
            if any(re.match(_DECIDES_COMMITS, key) for key, _ in entries):
                self.problems.append(
                    f"git ran without the filters, hooks, ignores or signing of the hidden {path}"
                )
            entries = [e for e in entries if e[0] in _IDENTITY or e[0].startswith("include")]
        elif not is_whole:
            self.problems.append(f"git ran without some of your settings: {path} has a syntax error")
        is_suspect = is_suspect or self.source.taint.covers(os.path.realpath(path))
        return list(self._expand(entries, (*above, path), is_seen, is_suspect))

    def _expand(
        self,
        entries: Iterable[gitconfig.ConfigEntry],
        files: tuple[str, ...],
        is_seen: bool,
        is_suspect: bool,
    ) -> Iterator[Setting]:
        file = files[-1] if files else "/"
        for key, value in entries:
            if "\0" in key + value:
                continue
            if key != "include.path" and not (key.startswith("includeif.") and key.endswith(".path")):
                yield Setting(key, value, is_seen, is_suspect, files=files)
                continue
            path = os.path.join(os.path.dirname(file), self.path(value))
            included = self._read(path, is_seen and self.is_visible(path), is_suspect, files)
            if key == "include.path":
                yield from included
            elif included:
                for condition in self._conditions(key[len("includeif.") : -len(".path")], file):
                    yield Setting("includeif", condition, included=tuple(included))

    def _conditions(self, condition: str, file: str) -> Iterator[str]:
        """A condition in a form that means the same in any file, and with any home."""
        kind, _, pattern = condition.partition(":")
        if kind not in ("gitdir", "gitdir/i"):
            yield condition
            return
        if pattern.startswith("./"):
            pattern = gitconfig.escape_glob(os.path.dirname(os.path.realpath(file))) + pattern[1:]
        pattern = self.path(pattern)
        yield f"{kind}:{pattern}"
        # Git also tries the name by which the shell reached the folder. A sandbox starts at the real one.
        typed = self.environ.get("PWD", "")
        if typed != self.source.workspace and os.path.isabs(typed) and os.path.isdir(f"{typed}/.git"):
            real = f"{os.path.realpath(typed)}/.git"
            if real != f"{typed}/.git" and gitconfig.matches_git_dir(f"{kind}:{pattern}", f"{typed}/.git"):
                yield f"gitdir:{gitconfig.escape_glob(real)}"


def is_true(value: str) -> bool:
    return value.lower() not in ("", "false", "no", "off", "0")


def flatten(settings: Iterable[Setting]) -> Iterator[Setting]:
    """The settings under every condition."""
    for setting in settings:
        yield setting
        yield from flatten(setting.included)


def _applying(settings: Iterable[Setting], git_dir: str, urls: list[str]) -> Iterator[Setting]:
    for setting in settings:
        if setting.key != "includeif":
            yield setting
        elif _holds(setting.value, git_dir, urls):
            yield from _applying(setting.included, git_dir, urls)


def _holds(condition: str, git_dir: str, urls: list[str]) -> bool:
    kind, _, pattern = condition.partition(":")
    if kind == "onbranch":
        _, is_on_branch, branch = gitconfig.read_text(f"{git_dir}/HEAD").strip().partition("ref: refs/heads/")
        return bool(is_on_branch) and gitconfig.wildmatch(pattern + "**" * pattern.endswith("/"), branch)
    if kind == "hasconfig":
        key, _, pattern = pattern.partition(":")
        return key == "remote.*.url" and any(gitconfig.wildmatch(pattern, url) for url in urls)
    return gitconfig.matches_git_dir(condition, git_dir)
