"""Copies the user's settings for package managers: mirrors, scopes and safety switches, but no credentials.

`package_managers.toml` holds what is known of each tool. Its files on the host are filtered, and merged into one in
the private home. A tool must not fall back to its default registry in silence, which invites dependency confusion.
So whatever cannot be copied leaves the tool pointed at a place that fails, and the user is told.
"""

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import unquote

from sandbox.filesystem import environment, git, registry_urls, settings_formats
from sandbox.filesystem.package_tools import LOGIN_FILES, TOOLS, PackageTool, squash
from sandbox.filesystem.settings_filter import Filter, LeftOut
from sandbox.filesystem.settings_formats import Tree
from sandbox.filesystem.settings_places import Place, Places
from sandbox.filesystem.settings_trust import read_own, read_unchanged
from sandbox.filesystem.user_settings import SettingsSource, UserSettings
from sandbox.policy.files import read_small
from sandbox.policy.matcher import RuleIndex
from sandbox.util import regex
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import trace, within

_PREFIXES = tuple({prefix for tool in TOOLS for prefix in tool.prefixes})
_NO_MESSAGE = r"\A(?:\s|\x1b\[\d*m|Picked up .*+)*+\Z"
_LOOPBACK = regex.lazy(r"localhost|127(?:\.\d+){3}|\[::1\]")


@dataclass
class Held:
    """Settings in which placeholders have taken the place of credentials. They are copied in place of the host's."""

    trees: dict[tuple[str, str], Tree] = field(default_factory=dict)  # By the tool's title and the path.
    variables: dict[str, str] = field(default_factory=dict)
    placeholders: set[str] = field(default_factory=set)


class SettingsFile(NamedTuple):
    tool: PackageTool
    path: str
    tree: Tree
    # Whether the user chose what it says, and neither a project nor a sandbox could have.
    is_own: bool
    # Otherwise the tool reads the original, or nothing.
    is_copied: bool = False


def settings(source: SettingsSource, held: Held | None = None) -> UserSettings:
    if source.policy.network.registries and not held:
        return UserSettings()  # The search for the registries makes the copies.
    run = _Run(source, held)
    for tool in TOOLS:
        _Copy(tool, run).make()
    for tool in LOGIN_FILES if held else ():
        _Copy(tool, run).add_held_logins()
    return run.result


def users_files(source: SettingsSource) -> list[SettingsFile]:
    """The settings files in the user's and the system's places, each tool's from the lowest precedence up."""
    run = _Run(source)
    copies = [_Copy(tool, run) for tool in (*TOOLS, *LOGIN_FILES)]
    return [copy.load(place) for copy in copies for place in copy.places() if not place.is_projects]


def preload() -> None:
    """Do in advance, for the fork server, the work that every start repeats."""
    samples = {"ini": b"[a]\nb=c", "npmrc": b'a="b"\nc=d', "xml": b"<a><b>c</b></a>", "yaml": b"a: b"}
    for name, sample in samples.items():
        settings_formats.render(name, settings_formats.parse(name, sample))
    for tool in TOOLS:
        url = "https://user:password@example.com/a-long-name"
        keys = (*tool.registries, *tool.urls, *tool.skippable, *tool.credentials, *tool.plain[:1])
        Filter(tool, {}, ()).keep(dict.fromkeys(keys, url))
    registry_urls.local_path("")


class _Run:
    """What all tools share."""

    def __init__(self, source: SettingsSource, held: Held | None = None) -> None:
        self.source, self.result, self.held = source, UserSettings(), held or Held()
        self.requested = environment.requested_variables(source.policy.env, source.environ)
        self.given = {*self.requested, *source.policy.secrets}
        self.host = Places(source, {**source.environ, **self.requested})
        # What the user passes wins, however it is spelt.
        taken = set(map(squash, self.given))
        self.variables = {
            name: value
            for name, value in (held.variables if held else source.environ).items()
            if name.upper().startswith(_PREFIXES) and squash(name) not in taken
        }


