"""The paths and symlinks that are flagged because the host would run or trust them."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sandbox.filesystem.globs import PathGlob
from sandbox.filesystem.protected import protected_paths, take_inventory
from sandbox.filesystem.scan import Scanner
from sandbox.filesystem.sensitive import AUTORUN_NAMES, AUTORUN_REASON
from sandbox.policy.taint import Taint
from sandbox.review.entries import Change, Entry, is_a
from sandbox.review.safe_fs import NoFollowTree, fold
from sandbox.review.search_path import SearchPath
from sandbox.util.pathnames import Inherited, folders_above, trace, within

_AUTORUN_REASONS = dict.fromkeys(AUTORUN_NAMES, AUTORUN_REASON)
# These are not flagged inside installed packages, which often ship them and where nothing reads them.
_PROJECT_REASONS = {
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
_PROJECT_PARENTS = {name.partition("/")[0] for name in _PROJECT_REASONS if "/" in name}
_PACKAGE_FOLDERS = frozenset({"node_modules", "site-packages"})
_MAX_HOPS = 40  # Symlinks to follow, as in Linux.


class Flag(NamedTuple):
    """Why a change is held back from `apply`."""

    path: str  # What the user must name to apply it: the changed path, or a folder above it.
    reason: str
    refused: bool = False  # It is never applied, even if named.


class _Walk(NamedTuple):
    """What is known of a path, from the names above it and its own."""

    flag: Flag | None = None
    name: str = ""
    in_package: bool = False


class RiskyPaths:
    """Checks paths against the built-in names, and against what is protected in this workspace."""

    def __init__(
        self,
        host: NoFollowTree,
        roots: list[str],
        changes: Mapping[str, Change],
        search_path: Iterable[str] = (),
        protect: Iterable[str] = (),
    ) -> None:
        self._host, self._roots, self._changes = host, roots, changes
        inventory = take_inventory(roots, [Scanner(root).scan() for root in roots])
        taint = Taint(roots)
        self._protected = dict.fromkeys(map(fold, taint.guard_links), "a guard depends on this symlink")
        for path, reason in protected_paths(inventory, taint, os.environ).items():
            self._protected |= {
                fold(step): reason for step in trace(path).steps if step not in roots and host.contains(step)
            }
        self._globs = {f"it is protected by {pattern}": PathGlob(pattern, roots[0]) for pattern in protect}
        self._protected |= {
            fold(os.path.realpath(glob.literal)): reason for reason, glob in self._globs.items()
        }
        self._above_protected = folders_above(self._protected)
        self._search_path = SearchPath([*search_path, *os.get_exec_path()], roots[0], changes)
        self._committed_links = defaultdict[str, set[str]](set)
        self._walk = Inherited(_Walk(), self._step)

    def check(self, path: str, entry: Entry | None) -> Flag | None:
        """Check a path that would hold `entry`."""
        is_link = is_a("link", entry)
        flag = self.check_path(path, is_link)
        if not flag and entry and entry.kind != "folder" and self._search_path.finds(path):
            # A merge keeps the mode that the user's file has now.
            modes = [each.mode for each in (entry, self._host.entry(path)) if each and each.kind == "file"]
            if is_link or any(mode & 0o111 for mode in modes):
                return Flag(path, "your PATH leads to it, so your shell would run it")
        return flag or (self.check_symlink(path, entry.value) if entry and is_link else None)

    def add_links(self, links: Iterable[tuple[str, str]]) -> None:
        """Follow these symlinks too, which a checkout would make."""
        for path, target in links:
            self._committed_links[path].add(target)

    def check_path(self, path: str, is_link: bool = False) -> Flag | None:
        flag, name, _ = self._walk(path)
        if not flag and is_link and (name in _PROJECT_PARENTS or fold(path) in self._above_protected):
            return Flag(path, "this symlink decides where trusted files are found")
        return flag

    def _step(self, above: _Walk, path: str) -> _Walk:
        if path in self._roots or not self._host.contains(path):
            return _Walk()
        name = fold(spelling := path.rpartition("/")[2])
        reason = _AUTORUN_REASONS.get(name) or self._protected.get(fold(path))
        reason = reason or next((why for why, glob in self._globs.items() if glob.matches(path)), None)
        if not above.in_package:
            reason = reason or _PROJECT_REASONS.get(name) or _PROJECT_REASONS.get(f"{above.name}/{name}")
        if name == ".git" and spelling != name:
            reason = "git may take it for .git"
        if name.startswith(".sandbox-") and name.endswith(".draft"):
            return _Walk(Flag(path, "`apply` uses this name for its temporary files", refused=True))
        flag = above.flag or (Flag(path, reason) if reason else None)
        return _Walk(flag, name, above.in_package or name in _PACKAGE_FOLDERS)

    def check_symlink(self, path: str, target: str) -> Flag | None:
        """Flag a symlink that resolves to outside the workspace, or to a risky path in it.

        The user may apply only some of the changes, so every link on the way is followed with both its old
        and its new target.
        """
        workspace, pending, hops = self._roots[0], [(os.path.dirname(path), target)], 0
        while pending:
            current, rest = pending.pop()
            current = "" if rest.startswith("/") else current
            names = [name for name in rest.split("/") if name not in ("", ".")]
            for count, name in enumerate(names, 1):
                current = current.rpartition("/")[0] if name == ".." else f"{current}/{name}"
                if not (within(current, workspace) or within(workspace, current or "/")):
                    break
                for other in self._targets(current):
                    pending.append((current.rpartition("/")[0], "/".join((other, *names[count:]))))
            if not within(current, workspace) or (hops := hops + 1) > _MAX_HOPS:
                return Flag(path, "this symlink leaves the workspace")
            if ".git" in fold(current[len(workspace) :]).split("/") or self.check_path(current):
                return Flag(path, "this symlink leads to a file that the host trusts")
        return None

    def _targets(self, path: str) -> set[str]:
        change = self._changes.get(path)
        entries = (change and change.after, self._host.entry(path) if self._host.contains(path) else None)
        return {
            entry.value for entry in entries if entry and is_a("link", entry)
        } | self._committed_links.get(path, set())
