"""Finds a tool's settings files, from the path templates of `package_managers.toml`."""

import os
import sys
from collections.abc import Iterable, Mapping
from fnmatch import filter as matching
from functools import cache
from typing import NamedTuple

from sandbox.filesystem.package_tools import DATA
from sandbox.filesystem.user_settings import SettingsSource
from sandbox.util.pathnames import ancestors, trace

_ABOVE = ("<parents", "<nearest")


class Place(NamedTuple):
    path: str
    # The variable that moved it from its usual place, and whether that names the file and not a folder.
    variable: str = ""
    is_named: bool = False
    # Whether it lies above the workspace, where a cloned project may have put it.
    is_projects: bool = False


class Places:
    """Where tools look, given one set of variables: the host's or the sandbox's."""

    def __init__(self, source: SettingsSource, variables: Mapping[str, str]) -> None:
        self.source, self.variables = source, variables
        # npm takes its variables in any case.
        self._spellings = {name.upper(): name for name in variables if name[:4].lower() == "npm_"}
        self._folders = cache(self._find_folders)

    def existing(self, templates: Iterable[str]) -> list[Place]:
        """From the lowest precedence to the highest. A file that is named twice has the higher."""
        found: dict[str, Place] = {}
        for place in (place for template in templates for place in self._first_existing(template)):
            found.pop(place.path, None)
            found[place.path] = place
        return list(found.values())

    def first(self, template: str) -> str | None:
        """The first alternative that has a value, whether or not its file exists."""
        paths = (folder + ends[0] for start, ends in _parse(template) for folder in self._folders(start))
        return next(paths, None)

    def _first_existing(self, template: str) -> list[Place]:
        """Of <parents> every folder counts, and otherwise only the first that has a file."""
        by_folder: dict[str, list[Place]] = {}
        for start, ends in _parse(template):
            for folder in self._folders(start):
                if paths := [path for end in ends for path in _glob(folder + end)]:
                    name = self._name(start)
                    is_projects = start.startswith(_ABOVE) and folder != self.source.home
                    places = [Place(path, name, bool(name) and ends == ("",), is_projects) for path in paths]
                    if not start.startswith("<parents"):
                        return places
                    by_folder.setdefault(folder, places)
        return [place for folder in sorted(by_folder) for place in by_folder[folder]]

    def _name(self, start: str) -> str:
        """The name of the variable that `start` stands for, if it is set."""
        name = self._spellings.get(start[1:], start[1:])
        return name if start[:1] == "$" and self.variables.get(name) else ""

    def _find_folders(self, start: str) -> list[str]:
        source = self.source
        if start.startswith(_ABOVE):
            above = [folder.rstrip("/") for folder in ancestors(source.workspace)]
            if marker := start[:-1].partition(" with ")[2]:
                return [folder for folder in above if os.access(f"{folder}/{marker}", os.F_OK)]
            return above if start == "<parents>" else [source.workspace, *above]
        if start.startswith("<"):
            return self._installations(start[1:-1])
        if not start.startswith("$"):
            return [source.home if start else ""]
        value = self.variables.get(self._name(start)) or DATA["defaults"].get(start[1:], "")
        paths = (source.home + path[1:] if path[:2] == "~/" else path for path in value.split(":") if path)
        return [os.path.normpath(os.path.join(source.workspace, path)) for path in paths]

    def _installations(self, program: str) -> list[str]:
        """The folder above the program's `bin`: where it really is, and where PATH names it."""
        for folder in self.variables.get("PATH", "").split(":"):
            if folder[:1] == "/" and os.access(path := f"{folder}/{program}", os.X_OK):
                resolved = trace(path)
                # Symlink attack: a run links `node` elsewhere, so that the real one's settings are passed over.
                if not any(map(self.source.taint.is_current, resolved.steps)):
                    return list(dict.fromkeys(each.rsplit("/", 2)[0] for each in (resolved.real, path)))
        return []


@cache
def _parse(template: str) -> list[tuple[str, tuple[str, ...]]]:
    """Each alternative, as its start and the ends that its braces stand for."""
    alternatives = []
    for text in template.split(" | "):
        start, slash, rest = text.partition("/")
        before, _, choices = rest.removesuffix("}").partition("{")
        if sys.platform == "darwin" or not rest.startswith("Library/"):
            alternatives.append((start, tuple(slash + before + choice for choice in choices.split(","))))
    return alternatives


def _glob(path: str) -> list[str]:
    if "*" not in path:
        return [path] if os.access(path, os.R_OK) else []
    folder, _, name = path.rpartition("/")
    names = os.listdir(folder) if os.access(f"{folder}/.", os.R_OK) else []
    return [f"{folder}/{each}" for each in sorted(matching(names, name))]
