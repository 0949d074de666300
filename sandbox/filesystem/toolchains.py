"""Find the parts that the programs on PATH need, so that they can be read without the credentials beside them.

`toolchains.toml` names the parts. A folder that holds nothing else is shown whole, since each mount costs time.
"""

import os
import pwd
import re
import shlex
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase, translate
from functools import cache
from pathlib import Path
from typing import Literal

from sandbox.filesystem.mounts import Mounts
from sandbox.policy import trust
from sandbox.policy.files import read_small
from sandbox.policy.taint import Taint
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import Trace, ancestors, trace, within

_DATA = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
MANAGER_VARIABLES: tuple[str, ...] = tuple(_DATA["managers"])
HOME_VARIABLES: tuple[str, ...] = tuple(_DATA["home_variables"])
_HARMLESS = "|".join(map(translate, _DATA["harmless"]))
_HARMLESS_LINE = "|".join(_DATA["harmless_lines"])
_INTERPRETER = re.compile(r".*/bin/(?:python|pypy|graalpy)[\d.]*[a-z]?")
_SHARED_NAMES = tuple(f"/{name}" for name in _DATA["shared_folders"])
# Where a system folder has installations that need not be on PATH.
_SYSTEM_PREFIXES, _SYSTEM_PARENT = ("/usr/local",), "/opt"
# A folder with more needed files than this is shown whole, and the rest of it is masked.
_MAX_FILE_MOUNTS = 12
_MAX_WARNINGS = 3
_Need = Literal["whole", "parts", "nothing"]


@dataclass(frozen=True, eq=False)
class _Layout:
    """The needed parts of a folder."""

    whole: bool
    programs: bool
    names: Mapping[str, "_Layout"]
    globs: tuple[tuple[str, "_Layout"], ...]

    def of(self, entry: os.DirEntry[str]) -> "_Layout | None":
        if layout := self.names.get(entry.name):
            return layout
        if self.programs and not entry.name.startswith(".") and _is_program(entry.path):
            return _WHOLE
        for pattern, layout in self.globs:
            if fnmatchcase(entry.name, pattern):
                return layout
        return None


@cache
def _layout(*parts: str) -> _Layout:
    below: dict[str, list[str]] = defaultdict(list)
    pending = list(parts)
    while pending:
        name, _, rest = pending.pop(0).partition("/")
        if name.startswith("@") and not rest:
            pending[:0] = _DATA["layouts"][name[1:]]
        else:
            below[name].append(rest)
    whole, programs = bool(below.pop("", None)), bool(below.pop("<programs>", None))
    names = {name: _layout(*dict.fromkeys(rests)) for name, rests in below.items()}
    globs = tuple((name, names[name]) for name in names if "*" in name)
    return _Layout(whole, programs, names, globs)


_WHOLE = _layout("")
_LAYOUTS = {name: _layout(f"@{name}") for name in _DATA["layouts"]}


@dataclass
class Toolchains:
    """All paths are real."""

    shown: set[str] = field(default_factory=set)
    # What is not needed, and may hold credentials, in a folder that is shown whole.
    masked: set[str] = field(default_factory=set)
    # Symlinks to recreate. That grants nothing: one leads nowhere unless its target is shown too.
    links: dict[str, str] = field(default_factory=dict)
    # Each path that is probably needed but was passed over, with the reason and the cure.
    passed_over: dict[str, str] = field(default_factory=dict)

    def warnings(self, mounts: Mounts) -> list[str]:
        """About what is still out of reach once everything is mounted."""
        missing = (
            text
            for path, text in self.passed_over.items()
            if not mounts.is_visible(path) and not any(m.role == "toolchain" for m in mounts.below(path))
        )
        return list(missing)[:_MAX_WARNINGS]


def preload() -> None:
    """Compile every pattern, for the fork server. A cold start compiles only those that it comes to."""
    for part in (part for parts in _DATA["layouts"].values() for part in parts):
        for name in (name for name in part.split("/") if "*" in name):
            fnmatchcase("", name)
    re.compile(_HARMLESS)
    re.compile(_HARMLESS_LINE)


