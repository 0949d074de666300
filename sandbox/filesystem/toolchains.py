"""Find the parts that the programs on PATH need, so that they can be read without the credentials beside them.

`toolchains.toml` names the parts. A folder that holds nothing else is shown whole, since each mount costs time.
"""

import os
import pwd
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase, translate
from functools import cache
from itertools import takewhile
from typing import Any, Literal

from sandbox.filesystem import search_paths
from sandbox.filesystem.mounts import Mounts
from sandbox.filesystem.scan import Scanner
from sandbox.filesystem.sensitive import is_dotenv
from sandbox.filesystem.toolchain_layouts import (
    DATA,
    LAYOUTS,
    WHOLE,
    Layout,
    entries_of,
    layout_of_parts,
    matching_paths,
)
from sandbox.policy import trust
from sandbox.policy.files import read_small
from sandbox.policy.taint import Taint
from sandbox.util import regex
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import Trace, ancestors, is_executable, trace, within

_PLACES: Mapping[str, Mapping[str, Any]] = DATA["managers"] | DATA["packages"]
# Those that say where toolchains and packages are.
VARIABLES = frozenset(
    {
        *(place["variable"] for place in _PLACES.values() if "variable" in place),
        *(name for table in ("home_variables", "program_variables", "search_paths") for name in DATA[table]),
    }
)
_HARMLESS = regex.lazy("|".join(map(translate, DATA["harmless"])))
_HARMLESS_LINE = regex.lazy("|".join(DATA["harmless_lines"]))
_INTERPRETER = regex.lazy(r".*/bin/(?:python|pypy|graalpy)[\d.]*[a-z]?")
# A program here loads the packages beside its own.
_NODE_MODULES = regex.lazy(r".*?/(?:lib|global)/node_modules(?=/)")
# TeX Live has a folder in `bin` for each platform.
_PLATFORM_BIN = regex.lazy(r"(.*)/bin/\w+-(?:linux|darwin)\w*")
_PKG_CONFIG = regex.lazy(r"(.*)/(?:lib|lib64|lib/[\w-]+-linux-\w+|share)/pkgconfig")
# Each as a whole word. A pattern that starts with its text is searched for much more quickly.
_CHECKOUT_PARTS = {part: regex.lazy(rf"{part}\b(?<=\b{part})") for part in DATA["layouts"]["checkout"]}
_SHARED_NAMES = tuple(f"/{name}" for name in DATA["shared_folders"])
# Where a system folder has installations that need not be on PATH.
_SYSTEM_PREFIXES, _SYSTEM_PARENT = ("/usr/local",), "/opt"
# A folder with more needed files than this is shown whole, and the rest of it is masked.
_MAX_FILE_MOUNTS = 12
_MAX_WARNINGS = 3
_Need = Literal["whole", "parts", "nothing"]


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
    for part in (part for parts in DATA["layouts"].values() for part in parts):
        for name in (name for name in part.split("/") if "*" in name):
            fnmatchcase("", name)


def in_home(name: str, environ: Mapping[str, str], home: str) -> str:
    """Where a path that is relative to home by default is on the host, given the XDG variables."""
    for folder, variable in DATA["xdg"].items() if "/" in name else ():
        if name.startswith(f"{folder}/") and os.path.isabs(moved := environ.get(variable, "")):
            return moved.rstrip("/") + name.removeprefix(folder)
    return f"{home}/{name}"


def folders_of(name: str, environ: Mapping[str, str], home: str) -> list[str]:
    """The folders of a version manager, or of a language's packages."""
    place = _PLACES[name]
    if value := environ.get(place.get("variable", "")):
        folders = value.split(":")
    else:
        folders = [in_home(default, environ, home) for default in place.get("defaults", ())]
    return [folder for folder in folders if os.access(folder, os.F_OK)]


