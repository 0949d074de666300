"""Expand the user's `hide` and `protect` globs. Unlike the scan for built-in names, this has no depth limit."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache, cached_property
from itertools import islice

from sandbox.filesystem.listings import Listings
from sandbox.filesystem.mounts import MAX_MOUNTS, Mounts
from sandbox.policy import anchors, project
from sandbox.util import paths, regex
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import ancestors, topmost_of, within

_WILDCARD = regex.lazy(r"[*?\[{]")
_NOT_PLAIN = regex.lazy(r"[\[{].*[\]}]|\\.|[*?/]", re.DOTALL)
# A character, or a choice such as [kK] or {pem,key}.
_TOKEN = regex.lazy(r"[^\[\]{}\\]|\[\w+\]|\{[\w.-]*(?:,[\w.-]*)+\}")
_SIMPLE = regex.lazy(f"(?:{_TOKEN.pattern})*")
_KERNEL_FOLDERS = ("/proc", "/sys", "/dev")


def split(pattern: str, workspace: str) -> tuple[str, str]:
    """The fixed folder where a pattern starts, and the rest, which is empty for a plain path.

    As in .gitignore, a wildcard with no slash applies at every depth.
    """
    anchor, pattern = anchors.split(pattern)
    start, pattern = anchor or workspace, os.path.expanduser(pattern).rstrip("/") or "/"
    wildcard = _WILDCARD.search(pattern)
    if not wildcard:
        return os.path.join(start, pattern), ""
    cut = pattern.rfind("/", 0, wildcard.start()) + 1
    base, rest = os.path.join(start, pattern[:cut]), pattern[cut:] if "/" in pattern else f"**/{pattern}"
    return base, "" if rest == "**" else rest.removesuffix("/**")


def _clue(glob: str) -> re.Pattern[str]:
    """Text that every match has in its path. Looking for it is far quicker than matching each name."""
    if not _SIMPLE.fullmatch(glob):
        return re.compile(re.escape(max(_NOT_PLAIN.split(glob), key=len)))

    def as_regex(token: re.Match[str]) -> str:
        text = token[0]
        choices = list(text[1:-1]) if text[0] == "[" else text[1:-1].split(",") if text[0] == "{" else [text]
        return f"(?:{'|'.join(map(re.escape, choices))})"

    return re.compile(_TOKEN.sub(as_regex, max(re.split(r"[*?/]", glob), key=len)))


class PathGlob:
    def __init__(self, pattern: str, workspace: str) -> None:
        self.anchor, bare = anchors.split(pattern)
        base, self.rest = split(pattern, workspace)
        # A name such as `[id].txt` matches itself too. It stays a glob, or a run could end `*.pem` by making that file.
        self.literal = os.path.join(self.anchor or workspace, os.path.expanduser(bare)) if self.rest else base
        self.base = os.path.realpath(base) if self.rest else base
        self._prefix = self.base.rstrip("/") + "/"

    @cached_property
    def _match(self) -> Callable[[str], bool]:
        from wcmatch import glob

        return glob.compile(self.rest, flags=glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE).match

    def matches(self, path: str) -> bool:
        """Whether the wildcards match `path` itself."""
        is_below = self.rest and path.startswith(self._prefix) and path != "/"
        return bool(is_below and self._match(path.removeprefix(self._prefix)))

    def topmost_match(self, path: str) -> str | None:
        """The topmost of `path` and the folders above it that the wildcards match."""
        return next(filter(self.matches, reversed((path, *ancestors(path)))), None)

    def search(self, root: str, listings: Callable[[str], Listings], stops: Collection[str]) -> Iterator[str]:
        """The matches at, above and below `root`, without entering `stops`.

        A folder that cannot be searched counts as a match, since it may hold one.
        """
        if match := self.topmost_match(root):
            yield match
            return
        start = root if within(root, self.base) else self.base
        if not within(start, root) or os.path.islink(start) or not os.path.isdir(start):
            return
        has_clue = _clue(self.rest).search
        max_slashes = None if "**" in self.rest else self.rest.count("/")
        tree, pending, cut = listings(root), [start], len(self._prefix)
        while pending:
            folder = pending.pop()
            inside = folder + "/" if folder != "/" else "/"
            if max_slashes is not None and inside.count("/", cut) > max_slashes:
                continue
            try:
                _, _, names, subfolders = tree.of(folder)
            except PermissionError:
                yield folder
                continue
            except (FileNotFoundError, NotADirectoryError):
                continue
            relative = inside[cut:]
            if names and ((any_name := has_clue(relative)) or has_clue(names)):
                likely = (name for name in names.split("/") if any_name or has_clue(name))
                matched = dict.fromkeys(name for name in likely if self._match(relative + name))
                yield from (inside + name for name in matched)
                subfolders = [name for name in subfolders if name not in matched]
            if subfolders:
                pending += [path for name in subfolders if (path := inside + name) not in stops]
        tree.store()


class Search:
    """Finds the matches of globs in what a sandbox with these mounts can see."""

    def __init__(self, mounts: Mounts, workspace: str) -> None:
        self._mounts, self._workspace = mounts, workspace
        self._listings = cache(self._new_listings)

    @cached_property
    def _roots(self) -> list[str]:
        """The topmost paths that the sandbox sees of the host."""
        mounts = self._mounts
        shown = (mount.path for mount in mounts if mount.access == "link" or mounts.is_visible(mount.path))
        return [path for path in shown if not mounts.is_visible(os.path.dirname(path))]

    @cached_property
    def _stops(self) -> set[str]:
        covered = (mount.path for mount in self._mounts if mount.role == "private")
        return {*_KERNEL_FOLDERS, *self._roots, *covered}

    def expand(self, pattern: str, only_in: str | None = None) -> list[str]:
        glob = PathGlob(pattern, self._workspace)
        found = [glob.literal] if os.path.lexists(glob.literal) else []
        if not glob.rest:
            return found
        if "/" not in glob.rest and "**" not in glob.rest:
            roots = [glob.base]  # One folder is cheap, and a symlink there may lead to a visible file.
        elif only_in:
            roots = [only_in]
        else:
            is_shown = self._mounts.is_visible(glob.base)
            visible = (root for root in self._roots if is_shown or within(root, glob.base))
            roots = [*visible, *self._project_of(glob)]
        for root in dict.fromkeys(roots):
            if within(root, glob.base) or within(glob.base, root):
                found += glob.search(root, self._listings, self._stops)
        return list(dict.fromkeys(found))

    def _project_of(self, glob: PathGlob) -> list[str]:
        """The project above that a glob comes from. A match there may be another name of a file in the workspace."""
        above = glob.anchor and within(self._workspace, glob.anchor) and project.can_be_top(glob.anchor)
        return [glob.anchor] if glob.anchor and above else []

    def _new_listings(self, root: str) -> Listings:
        mount = self._mounts.at(root)
        return Listings(root, stored=mount is not None and mount.role in ("system", "toolchain"))

    def check_count(self, hidden: Mapping[str, list[str]], protected: Mapping[str, list[str]]) -> None:
        """Refuse a glob whose matches need too many mounts, before any work is spent on each of them."""
        for matches, needs_mount in (
            (hidden, self._mounts.is_visible),
            (protected, self._mounts.is_writable),
        ):
            for pattern in (pattern for pattern in matches if len(matches[pattern]) > MAX_MOUNTS):
                wider = (*hidden.values(), *matches.values())
                inside = topmost_of(os.path.normpath(path) for found in wider for path in found)
                mounted = (p for p in matches[pattern] if needs_mount(p) and not inside(os.path.dirname(p)))
                if next(islice(mounted, MAX_MOUNTS, None), None):
                    raise PolicyError(
                        f"{pattern} needs more than {MAX_MOUNTS:,} mounts, which is the limit\n"
                        "hide or protect whole folders instead of the files in them"
                    )


def check_hidden(pattern: str, path: str, workspace: str) -> None:
    """Starting inside a folder that a project hides must not show it. Any other glob leaves the workspace visible."""
    anchor, bare = anchors.split(pattern)
    if anchor and within(workspace, path) and within(path, anchor) and not paths.holds_home(path):
        raise PolicyError(
            f"the workspace {workspace} lies in {path}, which the rule {bare} of {anchor} hides\n"
            "start in another folder; to run without that rule: --no-config"
        )


def covers(pattern: str, workspace: str, path: str) -> bool:
    """Whether a glob matches the real path `path` or a folder above it, visible or not."""
    glob = PathGlob(pattern, workspace)
    return within(path, os.path.realpath(glob.literal)) or bool(glob.topmost_match(path))