def toolchain_paths(environ: Mapping[str, str], home: str, taint: Taint, mounts: Mounts) -> Toolchains:
    """What to add to `mounts`, read-only, for the programs that `environ` names."""
    return _Finder(environ, home, taint, mounts).find()


class _Finder:
    def __init__(self, environ: Mapping[str, str], home: str, taint: Taint, mounts: Mounts) -> None:
        self.environ, self.home, self.taint, self.mounts = environ, home, taint, mounts
        self.found = Toolchains()
        self.walk = cache(self._walk)
        self.prefixes: set[str] = set()
        self.dot_locals: set[str] = set()
        self.shared: set[str] = set()

    def find(self) -> Toolchains:
        on_path = _existing(self.environ.get("PATH", "").split(":"))
        installations = _existing(self.environ.get(variable, "") for variable in HOME_VARIABLES)
        managers = [
            (resolved, _LAYOUTS[manager["layout"]])
            for variable, manager in _DATA["managers"].items()
            for default in [f"{self.home}/{manager['default']}" if "default" in manager else ""]
            for resolved in _existing([self.environ.get(variable, default)])
        ]
        self.note_shared_folders([*on_path, *installations, *(resolved for resolved, _ in managers)])

        for resolved, layout in managers:
            if self.follow(resolved) and not self.is_shared(resolved.real):
                self.prefixes.add(resolved.real)
                self.show(resolved.real, layout, users_own=True)
        for resolved in filter(self.follow, installations):
            self.add_installation(resolved.real)
        for resolved in filter(self.follow, on_path):
            self.add_path_folder(resolved.real)
        in_parent = (entry.path for entry in _entries(_SYSTEM_PARENT) if not entry.is_symlink())
        for prefix in {*_SYSTEM_PREFIXES, *in_parent, *self.prefixes} - {"/", "/usr"}:
            if (covering := self.mounts.covering(prefix)) and covering.role == "system":
                self.mask_settings(prefix)
        return self.found

    def mask_settings(self, prefix: str) -> None:
        """A system folder is shown whole, so the credentials of an installation there are masked instead."""
        for path in _matches(prefix, _LAYOUTS["settings"]):
            if _has_only_harmless_settings(path):
                continue
            if path == f"{prefix}/conf/settings.xml":
                # Maven stops at a file that it cannot read, but not at a missing one.
                path = f"{prefix}/conf"
                self.found.shown.update(_matches(path, _LAYOUTS["prefix"].names["conf"]))
            self.found.masked.add(path)

    # Folders that are never a toolchain.

    def note_shared_folders(self, named: Iterable[Trace]) -> None:
        """Find where they really are: in $HOME, in the account's home, and in any home that `named` goes through."""
        homes = {self.home}
        with suppress(KeyError):
            homes.add(os.path.realpath(pwd.getpwuid(os.getuid()).pw_dir))
        steps = (step for resolved in named for step in resolved.steps)
        homes.update(f"{step}/".partition("/.local/")[0] for step in steps if "/.local/" in f"{step}/")
        self.dot_locals = {trace(f"{home}/.local").real for home in homes}
        folders = [home + name for home in homes for name in _SHARED_NAMES]
        folders += (self.environ.get(variable, "") for variable in _DATA["shared_variables"])
        for folder in (*homes, *(resolved.real for resolved in _existing(folders))):
            self.shared.update((folder, *ancestors(folder or "/")))

    def is_shared(self, real: str) -> bool:
        return real in self.shared or real.endswith(_SHARED_NAMES) or real.count("/") < 2

    # From a name to an installation.

    def add_path_folder(self, folder: str) -> None:
        if self.is_shared(folder):
            return
        parent, name = os.path.split(folder)
        if name in _DATA["bin_folders"]:
            self.show(folder, _LAYOUTS["bin"])
            self.add_installation(parent)
        else:
            self.show(folder, _LAYOUTS["programs"])
        for entry in () if folder.startswith("/usr/") else _entries(folder):
            if entry.is_symlink() and "/" in _target(entry.path):
                self.add_program(entry.path)

    def add_program(self, path: str) -> None:
        if _is_program(path) and self.follow(resolved := trace(path), is_program=True):
            self.found.shown.add(resolved.real)
            folder = os.path.dirname(resolved.real)
            before, modules, _ = resolved.real.partition("/lib/node_modules/")
            if modules:
                self.found.shown.add(f"{before}/lib/node_modules")
            elif folder.endswith("/bin") and os.path.dirname(folder) not in self.prefixes:
                self.add_installation(os.path.dirname(folder))
                # A tool in a virtual environment needs that environment's interpreter.
                self.add_program(f"{folder}/python")

    def add_installation(self, prefix: str) -> None:
        if prefix in self.prefixes:
            return
        self.prefixes.add(prefix)
        if prefix in self.dot_locals:
            self.show(prefix, _LAYOUTS["dot_local"], users_own=True)
        elif not self.is_shared(prefix) and not self.mounts.is_visible(prefix):
            self.show(prefix, self.layout_of(prefix))

    def layout_of(self, prefix: str) -> _Layout:
        # Marker attack: a run creates `pkg/tool` in a project, so that the next one sees the project's `src`.
        if os.path.isdir(marker := f"{prefix}/pkg/tool"):
            if not any(map(self.may_be_planted, (marker, os.path.dirname(marker)))):
                return _LAYOUTS["go"]
            self.found.passed_over[f"{prefix}/src"] = (
                f"a sandbox could have made {marker}, so Go's library is left out; "
                f"if it is Go: --read {shlex.quote(prefix)}"
            )
        if os.path.lexists(f"{prefix}/.git"):
            scripts = (entry.path for entry in _entries(f"{prefix}/bin") if entry.is_file())
            words = {word for path in scripts if not self.may_be_planted(path) for word in _words(path)}
            return _layout("bin/@bin", *(part for part in _DATA["layouts"]["checkout"] if part in words))
        return _LAYOUTS["prefix"]

    def may_be_planted(self, real: str) -> bool:
        return self.taint.is_current(real) or self.taint.was_changed(real, or_moved=False)

    # Symlinks.

    def follow(self, resolved: Trace, *, is_program: bool = False, users_own: bool = False) -> bool:
        """Whether every symlink on the way may be followed. They are recreated, up to the first that may not."""
        is_interpreter = is_program and bool(_INTERPRETER.fullmatch(resolved.real))
        for link, target in resolved.links:
            self.found.links[link] = target
            # Symlink attack: a run, or a cloned project, links a folder on PATH to one that it wants to read.
            suspect = not within(resolved.real, "/usr/bin") and (
                self.is_planted(link, target, is_program, is_interpreter)
                or (not users_own and not is_interpreter and self.leaves_project(link, resolved.real))
            )
            if suspect and not trust.is_vouched_for(link):
                self.found.passed_over[resolved.real] = (
                    f"{link} is a symlink that a sandbox or a cloned project could have made, so {resolved.real} "
                    f"is left out; if the symlink is yours: sandbox trust {shlex.quote(link)}"
                )
                return False
        return True

    def is_planted(self, link: str, target: str, is_program: bool, is_interpreter: bool) -> bool:
        # Installing a tool changes `bin` just as renaming `bin` would. No rename re-aims an absolute link.
        in_users_bin = is_program and self.is_shared(os.path.dirname(os.path.dirname(link)))
        if target.startswith("/") and (is_interpreter or in_users_bin):
            return self.may_be_planted(link)
        return bool(self.taint.planted_link(Trace(link, ((link, target),)), strict=not is_program))

    def leaves_project(self, link: str, real: str) -> bool:
        """Whether `link` is in a checkout or a virtual environment, and `real` is not."""
        for folder in ancestors(link):
            if within(real, folder) or folder in self.shared:
                break
            if os.path.lexists(f"{folder}/.git") or os.path.lexists(f"{folder}/pyvenv.cfg"):
                return True
        return False

    # From a folder to its parts.

    def show(self, folder: str, layout: _Layout, *, users_own: bool = False) -> None:
        """`users_own` says that the folder is no project's, so its parts may be symlinks to other places."""
        if not self.mounts.is_visible(folder) and self.walk(folder, layout, users_own) == "whole":
            self.found.shown.add(folder)

    def _walk(self, folder: str, layout: _Layout, users_own: bool) -> _Need:
        """How much of a folder is needed. If it is only some parts, they are added."""
        if layout.whole:
            return "parts" if self.is_shared(folder) else "whole"
        try:
            entries = list(os.scandir(folder))
        except OSError:
            return "parts"
        is_bin, users_own = layout is _LAYOUTS["bin"], users_own and layout is not _LAYOUTS["version"]
        needed, split, others = [], [], []
        for entry in entries:
            part = (_WHOLE if entry.name[0] != "." else None) if is_bin else layout.of(entry)
            if part and entry.is_dir(follow_symlinks=False):
                need = self.walk(entry.path, part, users_own)
                needed += [entry] if need == "whole" else []
                split += [entry.path] if need == "parts" else []
            elif part and (part.whole or entry.is_symlink()):
                needed.append(entry)
                if not is_bin and entry.is_symlink():
                    self.add_linked_part(entry, part, users_own)
            elif not re.match(_HARMLESS, entry.name):
                others.append(entry)
        if not (needed or split or others or is_bin):
            return "nothing"
        # A few masks cost less than a mount for each part. But a masked file is there and cannot be read, which
        # stops some tools, so only the files of a crowded folder are masked.
        is_cheaper = len(needed) > len(split) + len(others) or not (split or others)
        is_crowded = sum(entry.is_file() for entry in needed) > _MAX_FILE_MOUNTS
        # The folder above a `bin` may be a project, which a run could crowd on purpose.
        can_mask = not others or (is_crowded and "bin" not in layout.names)
        if is_cheaper and can_mask and not self.is_shared(folder):
            self.found.masked.update(split, (entry.path for entry in others if not entry.is_symlink()))
            return "whole"
        for entry in needed:
            if entry.is_symlink():
                self.found.links[entry.path] = _target(entry.path)
            else:
                self.found.shown.add(entry.path)
        return "parts"

    def add_linked_part(self, entry: os.DirEntry[str], part: _Layout, users_own: bool) -> None:
        """A cloned project may ship `.venv/share -> ~/.ssh`, so there a part leads nowhere unless it is trusted.

        A user links a version into a manager, or moves `lib` to another disk, where it keeps its name.
        """
        # A link to a sibling, such as `current` or `lib64`, needs nothing that the sibling does not.
        if "/" in _target(entry.path) and (users_own or trust.is_vouched_for(entry.path)):
            resolved = trace(entry.path)
            renamed = users_own and part.whole and os.path.basename(resolved.real) != entry.name
            if not renamed and self.follow(resolved, users_own=True):
                if os.path.isdir(resolved.real):
                    self.show(resolved.real, part, users_own=users_own)
                elif part.whole and os.path.isfile(resolved.real):
                    self.found.shown.add(resolved.real)


def _existing(names: Iterable[str]) -> list[Trace]:
    return [trace(name) for name in dict.fromkeys(names) if os.path.isabs(name) and os.path.isdir(name)]


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []


def _matches(folder: str, layout: _Layout) -> Iterator[str]:
    for entry in _entries(folder):
        if (part := layout.of(entry)) and not entry.is_symlink():
            yield from [entry.path] if part.whole else _matches(entry.path, part)


def _has_only_harmless_settings(path: str) -> bool:
    try:
        lines = read_small(Path(path), 4096).decode("latin-1").splitlines()
    except PolicyError:
        return False
    return all(re.fullmatch(_HARMLESS_LINE, line.strip()) for line in lines)


def _is_program(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def _target(link: str) -> str:
    """A running sandbox may have removed the link."""
    try:
        return os.readlink(link)
    except OSError:
        return "."


def _words(path: str) -> list[str]:
    """The words near the start of a script, without its `#!` line."""
    with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
        first, _, rest = (file.read(8192) or b"").partition(b"\n")
        return re.findall(r"\w+", rest.decode("latin-1")) if first.startswith(b"#!") else []
    return []
