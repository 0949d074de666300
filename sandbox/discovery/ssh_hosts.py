"""Reads what the user's ssh knows of a host. See ssh_config(5) and sshd(8). `ssh -G` would run `Match exec`."""

import getopt
import glob
import hmac
import os
import re
import shlex
import string
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache

from sandbox.discovery.remote_urls import Address
from sandbox.filesystem.git_sources import GitSources
from sandbox.policy import hostnames

_SYSTEM_FOLDER = "/etc/ssh"
_KNOWN_HOSTS = {
    "userknownhostsfile": ("~/.ssh/known_hosts", "~/.ssh/known_hosts2"),
    "globalknownhostsfile": (f"{_SYSTEM_FOLDER}/ssh_known_hosts", f"{_SYSTEM_FOLDER}/ssh_known_hosts2"),
}
_FLAGS = {"-i": "identityfile", "-l": "user", "-p": "port", "-J": "proxyjump"}
# A repository's config can name the command, so that chooses no socket and no file of settings.
_COMMAND_OPTIONS = (*_FLAGS.values(), "hostname", "identitiesonly", "proxycommand")
_MAX_FILES = 200

# Each keyword, in lower case, with its arguments.
_Options = dict[str, list[str]]


@dataclass(frozen=True)
class SshHost:
    host: str
    port: int
    # Harmless lines for the sandbox's own ssh config.
    settings: list[str]
    identity_files: list[str]
    is_identities_only: bool
    agent: str
    # The name under which its key is looked up, and the lines that are found.
    key_name: str
    known_hosts: list[str]
    # The setting by which ssh goes through another host or a program.
    proxy: str | None


class SshConfig:
    """`read` gives a file's text. `command` is the ssh command that git is set to use, whose options come first."""

    def __init__(self, sources: GitSources, read: Callable[[str], str], command: str) -> None:
        self._sources, self._read, self._command = sources, cache(read), command

    def resolve(self, address: Address) -> SshHost:
        """Raises ValueError with a reason if the settings name no usable host."""
        options, alias = self._options(address), address.host

        def first(keyword: str, default: str = "") -> str:
            return options.get(keyword, [default])[0]

        name = _host_name(options, alias)
        try:
            host, port = hostnames.normalise(name), hostnames.split_authority(f":{first('port', '22')}")[1]
        except ValueError as error:
            raise ValueError(f"in your ssh config, {error}") from None
        port = address.port or port or 22
        tokens = {"%d": self._sources.source.home, "%h": name, "%n": alias, "%p": str(port), "%%": "%"}
        tokens |= {"%r": address.user or first("user"), "%i": str(os.getuid())}

        def path(text: str) -> str:
            text = string.Template(text).safe_substitute(self._sources.environ)
            return self._sources.path(re.sub("%.", lambda token: tokens.get(token[0], token[0]), text))

        # With no key for the port, ssh accepts the plain name's.
        names = options.get("hostkeyalias") or [name, *([f"[{name}]:{port}"] if port != 22 else [])]
        files = (path(file) for key, usual in _KNOWN_HOSTS.items() for file in options.get(key, usual))
        texts = list(map(self._read, filter(os.path.isabs, files)))
        agent = first("identityagent", "SSH_AUTH_SOCK")
        copied = {key: first(key) for key in ("port", "user", "hostkeyalias")}
        return SshHost(
            host,
            port,
            [f'{key} "{value}"' for key, value in ({"hostname": name} | copied).items() if _is_word(value)],
            [path(file) for file in options.get("identityfile", ()) if file != "none"],
            first("identitiesonly").lower() in ("yes", "true"),
            self._sources.environ.get(agent, "") if agent == "SSH_AUTH_SOCK" else path(agent),
            names[0],
            [line for text in texts for each in names for line in _known_keys(text, each.lower())],
            next(
                (key for key in ("ProxyJump", "ProxyCommand") if first(key.lower(), "none") != "none"), None
            ),
        )

    def _options(self, address: Address) -> _Options:
        options: _Options = {}
        with suppress(ValueError, getopt.GetoptError):
            for flag, value in getopt.getopt(shlex.split(self._command)[1:], "46ACTaqvxF:J:i:l:o:p:")[0]:
                words = _words(value) if flag == "-o" else [_FLAGS.get(flag, flag), value]
                if words and words[0] in _COMMAND_OPTIONS:
                    _set(options, *words)
        home, seen = f"{self._sources.source.home}/.ssh", list[str]()
        for folder, name in ((home, "config"), (_SYSTEM_FOLDER, "ssh_config")):
            self._apply(f"{folder}/{name}", folder, address.host, options, seen)
        return options

    def _apply(self, file: str, folder: str, alias: str, options: _Options, seen: list[str]) -> None:
        if file in seen or len(seen) >= _MAX_FILES:
            return
        seen.append(file)
        is_active = True
        for keyword, *arguments in filter(None, map(_words, self._read(file).split("\n"))):
            if keyword == "host":
                is_active = _matches(arguments, alias)
            elif keyword == "match":
                is_active = _holds(
                    arguments, {"host": _host_name(options, alias), "originalhost": alias.lower()}
                )
            elif is_active and keyword == "include":
                for pattern in arguments:
                    for included in sorted(glob.glob(self._sources.path(pattern), root_dir=folder)):
                        self._apply(os.path.join(folder, included), folder, alias, options, seen)
            elif is_active:
                _set(options, keyword, *arguments)


