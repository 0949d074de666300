"""Finds what `[servers]` and `[programs]` describe: a program's settings, and its model's server and key."""

import os
import re
import shlex
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import urlsplit

from sandbox.discovery import instructions, templates
from sandbox.discovery.credentials import without_credentials
from sandbox.discovery.findings import Findings, given_value
from sandbox.filesystem import program_formats
from sandbox.filesystem.program_home import HomeFile
from sandbox.filesystem.registry_urls import LEFT_OUT
from sandbox.filesystem.toolchain_layouts import entries_of
from sandbox.policy import hostnames, srt
from sandbox.policy.config_files import ConfigFile
from sandbox.policy.files import Layer, parse_json, read_small
from sandbox.policy.layers import extended
from sandbox.policy.program_tables import ModelServer, Program, ProgramFile
from sandbox.policy.rules import SCHEME_PORTS
from sandbox.policy.system_policy import SystemPolicy
from sandbox.util import paths
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import trace, within_any
from sandbox.util.text import listing

_ONLY_FROM_FILES = "_"  # Such a variable stands for a key in a file, and may name a secret of the host.


def find(findings: Findings) -> None:
    _ProgramFinder(findings).find()


class _ProgramFinder:
    def __init__(self, findings: Findings) -> None:
        self.findings, self.source, self.policy = findings, findings.source, findings.source.policy
        self.settings = findings.settings
        # The host's variables, as the programs would see them outside.
        given = {**self.source.environ, **self.policy.env.set}
        self.variables = {name: given[name] for name in given if not name.startswith(_ONLY_FROM_FILES)}
        self.url_variables = {name for server in self.policy.servers.values() for name in server.url_from}
        self.contents: dict[str, bytes] = {}  # The host's files, by their paths in the sandbox.
        self.in_files: list[tuple[str, str]] = []  # Each variable that one of them sets, with its value.
        self.inside: dict[str, str] = {}  # The servers' variables, as the sandbox has them.
        self.with_key: list[str] = []  # The servers for which the proxy holds one.
        self.replacements: dict[str, str] = {}  # For each value of a server's secret.

    def find(self) -> None:
        programs = self.policy.programs
        for program in programs.values():
            for path, file in program.files.items():
                if file.from_host or file.variables:
                    self.read(program, path)
        in_use = [self.add_server(name, server) for name, server in self.policy.servers.items()]
        if in_use and not any(in_use):
            names = (name for server in self.policy.servers.values() for name in self.secrets_of(server))
            self.findings.notices.append(
                f"no model's server is allowed, since none of these is set: {', '.join(names)}"
            )
        for name, program in programs.items():
            self.add_variables(name, program)
            self.show(name, program)
            for path, file in program.files.items():
                self.add_file(name, path, file)
        if "claude" in programs:
            self.warn_of_own_sandbox()

    def warn_of_own_sandbox(self) -> None:
        """Claude Code's sandbox is switched off. Its denials are for its commands, and could stop the agent itself."""
        workspace = Path(self.source.workspace)
        local = workspace / srt.CLAUDE_FILE.replace(".json", ".local.json")
        for path in (Path(self.source.home, srt.CLAUDE_FILE), workspace / srt.CLAUDE_FILE, local):
            with suppress(PolicyError):
                denials = srt.convert(path, parse_json(path, read_small(path)), workspace).denials
                if (
                    extended(self.policy, Layer.of("", denials).tables).model_dump()
                    != self.policy.model_dump()
                ):
                    self.settings.warnings.append(
                        f"the denials under `sandbox` in {path} do not hold, since Claude Code's own sandbox is off\n"
                        f"to make them ours: sandbox init --from {shlex.quote(str(path))}"
                    )

    # The host's settings.

    def on_host(self, program: Program, path: str) -> str:
        for usual in sorted(program.moved, key=len, reverse=True):
            places = (templates.expand(template, self.source.environ) for template in program.moved[usual])
            place = next((place for place in places if place and os.path.isabs(place)), None)
            if place and f"{path}/".startswith(f"{usual}/"):
                return place + path.removeprefix(usual)
        return self.in_sandbox(path)

    def in_sandbox(self, path: str) -> str:
        return self.source.home + path[1:] if path.startswith("~") else path

    def is_permitted(self, on_host: str) -> bool:
        if SystemPolicy.load().permits_path("read", os.path.realpath(on_host), self.source.workspace):
            return True
        self.settings.warnings.append(f"{on_host} was not used, since the system policy does not permit it")
        return False

    def read(self, program: Program, path: str) -> None:
        on_host, file = self.on_host(program, path), program.files[path]
        resolved = trace(on_host)
        if not os.path.isfile(resolved.real) or any(map(self.source.hidden, resolved.steps)):
            return
        if within_any(resolved.real, paths.real_own_folders()):
            raise PolicyError(f"{path}: the sandbox's own config and records are never copied")
        if not self.is_permitted(on_host):
            return
        # The file can say where the key goes, so it must not be one that a sandbox has changed.
        content = ConfigFile.read(Path(on_host), program_formats.MAX_BYTES, protect=False).accepted()
        try:
            tree = program_formats.parse(path, content, skips_faults=file.from_host is not True)
        except ValueError as error:
            if file.from_host is True:  # It may hold the user's permission rules.
                raise _unusable(on_host, error) from None
            self.settings.warnings.append(f"{on_host} was not used, since {error}")
            return
        if isinstance(file.from_host, tuple):
            chosen = {
                key: tree[key] for key in tree if any(fnmatchcase(key, glob) for glob in file.from_host)
            }
            content = program_formats.render(path, chosen)
        for usual, variable in templates.moving_variables(program):  # The sandbox has no such variable.
            if self.source.environ.get(variable):
                content = re.sub(
                    rf"\$(?:{variable}\b|\{{{variable}\}})".encode(), f"$HOME{usual[1:]}".encode(), content
                )
        self.contents[path] = content
        for name, value in templates.variables_in(tree, file.variables):
            self.in_files.append((name, value))
            # Git on the host can check out what a run has committed, so here a file's ctime is not enough.
            if name in self.url_variables and self.source.taint.is_hostile(on_host):
                raise PolicyError(
                    f"{on_host} says where your key goes, and lies where a sandbox could write\n"
                    f"read it, and then accept it: sandbox trust {shlex.quote(on_host)}"
                )
            if file.overrides_variables or not self.variables.get(name):
                self.variables[name] = value

    # Servers.

    def secrets_of(self, server: ModelServer) -> list[str]:
        return list(filter(None, (templates.expand(name, self.variables) for name in server.secrets)))

    def add_server(self, name: str, server: ModelServer) -> bool:
        """Returns whether the sandbox can use it."""
        origin, names = f"the server {name}", self.secrets_of(server)
        named = [each for each in server.url_from if self.variables.get(each, "").strip()]
        secrets = {each: value for each in names if (value := self.variables.get(each, "").strip())}
        self.replacements = {v: LEFT_OUT for each, v in self.in_files if each in names} | self.replacements
        if self.variables.get(server.unless or ""):
            return False
        if not named and not (secrets and server.url):
            if server.allow and server.login:
                self.findings.grant(f"{origin}, for its login", {"network": {"allow": server.login}})
            return bool(server.login)
        url = self.variables[named[0]].strip() if named else server.url
        host = _host_of(url, named[0] if named else f"servers.{name}.url")
        if server.allow:
            self.findings.grant(
                f"{origin}, by {named[0]}" if named else origin, {"network": {"allow": [host]}}
            )
        for each in (each for each in named if not each.startswith(_ONLY_FROM_FILES)):
            if each not in self.policy.env.set and url == self.source.environ.get(each, "").strip():
                self.findings.grant(origin, {"env": {"keep": [each]}})  # So that the system policy bounds it.
            self.inside[each] = url
        self.with_key += [name] if secrets else []
        for each, value in secrets.items():
            # Two servers may take one key, and the user may have named more hosts for a variable of their own.
            own = self.policy.secrets.get(each, ())
            if own and value != given_value(each, self.policy, self.source.environ).strip():
                self.settings.warnings.append(
                    f"a flag or a file gives {each} for the profile's server, so {own[0]} does not get it"
                )
                own = ()
            earlier = self.findings.secrets.get(each, ("", own))[1]
            placeholder = self.findings.hold(each, value, dict.fromkeys((*earlier, host)))
            self.inside[each] = self.replacements[value] = placeholder
        if server.in_url and secrets:
            self.findings.grant(origin, {"network": {"secrets_in_url": list(secrets)}})
        self.settings.variables |= self.inside
        return True

    # What the sandbox gets.

    def add_variables(self, name: str, program: Program) -> None:
        defaults = {key: templates.expand(value, self.inside) for key, value in program.defaults.items()}
        self.settings.variables |= {key: value for key, value in defaults.items() if value is not None}
        if passed := [
            each for each in self.source.environ if any(fnmatchcase(each, p) for p in program.passed)
        ]:
            self.findings.grant(f"the program {name}", {"env": {"keep": passed}})

    def show(self, name: str, program: Program) -> None:
        """As grants, so that every guard on grants holds."""
        home, shown = self.source.home, list[str]()
        wanted: list[tuple[str, tuple[str, ...]]] = []  # Each with the files that lead to it.
        for path in (each for pattern in program.show for each in self.matches(program, pattern)):
            on_host, usual = self.on_host(program, path), self.in_sandbox(path)
            if not os.path.exists(on_host) or self.source.mounts.is_visible(usual):
                continue
            if (
                path not in program.show
                and os.path.islink(on_host)
                and not instructions.is_instruction(on_host)
            ):
                wanted.append((on_host, ()))
            elif self.is_permitted(on_host):
                shown.append(on_host)
                wanted += instructions.imported_by(on_host, home) if path.endswith(".md") else ()
                wanted += ((link, ()) for link in instructions.symlinks_in(on_host))
                self.findings.links |= {usual: os.path.realpath(on_host)} if on_host != usual else {}
        for path in (
            path for path in program.files if path in self.contents and program.files[path].from_host
        ):
            scripts = instructions.run_by(program_formats.parse(path, self.contents[path]), home)
            wanted += ((script, (self.on_host(program, path),)) for script in scripts)
        shown += self.followed(name, wanted, shown)
        if shown:
            self.findings.grant(f"the program {name}", {"filesystem": {"read": shown}})

    def followed(self, name: str, wanted: list[tuple[str, tuple[str, ...]]], shown: list[str]) -> list[str]:
        """Those of the `wanted` paths that are safe to show too. The user is told of the others."""
        source, real_shown, found, refused = self.source, list(map(os.path.realpath, shown)), [], []
        for path, named_in in dict.fromkeys(wanted):
            resolved = trace(path)
            if source.mounts.is_visible(resolved.real) or within_any(resolved.real, real_shown):
                continue
            is_usable = not (
                source.taint.planted_link(resolved) or within_any(resolved.real, paths.real_own_folders())
            )
            # A run that could write an instruction must not choose what later runs see.
            is_usable &= not any(map(source.taint.is_hostile, named_in))
            if is_usable and instructions.is_instruction(path):
                found += [path] if self.is_permitted(path) else []
            else:
                refused.append(resolved.real)
        if refused:
            self.settings.warnings.append(
                f"{name} ran without what its settings lead to: {listing(refused, source.workspace, 5)}\n"
                "to show one that holds no secret: --read PATH"
            )
        return found

    def matches(self, program: Program, pattern: str) -> list[str]:
        if not pattern.endswith("/*"):
            return [pattern]
        entries = entries_of(self.on_host(program, pattern[:-2]))
        return sorted(pattern[:-1] + entry.name for entry in entries if entry.name[0] != ".")

    def add_file(self, program: str, path: str, file: ProgramFile) -> None:
        content = self.contents.get(path) if file.from_host else None
        if content is not None:
            try:
                content, left_out = without_credentials(path, content, self.replacements)
            except ValueError as error:
                raise _unusable(path, error) from None
            if left_out:
                self.findings.notices.append(
                    f"the copy of {path} lacks what look like credentials: {', '.join(left_out):.300}\n"
                    "to use one that the sandbox never sees, take it from a variable and add: --secret VARIABLE@HOST"
                )
        has_key = any(f"{server}-".startswith(f"{program}-") for server in self.with_key)
        copy = HomeFile(program, path, file, content, templates.expand_tree(file.force, self.inside), has_key)
        if path.startswith("~"):
            self.findings.home_files.append(copy)
        elif self.source.mounts.is_visible(os.path.dirname(path)):
            if copy.forced:
                self.settings.warnings.append(
                    f"the profile's settings in {path} were not used, since a grant shows the host's folder there"
                )
        elif (content := copy.content(None)) is not None:
            self.settings.copies[path] = content


def _host_of(url: str, variable: str) -> str:
    """The URL may hold a credential, so no message shows it."""
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not url.isprintable():
            raise ValueError
        host = hostnames.join_authority(
            hostnames.normalise(parts.hostname or ""), parts.port or SCHEME_PORTS[parts.scheme]
        )
    except ValueError:
        raise PolicyError(f"{variable} is not a URL that starts with https:// or http://") from None
    if "@" in parts.netloc:
        raise PolicyError(
            f"{variable} holds a login, which the sandbox would see; give that as the API key instead"
        )
    return host


def _unusable(path: str, error: ValueError) -> PolicyError:
    return PolicyError(
        f"{path} cannot be copied without its credentials: {error}\nmend it, or do without it: --hide {path}"
    )
