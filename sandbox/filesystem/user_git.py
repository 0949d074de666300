"""Generates git's config from the user's, by the allowlist in `git_settings.toml`.

The copy is the sandbox's system config, and keeps its conditional includes for git to evaluate. A repository's own
config overrides it, and may name what a sandbox lacks. A second file, which overrides both, mends that.
"""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, Literal, NamedTuple

from sandbox.filesystem import git, git_authorship, git_signing, gitconfig
from sandbox.filesystem.git_sources import GitSources, Setting, flatten, is_true
from sandbox.filesystem.user_settings import SettingsSource
from sandbox.util import facts, regex
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import within

TRACE_NAME = ".git-trace"
# Two of the files that `add_files` takes, and what stands in the second for the folder that holds them all.
REMOTES_CONFIG, SSH_CONFIG, FOLDER = "gitconfig-remotes", "ssh_config", "<folder>"
# What git prints when it cannot reach a remote or log in, as regular expressions.
NO_LOGIN = r"could not read (Username|Password)|Authentication failed for|Git credentials for .* not found"
NO_SSH_KEY = r"Permission denied( \(publickey|, please try again)"
UNKNOWN_SSH_HOST = "Host key verification failed"
NO_CONNECTION = (
    r"unable to access 'https?://.*(403|resolve host|onnect)"
    r"|(ssh: (Could not resolve|connect to)|Connection (closed|reset) by)(?s:.*)read from remote repository"
)
_SYSTEM, _OVERRIDES = "gitconfig", "gitconfig-overrides"
_IGNORE, _ATTRIBUTES = "core.excludesfile", "core.attributesfile"
_GITIGNORE_ESCAPES = str.maketrans({"\n": "?", **{special: f"\\{special}" for special in "\\*?[ "}})
# A repository's config needs no mending unless it has one of these, which spares most of them the parsing.
_MAY_NEED_MENDING = regex.lazy(r"(?i)include|sign|gpg|filter|template|mailmap|storage|skiplist|\wfile\s*=")
_SIMPLE_COMMAND = regex.lazy(r"[\w./ %-]+")
_HTTP_USER = regex.lazy(r"(?i)(https?://)[^/\s]*@")
_WILDCARD = regex.lazy(r"[*?[\\]")
_ANY_REMOTE_FAILURE = "|".join((NO_CONNECTION, NO_LOGIN, NO_SSH_KEY, UNKNOWN_SSH_HOST))
_REMOTE_HINTS = {
    NO_LOGIN: (
        "git's credential helpers and stored passwords stay outside\n"
        "to use a token that the sandbox never sees: --secret TOKEN@HOST, and inside:\n"
        "git -c credential.helper='!f() { echo username=git; echo password=$TOKEN; }; f' ...\n"
        "or fetch and push outside"
    ),
    f"{NO_SSH_KEY}|{UNKNOWN_SSH_HOST}": (
        "your SSH keys and known hosts stay outside\n"
        'to use your agent, with every key in it: --socket "$SSH_AUTH_SOCK" --read ~/.ssh/known_hosts'
    ),
    rf"\A(?!(?s:.*)Cloning into)(?s:.*)({_ANY_REMOTE_FAILURE})": (
        "git could not use a remote\nfor this repository's own, with your stored login or your SSH agent: -p git"
    ),
}
_HINTS = {
    r"git-lfs.*: (command )?not found": (
        "this repository needs git-lfs, which the sandbox lacks\ninstall it, in the image if you use one"
    ),
    r"(?s)(Couldn't find key in agent|No private key found|agent refused).*(failed to write|unable to sign)": (
        "git can sign here only with a key that your ssh-agent holds\nto add it, run outside: ssh-add KEY"
    ),
}


class _Line(NamedTuple):
    key: str
    value: str
    # `generated`: the value is the name of a generated file. `ssh`: it stands for ssh with that file as its config.
    # `host_tools`: left out in a container.
    kind: Literal["", "generated", "ssh", "host_tools"] = ""