def _words(line: str) -> list[str]:
    """The keyword in lower case, and its arguments. Nothing for a comment or a line that ssh would refuse."""
    with suppress(ValueError):
        if found := re.fullmatch(r"\s*(\w+)(?:\s*=\s*|\s+)(.*?)(?:\s+#[^\"']*)?\s*", line):
            return [found[1].lower(), *shlex.split(found[2])]
    return []


def _set(options: _Options, keyword: str, *arguments: str) -> None:
    if keyword == "identityfile":
        options.setdefault(keyword, []).extend(arguments)
    elif arguments:
        options.setdefault(keyword, list(arguments))


def _host_name(options: _Options, alias: str) -> str:
    return options.get("hostname", ["%h"])[0].replace("%h", alias).lower()


def _is_word(text: str) -> bool:
    return bool(re.fullmatch(r"[\w.@:+\[\]-]+", text))


def _matches(patterns: Iterable[str], name: str) -> bool:
    matching = [p for p in patterns if fnmatchcase(name, p.removeprefix("!").replace("[", "[[]"))]
    return bool(matching) and not any(pattern.startswith("!") for pattern in matching)


def _holds(criteria: list[str], names: dict[str, str]) -> bool:
    """A `Match` on anything but the host's name, such as `exec`, never holds."""
    words = (part for word in criteria for part in word.lower().split("=", 1))
    for word in words:
        name = names.get(word.removeprefix("!"))
        if word != "all" and (not name or _matches(next(words, "").split(","), name) == word.startswith("!")):
            return False
    return True


def _known_keys(text: str, name: str) -> Iterator[str]:
    """The entries for `name`, with no other host's name and no comment."""
    for marker, hosts, key in re.findall(r"(?m)^[ \t]*(@[\w-]+[ \t]+)?([^\s#]\S*)[ \t]+(\S+[ \t]+\S+)", text):
        if _is_hash_of(hosts, name) if hosts.startswith("|1|") else _matches(hosts.lower().split(","), name):
            yield f"{marker}{name} {key}"


def _is_hash_of(entry: str, name: str) -> bool:
    salt, _, digest = entry.removeprefix("|1|").partition("|")
    with suppress(ValueError):
        return b64encode(hmac.digest(b64decode(salt), name.encode(), "sha1")).decode() == digest
    return False
