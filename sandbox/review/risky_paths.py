"""Which paths and symlinks the host would run or trust."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from sandbox.filesystem import gitconfig
from sandbox.filesystem.links import trace
from sandbox.filesystem.mounts import ancestors, within
from sandbox.filesystem.protected import protected_paths, take_inventory
from sandbox.filesystem.scan import Scanner
from sandbox.filesystem.sensitive import AUTORUN_NAMES
from sandbox.review.entries import Change, is_a
from sandbox.review.safe_fs import NoFollowTree
from sandbox.util import paths

_NAMES = dict.fromkeys(AUTORUN_NAMES, "the host runs or trusts it unasked")
# These count only in the user's own code. Packages ship them by the hundred, and there nothing reads them.
_PROJECT_NAMES = {
    **dict.fromkeys(
        (
            *(".github/workflows", ".github/actions", ".gitea/workflows", ".forgejo/workflows", ".circleci"),
            *(".gitlab-ci.yml", ".buildkite", ".travis.yml", ".drone.yml", ".woodpecker", ".woodpecker.yml"),
            *("jenkinsfile", "azure-pipelines.yml", "bitbucket-pipelines.yml"),
        ),
        "CI runs it, with the project's secrets",
    ),
    **dict.fromkeys(
        (
            ".husky",
            ".githooks",
            ".pre-commit-config.yaml",
            "lefthook.yml",
            ".lefthook.yml",
            "lefthook-local.yml",
        ),
        "git's hooks run it",
    ),
    ".gitmodules": "it tells git what to fetch",
    ".gitattributes": "it picks git's filters, and can hide a diff",
    ".lfsconfig": "it tells git where to send files",
}
_FOLDERS_ABOVE = {name.partition("/")[0] for name in _PROJECT_NAMES if "/" in name}
_PACKAGES = frozenset({"node_modules", "site-packages"})
_UNSEEN = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")  # HFS+ ignores them in a name.


class Flag(NamedTuple):
    top: str  # The path to name in order to let it through.
    why: str
    final: bool = False  # It is never applied.


def fold(name: str) -> str:
    """A name as the least exact of file systems compares it."""
    return name.lower() if name.isascii() else _UNSEEN.sub("", name).casefold()


class Dangers:
    def __init__(self, host: NoFollowTree, roots: list[str], changes: Mapping[str, Change]) -> None:
        self._host, self._roots, self._changes = host, roots, changes
        inventory = take_inventory(roots, [Scanner(root).look() for root in roots])
        settings = gitconfig.user_settings(os.environ, str(paths.home()), roots[0])
        self._guarded: dict[str, str] = {}
        for path, why in protected_paths(inventory, settings.get("core.hookspath")).items():
            found = trace(path)
            steps = (found.real, *(link for link, _ in found.links))
            self._guarded |= {fold(step): why for step in steps if step not in roots and host.has(step)}
        self._above_guarded = {folder for path in self._guarded for folder in ancestors(path)}

    def of_path(self, path: str, is_link: bool = False) -> Flag | None:
        root = max((root for root in self._roots if within(path, root)), key=len, default="")
        names = path[len(root) + 1 :].split("/")
        folded, place, previous, packaged = [fold(name) for name in names], fold(root), "", False
        for count, name in enumerate(folded, 1):
            place = f"{place}/{name}"
            why = _NAMES.get(name) or self._guarded.get(place)
            if not packaged:
                why = why or _PROJECT_NAMES.get(name) or _PROJECT_NAMES.get(f"{previous}/{name}")
            if name == ".git" and names[count - 1] != name:
                why = "git may take it for .git"
            if why:
                return Flag("/".join((root, *names[:count])), why)
            previous, packaged = name, packaged or name in _PACKAGES
        if is_link and (previous in _FOLDERS_ABOVE or place in self._above_guarded):
            return Flag(path, "this symlink decides where trusted files are found")
        return None

    def of_link(self, path: str, target: str) -> Flag | None:
        """Only some changes may be applied, so a link must be safe among the old links and the new."""
        workspace, pending, seen = self._roots[0], [(os.path.dirname(path), target)], 0
        while pending:
            place, rest = pending.pop()
            place = "" if rest.startswith("/") else place
            names = [name for name in rest.split("/") if name not in ("", ".")]
            for count, name in enumerate(names, 1):
                place = place.rpartition("/")[0] if name == ".." else f"{place}/{name}"
                if not (within(place, workspace) or within(workspace, place or "/")):
                    break
                for other in self._targets(place):
                    pending.append((place.rpartition("/")[0], "/".join((other, *names[count:]))))
            if not within(place, workspace) or (seen := seen + 1) > 40:
                return Flag(path, "this symlink leaves the workspace")
            if ".git" in fold(place[len(workspace) :]).split("/") or self.of_path(place):
                return Flag(path, "this symlink leads to a file that the host trusts")
        return None

    def _targets(self, path: str) -> set[str]:
        change = self._changes.get(path)
        entries = (change and change.after, self._host.entry(path) if self._host.has(path) else None)
        return {entry.value for entry in entries if entry and is_a("link", entry)}