class GuestGit:
    """The files and variables that make git in a sandbox behave as it does outside."""

    def __init__(self, source: SettingsSource) -> None:
        self.source, self.sources = source, GitSources(source)
        # Where git logs its errors for us, which must be a folder that is private to the run.
        private = (source.mounts.at(folder) for folder in ("/var/tmp", "/tmp"))
        self.trace_folder = next((m.path for m in private if m and m.access == "scratch"), None)
        self.hints = dict(_HINTS)
        if not source.policy.network.remotes:  # That brings hints of its own.
            self.hints |= _REMOTE_HINTS
        self._added: Mapping[str, str] = {}
        self._configs: dict[str, list[_Line]] = {}
        self._copies: dict[bytes, str] = {}
        self._masks = os.fsencode("".join(self._masked_names()))
        self._all = list(flatten((*self.sources.user, *self.sources.command)))
        self._keys = {setting.key for setting in self._all}
        self._top = git.enclosing_checkout(source.workspace) or source.workspace
        self.signs = not self._keys.isdisjoint(_data()["keys"]["sign"]) and self._can_sign(
            self.sources.effective(git.git_dir(f"{self._top}/.git") or f"{self._top}/.git", own=False)
        )
        self._configs[_SYSTEM] = [
            *self._defaults(),
            *self._carry_all(self.sources.user),
            _Line("safe.directory", "*"),
        ]
        if self.trace_folder:
            self._configs[_SYSTEM] += [
                _Line("trace2.eventtarget", f"{self.trace_folder}/{TRACE_NAME}"),
                _Line("trace2.eventbrief", "true"),
                _Line("trace2.eventnesting", "1"),
            ]
        if overrides := [*self._mend_repositories(), *self._carry_all(self.sources.command)]:
            self._configs[_OVERRIDES] = overrides
        self._variables = list(self._carry_variables())

    def add_files(self, files: Mapping[str, str]) -> None:
        """Generate these too. They override a repository's own helpers and ssh command, which need the host's files."""
        self._added = files
        uses = {
            REMOTES_CONFIG: _Line("include.path", REMOTES_CONFIG, "generated"),
            SSH_CONFIG: _Line("core.sshcommand", SSH_CONFIG, "ssh"),
        }
        for name in (name for name in uses if name in files):
            self._configs.setdefault(_OVERRIDES, []).append(uses[name])

    def files(self, folder: str, *, host_tools: bool) -> dict[str, bytes]:
        """By their names in `folder`, which is where the sandbox will find them."""
        configs = {
            name: os.fsencode(gitconfig.render(_resolve(lines, folder, host_tools)))
            for name, lines in self._configs.items()
        }
        configs |= {name: os.fsencode(text.replace(FOLDER, folder)) for name, text in self._added.items()}
        return configs | {name: content for content, name in self._copies.items()}

    def variables(self, folder: str, *, host_tools: bool) -> dict[str, str]:
        variables = dict(_resolve(self._variables, folder, host_tools))
        if (
            _OVERRIDES in self._configs
        ):  # As `git -c` does it. Programs that set GIT_CONFIG_COUNT leave this alone.
            variables["GIT_CONFIG_PARAMETERS"] = f"'include.path={folder}/{_OVERRIDES}'"
        return variables

    def _carry_variables(self) -> Iterator[_Line]:
        names, environ = _data()["variables"], self.source.environ
        for name in (*names["plain"], *names["location"], *names["program"]):
            if name in environ and not _is_credential(environ[name]):
                line = _Line(name, environ[name])
                yield from self._program(line) if name in names["program"] else [line]
        if socket := git_signing.agent_socket(self.source):
            yield _Line("SSH_AUTH_SOCK", socket)
        yield _Line("GIT_CONFIG_SYSTEM", _SYSTEM, "generated")

    def _masked_names(self) -> Iterator[str]:
        """Ignore rules, so that `git add -A` skips the dotenv files that appear empty."""
        for path in (m.path for m in self.source.mounts if (m.access, m.role) == ("blank", "hidden")):
            name = os.path.relpath(
                path, git.enclosing_checkout(os.path.dirname(path)) or self.source.workspace
            )
            yield "/" + name.translate(_GITIGNORE_ESCAPES) + "\n"

    def _defaults(self) -> Iterator[_Line]:
        """The files that git reads when no setting names them."""
        for key, name in ((_IGNORE, "ignore"), (_ATTRIBUTES, "attributes")):
            if content := self._content(Setting(key, ""), f"{self.sources.xdg_folder}/{name}"):
                yield self._copy(key, content)

    # The user's config.

    def _carry_all(self, settings: Iterable[Setting]) -> list[_Line]:
        return [line for setting in settings for line in self._carry(setting, self._top)]

    def _carry(self, setting: Setting, top: str) -> Iterator[_Line]:
        """What stands for a setting in the sandbox. Relative paths start at the checkout `top`."""
        key, value, kind = setting.key, setting.value, kind_of(setting.key)
        if key == "includeif":
            if _is_credential(value):
                self._report_credential(f"includeif.{value}")
            elif self._may_hold(value):
                yield from self._include([value], self._carry_all(setting.included))
            return
        if kind == "url":
            key, value = (_HTTP_USER.sub(r"\1", text) for text in (key, value))
        if kind not in (None, "identity", "scanner") and (_is_credential(key) or _is_credential(value)):
            self._report_credential(key)
            kind, value = ("driver", "false") if kind == "driver" and not _is_credential(key) else (None, "")
        line = _Line(key, value)
        match kind:
            case "plain" | "identity" | "url":
                yield line
            case "folder":
                yield from self._folder(key, self.sources.path(value))
            case "driver":
                yield from self._driver(line)
            case "required" if is_true(value):
                yield line
            case "program":
                yield from self._program(line)
            case "file":
                yield self._file(setting, top)
            case "sign":
                yield line if self.signs else _Line(key, "false")
            case "key":
                is_name = "PRIVATE KEY" not in value
                yield _Line(key, git_signing.ssh_key(self.sources, value) or (value if is_name else ""))

    def _may_hold(self, condition: str) -> bool:
        """The settings for folders that are out of reach, such as another employer's, are left out."""
        if not condition.startswith("gitdir:/"):
            return True
        fixed = _WILDCARD.split(condition.removeprefix("gitdir:"))[0]
        shown = (m.path for m in self.source.mounts if m.role in ("workspace", "grant"))
        return any(
            f"{path}/".startswith(fixed) or within(fixed, path) for path in (*shown, *self.source.git_dirs)
        )

    def _include(self, conditions: Iterable[str], lines: list[_Line]) -> Iterator[_Line]:
        if lines:
            name = next((n for n, known in self._configs.items() if known == lines and n != _SYSTEM), None)
            self._configs[name := name or f"gitconfig-{len(self._configs) + 1}"] = lines
            yield from (_Line(f"includeif.{condition}.path", name, "generated") for condition in conditions)

    def _report_credential(self, key: str) -> None:
        name = f"a setting under [{key.partition('.')[0]}]" if _is_credential(key) else key
        message = (
            f"git ran without {name}, which seems to hold a credential\nto use it: take that from a variable"
        )
        if name.startswith("alias."):
            self.hints[f"(?i)'{re.escape(name.removeprefix('alias.'))}'"] = message
        else:
            self.sources.problems.append(message)

    def _folder(self, key: str, path: str) -> Iterator[_Line]:
        """Hooks that are out of reach do not run, and neither do those that they replace."""
        is_usable = not os.path.isabs(path) or self.sources.is_visible(path, host_tools=key != "lfs.storage")
        if is_usable or key == "core.hookspath":
            yield _Line(key, path)
        elif key == "lfs.storage":  # In the private home, the objects would be lost.
            yield _Line(key, "lfs")

    def _driver(self, line: _Line) -> Iterator[_Line]:
        """When a filter fails, git stores the file unfiltered and succeeds, unless the filter is required."""
        yield line
        name = line.key.rpartition(".")[0]
        is_absent_outside = _SIMPLE_COMMAND.fullmatch(line.value) and not self._locate(line.value)
        if not name.startswith("filter.") or not line.value or is_absent_outside:
            return
        yield _Line(f"{name}.required", "true")
        if line.key != f"{name}.process":  # A required filter needs a command for each direction.
            others = {f"{name}.clean", f"{name}.smudge"} - {line.key} - self._keys
            yield from (_Line(key, "cat") for key in others)

    def _program(self, line: _Line) -> Iterator[_Line]:
        programs = _data()["programs"]
        if line.value.lower() in programs["everywhere"]:
            yield line
        elif (
            (files := self._locate(line.value))
            and os.path.basename(files[0]) not in programs["desktop"]
            and all(self.sources.is_visible(path, host_tools=True) for path in files)
        ):
            yield line._replace(kind="host_tools")

    def _locate(self, command: str) -> list[str]:
        """The program that a line of shell starts and the files that it names, if the host has that program."""
        with suppress(ValueError):
            words = command.split() if _SIMPLE_COMMAND.fullmatch(command) else shlex.split(command)
            name, *others = (self.sources.path(word) for word in words if "=" not in word)
            program = os.path.join(self._top, name) if "/" in name else self.sources.on_path(name)
            if program and os.path.isfile(program):
                return [program, *filter(os.path.isfile, filter(os.path.isabs, others))]
        return []

    def _file(self, setting: Setting, top: str) -> _Line:
        path = os.path.join(top, named := self.sources.path(setting.value))
        is_merged = setting.key == _IGNORE and self._masks
        if not is_merged and (not os.path.isabs(named) or self.sources.is_visible(path)):
            return _Line(setting.key, named)
        content = self._content(setting, path)
        return _Line(setting.key, named) if content is None else self._copy(setting.key, content)

    def _content(self, setting: Setting, path: str) -> bytes | None:
        content, name = None, os.path.basename(os.path.realpath(path)).lower()
        if os.path.isfile(path):
            looks_right = any(word in name for word in _data()["files"][setting.key])
            try:
                # A planted config could name a private key as its ignore file, to get a copy.
                if setting.is_suspect and not looks_right and not self.sources.is_visible(path):
                    raise PolicyError(
                        "a sandbox could have written the config that names it\n"
                        f"if that setting is yours: --read {shlex.quote(path)}"
                    )
                if (content := self.source.read(path)) is None:
                    raise PolicyError("a `hide` pattern matches it")
            except PolicyError as error:
                self.sources.problems.append(f"git ran without its {setting.key}, {path}: {error}")
        if setting.key == _IGNORE and self._masks:
            return (content or b"") + b"\n" + self._masks
        return content

    def _copy(self, key: str, content: bytes) -> _Line:
        name = self._copies.setdefault(content, f"git-{key.rpartition('.')[2]}-{len(self._copies) + 1}")
        return _Line(key, name, "generated")

    def _can_sign(self, settings: Iterable[Setting]) -> bool:
        return git_signing.can_sign(self.sources, {setting.key: setting.value for setting in settings})

    # Repositories' own config.

    def _mend_repositories(self) -> Iterator[_Line]:
        varies = "includeif" in self._keys and not self._keys.isdisjoint(_data()["keys"]["sign"])
        check_all = varies or any(setting.is_seen_inside for setting in self._all)
        checked_out = {git.git_dir(path) for path in self.source.dot_gits if path not in self.source.git_dirs}
        for git_dir in sorted(self.source.git_dirs):
            # A clone can bring a bare repository with its config, but never a `.git`.
            if "/.git/" not in f"{git_dir}/" and git_dir not in checked_out:
                continue
            files = filter(os.path.exists, git_authorship.configs_of(git_dir))
            if check_all or any(_MAY_NEED_MENDING.search(gitconfig.read_text(file)) for file in files):
                pattern = f"gitdir:{gitconfig.escape_glob(git_dir)}"
                yield from self._include([pattern, f"{pattern}/worktrees/"], list(self._mend(git_dir)))

    def _mend(self, git_dir: str) -> Iterator[_Line]:
        settings = self.sources.effective(git_dir)
        last, top = {setting.key: setting for setting in settings}, checkout_of(git_dir) or self._top
        user_keys, self._keys = self._keys, set(last)
        for setting in settings:
            key, kind, winner = setting.key, kind_of(setting.key), last[setting.key]
            is_copied = not winner.is_seen_inside and winner in self._all
            if kind == "sign" and setting is winner and is_true(setting.value):
                signs = self._can_sign(settings)
                if signs != (self.signs if is_copied else winner.is_seen_inside):
                    yield _Line(key, str(signs).lower())
            elif kind == "sign" and setting is winner and not is_copied and not winner.is_seen_inside:
                yield _Line(key, "false")
            elif kind == "sign" or is_copied:
                continue
            elif not winner.is_seen_inside:  # The repository includes a file that is out of reach.
                yield from () if setting.is_seen_inside else self._carry(setting, top)
            elif setting is winner and kind in ("file", "key", "folder"):
                as_written = (setting.value, self.sources.path(setting.value))
                yield from (line for line in self._carry(setting, top) if line.value not in as_written)
            elif setting is winner and kind == "driver":
                yield from list(self._driver(_Line(key, setting.value)))[1:]
        self._keys = user_keys