def moved_folders(environ: Mapping[str, str], home: str) -> dict[str, str]:
    """Each tool's own variable for a folder that an XDG variable has moved, since a sandbox gets none of those."""
    return {
        place["variable"]: folder
        for place in (_PLACES.values() if any(map(environ.get, DATA["xdg"].values())) else ())
        for default in (place.get("defaults", ()) if "variable" in place else ())
        if (folder := in_home(default, environ, home)) != f"{home}/{default}"
        and not environ.get(place["variable"])
        and os.path.isdir(folder)
    }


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
        installations = _existing(
            folder for name in DATA["home_variables"] for folder in self.environ.get(name, "").split(":")
        )
        managers = self.places("managers")
        self.note_shared_folders([*on_path, *installations, *(resolved for resolved, _ in managers)])

        for resolved, layout in managers:
            if self.follow(resolved) and not self.is_shared(resolved.real):
                self.prefixes.add(resolved.real)
                self.show(resolved.real, layout, users_own=True)
        for resolved in filter(self.follow, installations):
            self.add_installation(resolved.real)
        for resolved in filter(self.follow, on_path):
            self.add_path_folder(resolved.real)
        for program in filter(
            os.path.isabs, (self.environ.get(name, "") for name in DATA["program_variables"])
        ):
            self.add_program(program)
        for resolved, layout in self.places("packages"):
            if self.follow(resolved) and (
                resolved.real in self.dot_locals or not self.is_shared(resolved.real)
            ):
                self.show(resolved.real, layout, users_own=resolved.real in self.dot_locals)
        self.link_moved_folders()
        for variable in filter(self.environ.get, DATA["search_paths"]):
            for path in search_paths.entries(self.environ[variable], self.home):
                self.add_library(variable, trace(path), tuple(DATA["search_paths"][variable]))
        in_parent = (entry.path for entry in entries_of(_SYSTEM_PARENT) if not entry.is_symlink())
        for prefix in {*_SYSTEM_PREFIXES, *in_parent, *self.prefixes} - {"/"}:
            if (covering := self.mounts.covering(prefix)) and covering.role == "system":
                self.mask_settings(prefix)
        return self.found

    def link_moved_folders(self) -> None:
        """A tool with no variable of its own for a folder that has moved finds it by a symlink."""
        for place in (place for place in _PLACES.values() if "variable" not in place):
            for name in place["defaults"]:
                usual, folder = f"{self.home}/{name}", in_home(name, self.environ, self.home)
                if folder != usual and os.path.isdir(folder) and trace(folder).real != trace(usual).real:
                    self.found.links[usual] = folder

    def places(self, table: str) -> list[tuple[Trace, Layout]]:
        return [
            (resolved, LAYOUTS[place["layout"]])
            for name, place in DATA[table].items()
            if (folders := folders_of(name, self.environ, self.home))
            for resolved in _existing(folders)
        ]

    def mask_settings(self, prefix: str) -> None:
        """A system folder is shown whole, so the credentials of an installation there are masked instead."""
        for path in matching_paths(prefix, LAYOUTS["settings"]):
            if _has_only_harmless_settings(path):
                continue
            if path == f"{prefix}/conf/settings.xml":
                # Maven stops at a file that it cannot read, but not at a missing one.
                path = f"{prefix}/conf"
                self.found.shown.update(matching_paths(path, LAYOUTS["prefix"].names["conf"]))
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
        folders += (self.environ.get(variable, "") for variable in DATA["shared_variables"])
        for folder in (*homes, *(resolved.real for resolved in _existing(folders))):
            self.shared.update((folder, *ancestors(folder or "/")))

    def is_shared(self, real: str) -> bool:
        return real in self.shared or real.endswith(_SHARED_NAMES) or real.count("/") < 2

    # From a name to an installation.

    def add_path_folder(self, folder: str) -> None:
        if self.is_shared(folder):
            return
        parent, name = os.path.split(folder)
        if name in DATA["bin_folders"]:
            self.show(folder, LAYOUTS["bin"])
            self.add_installation(parent)
        elif platform := _PLATFORM_BIN.fullmatch(folder):
            self.add_installation(platform[1])
        else:
            self.show(folder, LAYOUTS["programs"])
        for entry in () if folder.startswith("/usr/") else entries_of(folder):
            if entry.is_symlink() and "/" in _target(entry.path):
                self.add_program(entry.path)

    def add_program(self, path: str) -> None:
        if is_executable(path) and self.follow(resolved := trace(path), is_program=True):
            self.found.shown.add(resolved.real)
            folder = os.path.dirname(resolved.real)
            if modules := _NODE_MODULES.match(resolved.real):
                self.found.shown.add(modules[0])
            elif platform := _PLATFORM_BIN.fullmatch(folder):
                self.add_installation(platform[1])
            elif folder.endswith("/bin") and os.path.dirname(folder) not in self.prefixes:
                self.add_installation(os.path.dirname(folder))
                # A tool in a virtual environment needs that environment's interpreter.
                self.add_program(f"{folder}/python")

    def add_installation(self, prefix: str) -> None:
        if prefix in self.prefixes:
            return
        self.prefixes.add(prefix)
        if prefix in self.dot_locals:
            self.show(prefix, LAYOUTS["dot_local"], users_own=True)
        elif not self.is_shared(prefix) and not self.mounts.is_visible(prefix):
            self.show(prefix, self.layout_of(prefix))

    def layout_of(self, prefix: str) -> Layout:
        # Marker attack: a run creates `pkg/tool` in a project, so that the next one sees the project's `src`.
        if os.path.isdir(marker := f"{prefix}/pkg/tool"):
            if not any(map(self.may_be_planted, (marker, os.path.dirname(marker)))):
                return LAYOUTS["go"]
            self.found.passed_over[f"{prefix}/src"] = (
                f"a sandbox could have made {marker}, so Go's library is left out; "
                f"if it is Go: --read {shlex.quote(prefix)}"
            )
        for layout, names in DATA["markers"]:
            markers = [f"{prefix}/{name}" for name in names]
            if all(os.path.isdir(path) and not self.may_be_planted(path) for path in markers):
                return LAYOUTS[layout]
        if os.path.lexists(f"{prefix}/.git"):
            scripts = (entry.path for entry in entries_of(f"{prefix}/bin") if entry.is_file())
            text = "\n".join(_script_start(path) for path in scripts if not self.may_be_planted(path))
            return layout_of_parts(
                "bin/@bin", *(part for part, word in _CHECKOUT_PARTS.items() if word.search(text))
            )
        return LAYOUTS["prefix"]

    def may_be_planted(self, real: str) -> bool:
        return self.taint.is_current(real) or self.taint.was_changed(real, or_moved=False)

    # Search paths.

    def add_library(self, variable: str, resolved: Trace, endings: tuple[str, ...]) -> None:
        """Show the code in an entry of a search path."""
        path = resolved.real
        if not self.follow(resolved) or self.is_shared(path) or self.is_shown(path):
            return
        if not os.path.isdir(path):
            if search_paths.is_code(path, endings) and os.path.isfile(path):
                self.found.shown.add(path)
            return
        if self.is_project(variable, path, (path, *ancestors(path))):
            return
        if pkg_config := _PKG_CONFIG.fullmatch(path):
            self.add_installation(pkg_config[1])
        needed, others = [], []
        for entry in entries_of(path):
            if self.is_library_part(variable, entry, endings):
                needed.append(entry)
            elif not _HARMLESS.match(entry.name):
                others.append(entry)
        if len(needed) > len(others) and (not others or len(needed) > _MAX_FILE_MOUNTS):
            self.found.shown.add(path)
            self.found.masked.update(entry.path for entry in others if not entry.is_symlink())
        else:
            self.show_each(needed)
        # A package needs its data files, but not the secrets and the history of a project.
        packages = {entry.name for entry in needed}
        for inner in Scanner(path).scan().matches if packages else ():
            name, is_inside = os.path.basename(inner), inner[len(path) + 1 :].partition("/")[0] in packages
            if is_inside and (name == ".git" or is_dotenv(name)) and not os.path.islink(inner):
                self.found.masked.add(inner)

    def is_library_part(self, variable: str, entry: os.DirEntry[str], endings: tuple[str, ...]) -> bool:
        if entry.name.startswith("."):
            return False
        if not entry.is_dir(follow_symlinks=False):
            return search_paths.is_code(entry.path, endings) or entry.is_symlink()
        code = search_paths.find_code(entry.path, endings)
        on_the_way = (folder for folder in ancestors(code or "/") if within(folder, entry.path))
        if not code or self.is_project(variable, entry.path, on_the_way, *DATA["secret_markers"]):
            return False
        # Marker attack: a run creates `private/a.py`, so that later ones see what the user puts in `private`.
        if self.may_be_planted(code):
            self.pass_over(entry.path, f"a sandbox could have made {code}", variable)
            return False
        return True

    def is_project(self, variable: str, path: str, folders: Iterable[str], *markers: str) -> bool:
        """Whether one of `folders` is the top of a project, and so `path` is passed over."""
        for folder in takewhile(lambda folder: not self.is_shared(folder), folders):
            if any(
                os.access(f"{folder}/{marker}", os.F_OK) for marker in (*DATA["project_markers"], *markers)
            ):
                self.pass_over(path, f"{folder} is a project", variable)
                return True
        return False

    def pass_over(self, path: str, reason: str, variable: str) -> None:
        self.found.passed_over[path] = (
            f"{reason}, so {path} is left out although {variable} leads to it; "
            f"to allow it: --read {shlex.quote(path)}"
        )

    def is_shown(self, real: str) -> bool:
        return self.mounts.is_visible(real) or not self.found.shown.isdisjoint((real, *ancestors(real)))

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

    def show(self, folder: str, layout: Layout, *, users_own: bool = False) -> None:
        """`users_own` says that the folder is no project's, so its parts may be symlinks to other places."""
        if not self.mounts.is_visible(folder) and self.walk(folder, layout, users_own) == "whole":
            self.found.shown.add(folder)

    def _walk(self, folder: str, layout: Layout, users_own: bool) -> _Need:
        """How much of a folder is needed. If it is only some parts, they are added."""
        if layout.whole:
            return "parts" if self.is_shared(folder) else "whole"
        try:
            entries = list(os.scandir(folder))
        except OSError:
            return "parts"
        is_bin, users_own = layout is LAYOUTS["bin"], users_own and layout is not LAYOUTS["version"]
        needed, split, others = [], [], []
        for entry in entries:
            part = (WHOLE if entry.name[0] != "." else None) if is_bin else layout.of(entry)
            if part and entry.is_dir(follow_symlinks=False):
                need = self.walk(entry.path, part, users_own)
                needed += [entry] if need == "whole" else []
                split += [entry.path] if need == "parts" else []
            elif part and (part.whole or entry.is_symlink()):
                needed.append(entry)
                if not is_bin and entry.is_symlink():
                    self.add_linked_part(entry, part, users_own)
            elif not _HARMLESS.match(entry.name):
                others.append(entry)
        if not (needed or split or others or is_bin):
            return "nothing"
        # A few masks cost less than a mount for each part. But a masked file is there and cannot be read, which
        # stops some tools, so only the files of a crowded folder are masked.
        is_cheaper = len(needed) > len(split) + len(others) or not (split or others) or layout.masks
        is_crowded = sum(entry.is_file() for entry in needed) > _MAX_FILE_MOUNTS or layout.masks
        # The folder above a `bin` may be a project, which a run could crowd on purpose.
        can_mask = not others or (is_crowded and "bin" not in layout.names)
        if not layout.is_open and is_cheaper and can_mask and not self.is_shared(folder):
            self.found.masked.update(split, (entry.path for entry in others if not entry.is_symlink()))
            return "whole"
        self.show_each(needed)
        return "parts"

    def show_each(self, entries: Iterable[os.DirEntry[str]]) -> None:
        for entry in entries:
            if entry.is_symlink():
                self.found.links[entry.path] = _target(entry.path)
            else:
                self.found.shown.add(entry.path)

    def add_linked_part(self, entry: os.DirEntry[str], part: Layout, users_own: bool) -> None:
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
            elif renamed and os.path.isfile(resolved.real):
                self.found.passed_over[resolved.real] = (
                    f"{entry.path} is a symlink to a file of another name, so it is left out; "
                    f"to allow it: --read {shlex.quote(resolved.real)}"
                )


def _existing(names: Iterable[str]) -> list[Trace]:
    return [trace(name) for name in dict.fromkeys(names) if os.path.isabs(name) and os.path.isdir(name)]


def _has_only_harmless_settings(path: str) -> bool:
    try:
        lines = read_small(path, 4096).decode("latin-1").splitlines()
    except PolicyError:
        return False
    return all(_HARMLESS_LINE.fullmatch(line.strip()) for line in lines)


def _target(link: str) -> str:
    """A running sandbox may have removed the link."""
    try:
        return os.readlink(link)
    except OSError:
        return "."


def _script_start(path: str) -> str:
    """The start of a script, without its `#!` line."""
    with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
        first, _, rest = (file.read(8192) or b"").partition(b"\n")
        return rest.decode("latin-1") if first.startswith(b"#!") else ""
    return ""