class _Copy:
    """One tool's settings on their way into the sandbox."""

    def __init__(self, tool: PackageTool, run: _Run) -> None:
        self.tool, self.run, self.source, self.result = tool, run, run.source, run.result
        self.merged: Tree = {}
        # The files that `merged` has something from.
        self.copied: list[Place] = []
        # What was read, with the name of its file or variable and the flags that would pass that whole.
        self.filters: list[tuple[Filter, str, str]] = []
        self.unusable: list[Place] = []

    def make(self) -> None:
        tool = self.tool
        for place in self.places():
            self.add_file(place)
        self.add_variables()
        if self.unusable:
            self.merged = _merge(self.merged, dict(tool.stop), tool)
        if self.merged:
            self.write()
        if tool.scripts:
            self.stop_at_scripts()
        if self.filters:
            self.explain()
        if tool.not_copied and self.may_matter():
            self.name_what_is_not_copied()

    # Files.

    def places(self) -> list[Place]:
        host = self.run.host
        is_off = any(host.variables.get(name) == value for name, value in self.tool.off.items())
        return [] if is_off else host.existing(self.tool.files)

    def load(self, place: Place) -> SettingsFile:
        """A file that cannot be used has the settings that stop the tool."""
        tool, path = self.tool, place.path
        try:
            own = read_own(self.source, path)
            content = read_small(path) if own is None and os.path.isfile(path) else own
            tree = settings_formats.parse(tool.format, content or b"")
            Filter(tool, {}, ()).keep(tree)  # This raises wherever making the copy would.
        except (PolicyError, ValueError, RecursionError):
            return SettingsFile(tool, path, dict(tool.stop), is_own=False)
        is_own = own is not None
        return SettingsFile(tool, path, tree, is_own, is_copied=is_own and not self.is_granted(place))

    def add_held_logins(self) -> None:
        held = self.run.held
        for tree in (tree for (title, _), tree in held.trees.items() if title == self.tool.title):
            self.merged = Filter(self.tool, {}, (), held=held.placeholders).keep(tree) or {}
            if self.merged:
                self.write()

    def add_file(self, place: Place) -> None:
        is_granted = self.is_granted(place)
        if is_granted and place.is_named:
            self.result.variables[place.variable] = place.path
        if is_granted and (not self.merged or self.source.taint.is_current(place.path)):
            return
        try:
            if (content := read_unchanged(self.source, place.path)) is None:
                self.name_if_hidden(place)
                return
            held = self.run.held
            tree = held.trees.get((self.tool.title, place.path))
            tree = settings_formats.parse(self.tool.format, content) if tree is None else tree
            base = self.tool.relative_to and f"{os.path.dirname(place.path)}/{self.tool.relative_to}"
            # A cloned project's file must not pull the host's variables in.
            environ = {} if place.is_projects else self.source.environ
            kept = (found := Filter(self.tool, environ, self.run.given, base, held.placeholders)).keep(tree)
        except (PolicyError, ValueError, RecursionError) as error:
            if not is_granted:
                self.give_up(place, str(error))
            return
        if is_granted:  # The tool reads it too, and the copy must not override it.
            self.merged = _without(self.merged, tree, self.tool)
            return
        self.filters.append((found, place.path, self.grant(place)))
        if kept:
            self.merged = _merge(self.merged, kept, self.tool)
            self.copied.append(place)

    def name_if_hidden(self, place: Place) -> None:
        """A user hides a file for its credentials, or a project hides it for the user. Its mirror goes with it."""
        with suppress(PolicyError, ValueError, RecursionError):
            if self.has_network and self.may_matter():
                tree = settings_formats.parse(self.tool.format, read_small(place.path))
                (found := Filter(self.tool, {}, ())).keep(tree)
                if found.targets or any(tree.get(key) == value for key, value in self.tool.stop.items()):
                    self.note(
                        f"{self.tool.name} runs without the registries and switches in {place.path}, which is hidden\n"
                        "to get them without its credentials, remove the `hide` pattern",
                        is_urgent=True,
                    )

    def name_what_is_not_copied(self) -> None:
        for template, sign in self.tool.not_copied.items():
            for place in self.run.host.existing([template]):
                with suppress(PolicyError):
                    content = None if self.is_granted(place) else self.source.read(place.path)
                    if re.search(sign, (content or b"").decode("utf-8-sig", "replace")):
                        self.note(
                            f"{self.tool.name} runs without some settings in {place.path}\n{self.cure(place)}",
                            is_urgent=True,
                        )

    def cure(self, place: Place) -> str:
        top = git.enclosing_checkout(self.source.workspace) if place.is_projects else None
        if top and within(place.path, top):
            return "to work in the whole project: --project"
        return f"to use it as it is: {self.grant(place)}"

    def is_granted(self, place: Place) -> bool:
        """Whether the tool finds the host's own file in the sandbox, on every backend."""
        mounts = self.source.mounts
        if place.variable and not place.is_named and place.variable not in self.run.requested:
            # A variable that is not passed: the file is found only if that is its usual place, or a toolchain's.
            usual = Places(self.source, environment.tool_variables(self.source.environ))
            if place.path not in {
                each.path for each in usual.existing([*self.tool.files, *self.script_files])
            }:
                return False
        named = mounts.covering(place.path)
        if not (named and (named.access == "link" or mounts.is_visible(place.path))):
            return False
        real = mounts.covering(path := trace(place.path).real)
        return bool(real and mounts.is_visible(path) and real.role not in ("system", "toolchain"))

    @property
    def script_files(self) -> list[str]:
        return list(self.tool.scripts.get("files", ()))

    def grant(self, place: Place) -> str:
        """The flags with which the tool reads the file itself."""
        if place.is_projects and (real := trace(place.path).real) != place.path:
            # Symlink attack: a cloned project links its file to a secret, and the user pastes the flag.
            return f"--read {shlex.quote(place.path)} (only if {real} is the project's, since it is a symlink to that)"
        variable = f" -e {place.variable}" if place.variable and not place.is_named else ""
        return f"--read {shlex.quote(place.path)}{variable}"

    def give_up(self, place: Place, reason: str) -> None:
        self.unusable.append(place)
        self.note(
            f"{self.tool.name} gets no registry, since {place.path} cannot be copied: {reason}\n"
            f"to use it as it is: {self.grant(place)}; to do without it: --hide {shlex.quote(place.path)}",
            is_urgent=self.is_in_use(),
            sign=re.escape(registry_urls.UNUSABLE_HOST),
        )

    def write(self) -> None:
        content = settings_formats.render(self.tool.format, self.merged)
        names = [name for template in self.tool.into if (name := self.in_private_home(template))]
        for name in (*names[:1], *(name for name in names if name.startswith("Library/"))):
            self.result.files[name] = content
        unseen = [place for place in self.copied if not self.source.mounts.is_visible(trace(place.path).real)]
        if unseen and not names:
            self.note(
                f"{self.tool.name} lacks the settings of {', '.join(place.path for place in unseen)}, since a grant "
                f"or a variable takes the place of their copy\nto use them: {' '.join(map(self.grant, unseen))}",
                is_urgent=self.may_matter(),
            )

    def in_private_home(self, template: str) -> str | None:
        """Where the tool looks in the sandbox, relative to home, if a file can be put there."""
        source = self.source
        path = Places(source, self.result.variables | self.run.requested).first(template)
        mount = source.mounts.covering(path) if path else None
        if (
            path
            and mount
            and (mount.path, mount.role) == (source.home, "private")
            and not os.path.isdir(path)
        ):
            return os.path.relpath(path, source.home)
        return None

    def stop_at_scripts(self) -> None:
        scripts, left_out = self.tool.scripts, list(self.unusable)
        for place in self.run.host.existing(self.script_files):
            try:
                content = None if self.is_granted(place) else read_unchanged(self.source, place.path)
                matters = bool(re.search(scripts["sign"], (content or b"").decode(errors="replace")))
            except PolicyError:
                matters = True
            if matters and (place.variable or not self.source.mounts.is_visible(place.path)):
                left_out.append(place)
        reason = (
            f"{self.tool.name} would use other repositories without {', '.join(place.path for place in left_out)}, "
            f"which may hold credentials\nto use it: {' '.join(map(self.grant, left_out))}; "
            f"to do without it: {' '.join(f'--hide {shlex.quote(place.path)}' for place in left_out)}"
        )
        if left_out and (name := self.in_private_home(scripts["into"])):
            # The script stops only while the variable is set, so it does no harm in a kept home.
            self.result.files[name], self.result.variables[scripts["variable"]] = (
                scripts["text"].encode(),
                reason,
            )
        elif left_out:
            self.note(reason, is_urgent=self.is_in_use())

    # Variables.

    def add_variables(self) -> None:
        tool, environ = self.tool, self.source.environ
        for name, value in self.run.variables.items():
            if (key := tool.key_of_variable(name)) is not None:
                found = Filter(tool, environ, self.run.given, held=self.run.held.placeholders)
                try:
                    kept = found.keep({key: value})
                except ValueError:
                    raise PolicyError(
                        f"${name} is too long to copy: unset it, or pass it with -e {name}"
                    ) from None
                if kept:
                    self.result.variables[name] = kept[key]
                elif tool.kind([key]) == "credentials":
                    found.left_out = [LeftOut("", name)]
                self.filters.append((found, f"${name}", f"-e {shlex.quote(name)}"))
        for name, sign in tool.opaque.items():
            if name not in self.run.given and re.search(sign, environ.get(name, "")):
                self.note(
                    f"{tool.name} runs without ${name}\nto pass it: -e {name}", is_urgent=self.may_matter()
                )

    # Messages.

    def explain(self) -> None:
        """Say what the copy lacks. Where the tool may go on to another registry and succeed, a hint is too little."""
        may_skip = any(found.has_skippable for found, _, _ in self.filters)
        messages = [self.lost_credentials(*each) for each in self.filters if self.has_network or not may_skip]
        messages += (
            self.out_of_reach(each, origin) for found, origin, _ in self.filters for each in found.targets
        )
        for message in filter(None, messages):
            self.note(message, is_urgent=may_skip and self.may_matter())
        for place in self.run.host.existing(self.tool.logins) if self.targets and self.has_network else ():
            is_held = any(path == place.path for _, path in self.run.held.trees)
            if not (is_held or self.source.mounts.is_visible(place.path) or self.source.hidden(place.path)):
                self.note(self.credentials_message(place.path, self.grant(place)), is_urgent=False)

    def lost_credentials(self, found: Filter, origin: str, flags: str) -> str | None:
        has_secret = {host for hosts in self.source.policy.secrets.values() for host in hosts}
        lost = [each for each in found.left_out if each.is_in_path or each.host not in has_secret]
        if not lost:
            return None
        only_host = registry_urls.authority(" ".join(self.targets)) or "HOST"
        cures = (
            f"-e {each.variable}" if each.is_in_path else f"--secret {each.variable}@{each.host or only_host}"
            for each in lost
        )
        named = all(each.variable for each in lost)
        is_projects = any(place.is_projects and place.path == origin for place in self.copied)
        return self.credentials_message(
            origin,
            " ".join(dict.fromkeys(cures)) if named else flags,
            can_be_held=not (is_projects or any(each.is_in_path for each in lost)),
        )

    def credentials_message(self, origin: str, flags: str, *, can_be_held: bool = True) -> str:
        caveat = (
            "" if flags.startswith("--secret") else " (the sandbox can then read them; --secret avoids that)"
        )
        can_be_held &= bool(self.targets) and not self.source.policy.network.registries
        offer = "to have the proxy hold them, for downloads from your registries: -p packages\n" * can_be_held
        which = "some" if self.run.held.placeholders else "the"
        return f"{self.tool.name} runs without {which} credentials in {origin}\n{offer}to use them: {flags}{caveat}"

    def out_of_reach(self, target: str, origin: str) -> str | None:
        source, name = self.source, self.tool.name
        if path := registry_urls.local_path(target):
            path = re.sub(r"^(~|\$\{user\.home\})", lambda _: source.home, unquote(path))
            path = os.path.normpath(os.path.join(source.workspace, path))
            if os.path.exists(path) and not source.mounts.is_visible(trace(path).real):
                is_projects = any(place.is_projects and place.path == origin for place in self.copied)
                when = (
                    f"the project's {origin} chose that; if it holds packages"
                    if is_projects
                    else "to allow it"
                )
                return (
                    f"{name} is set to use {path}, which is out of reach\n{when}: --read {shlex.quote(path)}"
                )
        for host, port in registry_urls.endpoints(target):
            if _LOOPBACK.fullmatch(host) and not RuleIndex(source.policy.network.allow).for_port(
                "localhost", port
            ):
                return (
                    f"{name} is set to use {host}:{port}, which here is the sandbox's own port\n"
                    f"to reach the host's: --allow localhost:{port}"
                )
        return None

    def note(self, message: str, *, is_urgent: bool, sign: str = "") -> None:
        hints, sign = self.result.hints, sign or self.tool.failure
        if self.is_named(self.tool.on_stdout) and (self.has_network or "credentials" not in message):
            sign += f"|{_NO_MESSAGE}"
        if is_urgent:
            self.result.warnings += [message] if message not in self.result.warnings else []
        elif message not in hints.get(sign, ""):
            hints[sign] = f"{hints[sign]}\n{message}" if sign in hints else message

    @property
    def targets(self) -> list[str]:
        return [target for found, _, _ in self.filters for target in found.targets]

    @property
    def has_network(self) -> bool:
        return bool(self.source.policy.network.allow or self.source.policy.network.observe)

    def is_named(self, programs: Iterable[str]) -> bool:
        """Whether the command line names one of `programs`."""
        return not set(programs).isdisjoint(re.findall(r"[\w.-]+", " ".join(self.source.command)))

    def may_matter(self) -> bool:
        """Whether the run is likely to use the tool: it names it, or its project has the tool's files and a network."""
        return self.is_named(self.tool.commands) or (self.has_network and self.is_in_use())

    def is_in_use(self) -> bool:
        workspace = self.source.workspace
        return self.is_named(self.tool.commands) or any(
            os.path.lexists(f"{workspace}/{name}") for name in self.tool.markers
        )


def _merge(lower: Any, higher: Any, tool: PackageTool) -> Any:
    if isinstance(lower, dict) and isinstance(higher, dict):
        return lower | {key: _merge(lower.get(key), value, tool) for key, value in higher.items()}
    if not (tool.lists and isinstance(lower, list) and isinstance(higher, list)):
        return higher
    if tool.lists == "lower first":
        return lower + higher
    taken = [pair for entry in higher for pair in _identity(entry, tool)]
    return higher + [entry for entry in lower if not any(pair in taken for pair in _identity(entry, tool))]


def _identity(entry: Any, tool: PackageTool) -> list[Any]:
    return (
        [(key, entry[key]) for key in tool.unique if entry.get(key)] if isinstance(entry, dict) else [entry]
    )


def _without(tree: Tree, overriding: Mapping[str, Any], tool: PackageTool) -> Tree:
    """The part of `tree` that still holds under `overriding`."""
    rest = {}
    for key, value in tree.items():
        if key not in overriding or (tool.lists and isinstance(value, list)):
            rest[key] = value
        elif isinstance(value, dict) and isinstance(overriding[key], dict):
            rest |= {key: inner} if (inner := _without(value, overriding[key], tool)) else {}
    return rest