def checkout_of(git_dir: str) -> str | None:
    """The working tree of a repository, a linked worktree or a submodule."""
    dot_git = git.read_pointer(f"{git_dir}/gitdir", "") or git_dir
    return os.path.dirname(dot_git) if dot_git.endswith("/.git") else git.checkout_of(git_dir)


def location_variables() -> list[str]:
    return list(_data()["variables"]["location"])


def preload() -> None:
    """Do in advance, for the fork server, the work that every start repeats."""
    _kinds()
    _is_credential("a=b")


def _resolve(lines: Iterable[_Line], folder: str, host_tools: bool) -> list[gitconfig.ConfigEntry]:
    prefixes = {"generated": f"{folder}/", "ssh": f"ssh -F {shlex.quote(folder)}/"}
    return [
        (key, prefixes.get(kind, "") + value)
        for key, value, kind in lines
        if host_tools or kind != "host_tools"
    ]


def _data() -> dict[str, Any]:
    return facts.load("filesystem/git_settings.toml")


@cache
def _kinds() -> dict[str, str]:
    by_kind = {**_data()["keys"], "file": _data()["files"]}
    return {key: kind for kind, keys in by_kind.items() for key in keys}


def kind_of(key: str) -> str | None:
    section, _, rest = key.partition(".")
    subsection, _, name = rest.rpartition(".")
    candidates = (key, f"{section}.*.{name}" if subsection else key, f"{section}.*")
    return next(filter(None, map(_kinds().get, candidates)), None)


@cache
def _credential_pattern() -> re.Pattern[str]:
    return re.compile("|".join(_data()["credentials"]["patterns"]), re.IGNORECASE)


def _is_credential(text: str) -> bool:
    is_word = text.replace(".", "").isalpha()
    return not is_word and bool(_credential_pattern().search(text))
