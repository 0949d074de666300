"""Find what must stay read-only or hidden inside a sandbox-writable folder.

A sandbox escapes if it can write a file that the host later runs: a git hook, a git config that names a
program, an editor's task file. It also escapes through a unix socket of the host, such as Docker's.
"""

import os
import stat
import time
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

from sandbox.filesystem import git, gitconfig, installation
from sandbox.filesystem.gitindex import GitIndex
from sandbox.filesystem.scan import ScanResult
from sandbox.filesystem.sensitive import AUTORUN_NAMES, AUTORUN_REASON, is_dotenv
from sandbox.policy.layers import user_file
from sandbox.policy.taint import Taint
from sandbox.util import paths
from sandbox.util.pathnames import ancestors, tracer, within_any

_CONFIG_REASON = "it decides the policy of later runs"
_GIT_CONFIG_REASON = "git's config can name programs that the host runs"


@dataclass
class Inventory:
    """The sensitive paths under the scanned folders at one moment, by kind."""

    # Paths with one of the AUTORUN_NAMES.
    autoruns: list[str] = field(default_factory=list)
    # Entries named `.git`: folders, and the files or symlinks that point to one.
    dot_gits: list[str] = field(default_factory=list)
    # Folders of git metadata, including those of bare repositories, linked worktrees and submodules.
    git_dirs: list[str] = field(default_factory=list)
    dotenvs: list[str] = field(default_factory=list)
    sockets: list[str] = field(default_factory=list)
    # Folders that the scan had no permission to list.
    unreadable: list[str] = field(default_factory=list)
    # The `.git` of each checkout above a root, and of those that it names. Their hooks and metadata may lie in a root.
    outer_dot_gits: list[str] = field(default_factory=list)
    # Indexes that could not be read, and so may name repositories that are not listed here.
    unread_indexes: list[str] = field(default_factory=list)


def take_inventory(roots: list[str], scans: Iterable[ScanResult]) -> Inventory:
    """Sort the scans' matches by kind, and follow git's pointers as far as they stay within `roots`."""
    inventory = Inventory()
    repositories = _RepositoryFinder(roots, inventory)
    for scan in scans:
        inventory.unreadable += scan.unreadable
        for path in scan.matches:
            folder, name = os.path.split(path)
            if name == ".git":
                repositories.dot_gits.append(path)
            elif name == "HEAD":
                repositories.git_dirs += [folder] if git.is_git_dir(folder) else []
            elif name in AUTORUN_NAMES:
                inventory.autoruns.append(path)
            elif is_dotenv(name) and (os.path.isfile(path) or os.path.islink(path)):
                inventory.dotenvs.append(path)
            elif is_socket(path):
                inventory.sockets.append(path)
    repositories.follow()
    inventory.autoruns = list(dict.fromkeys(inventory.autoruns))
    return inventory


class _RepositoryFinder:
    """A repository names its worktrees, its submodules and, in its index, others. Those may be at any depth."""

    def __init__(self, roots: list[str], inventory: Inventory) -> None:
        self.roots, self.inventory = roots, inventory
        # What is still to be followed.
        self.dot_gits, self.git_dirs = deque[str](), deque[str]()
        self.seen = set[object]()
        self.trace = tracer()

    def follow(self) -> None:
        self.scanned = set(self.dot_gits)
        above = (
            checkout for root in self.roots for checkout in git.enclosing_checkouts(os.path.dirname(root))
        )
        self.dot_gits += (f"{checkout}/.git" for checkout in above if not self.in_roots(checkout))
        while self.dot_gits or self.git_dirs:
            if self.dot_gits:
                self.add_dot_git(self.dot_gits.popleft())
            elif self.is_new(directory := self.git_dirs.popleft(), "walked"):
                self.git_dirs.append(git.common_dir(directory))
                for git_dir in git.walk_git_dirs(directory) if self.in_roots(directory) else ():
                    self.add_git_dir(git_dir)

    def add_dot_git(self, dot_git: str) -> None:
        if self.is_new(dot_git, ".git"):
            is_outer = not self.in_roots(dot_git) and dot_git not in self.scanned
            (self.inventory.outer_dot_gits if is_outer else self.inventory.dot_gits).append(dot_git)
            if git_dir := git.git_dir(dot_git, lambda path: self.trace(path).real):
                self.git_dirs.append(git_dir)
                self.read_index(git_dir, os.path.dirname(dot_git))

    def add_git_dir(self, git_dir: str) -> None:
        if self.is_new(git_dir, "git folder"):
            self.inventory.git_dirs.append(git_dir)
            owner = git.read_pointer(f"{git_dir}/gitdir", "") or git_dir
            usual = os.path.dirname(owner) if owner.endswith("/.git") else None
            for checkout in filter(None, (usual, git.checkout_of(git_dir))):
                self.dot_gits += self.existing([f"{checkout}/.git"])
                self.read_index(git_dir, checkout)

    def read_index(self, git_dir: str, checkout: str) -> None:
        if self.is_new(git_dir, f"index for {checkout}"):
            index = GitIndex(git_dir)
            self.dot_gits += self.existing(f"{checkout}/{name}/.git" for name in index.summary.gitlinks)
            # Git expands a sparse entry whose folder exists, and its tree may name a repository anywhere in it.
            for folder in self.existing(f"{checkout}/{name.rstrip('/')}" for name in index.summary.folders):
                self.dot_gits += self.existing(f"{inner}/.git" for inner, _, _ in os.walk(folder))
            configs = self.existing(f"{checkout}/{name}" for name in index.summary.configs)
            self.inventory.autoruns += filter(self.in_roots, configs)
            self.inventory.unread_indexes += (
                [index.path] if self.in_roots(git_dir) and not index.summary.readable else []
            )

    def in_roots(self, path: str) -> bool:
        return within_any(path, self.roots)

    def is_new(self, path: str, kind: str) -> bool:
        count = len(self.seen)
        self.seen.add((path, kind))
        return len(self.seen) > count

    def existing(self, paths: Iterable[str]) -> list[str]:
        """Those of `paths` that exist, with the symlinks above each resolved."""
        found = map(os.path.split, filter(os.path.lexists, paths))
        return [f"{self.trace(folder).real.rstrip('/')}/{name}" for folder, name in found]


def protected_paths(inventory: Inventory, taint: Taint, environ: Mapping[str, str]) -> dict[str, str]:
    """Each path to keep read-only, with the reason. Some may not exist, and some may be symlinks."""
    reasons = dict.fromkeys(inventory.autoruns, AUTORUN_REASON)
    # A config in a protected folder such as `.claude` needs no mount of its own.
    configs = filter(
        os.path.exists,
        (
            str(user_file()),
            *(path for (kind, path), value in taint.guards.items() if kind == "config" and value),
        ),
    )
    reasons |= {
        path: _CONFIG_REASON for path in configs if reasons.keys().isdisjoint((path, *ancestors(path)))
    }
    reasons |= dict.fromkeys(installation.build_inputs(), "installing this program would run or obey it")
    pointer_files = [path for path in inventory.dot_gits if not os.path.isdir(path)]
    reasons |= dict.fromkeys(pointer_files, "it tells git where the repository is")

    user_files: list[str] = []
    user_entries = gitconfig.user_entries(environ, str(paths.home()), None, user_files)
    user_hooks_paths = [value for key, value in user_entries if key == "core.hookspath"]
    reasons |= dict.fromkeys(filter(os.path.isabs, user_files), _GIT_CONFIG_REASON)
    outer = [found for dot_git in inventory.outer_dot_gits if (found := git.git_dir(dot_git))]
    git_dirs = list(dict.fromkeys((*inventory.git_dirs, *outer, *map(git.common_dir, outer))))
    hooks_paths: dict[str, list[str]] = {}
    for git_dir in git_dirs:
        # `commondir` and `gitdir` redirect git to another folder. `load` adds each config and its includes.
        files = [f"{git_dir}/commondir", f"{git_dir}/gitdir"]
        for name in git.CONFIGS:
            entries = gitconfig.load(f"{git_dir}/{name}", seen=files)
            hooks_paths.setdefault(git_dir, []).extend(v for key, v in entries if key == "core.hookspath")
        reasons |= dict.fromkeys(files, _GIT_CONFIG_REASON)

    hook_folders = [f"{git_dir}/hooks" for git_dir in git_dirs]
    is_configured = bool(user_hooks_paths) or any(hooks_paths.values())
    for dot_git in (*inventory.dot_gits, *inventory.outer_dot_gits):
        if is_configured and (own_dir := git.git_dir(dot_git)):
            configured = (*hooks_paths.get(own_dir, ()), *hooks_paths.get(git.common_dir(own_dir), ()))
            for hooks_path in filter(None, (*user_hooks_paths, *configured)):
                hook_folders += _hook_folders(os.path.dirname(dot_git), hooks_path)
    hook_folders += filter(os.path.isabs, map(os.path.expanduser, user_hooks_paths))
    for folder in hook_folders:
        reasons[folder] = "the host runs git's hooks"
        # A hook may be a symlink to a script elsewhere in the workspace, which must be protected too.
        with suppress(OSError), os.scandir(folder) as hooks:
            reasons |= {hook.path: reasons[folder] for hook in hooks if hook.is_symlink()}
    return reasons


def _hook_folders(checkout: str, hooks_path: str) -> list[str]:
    folder = os.path.normpath(os.path.join(checkout, os.path.expanduser(hooks_path)))
    # husky's hooks are stubs in `.husky/_` that run the scripts in `.husky`.
    return [folder, os.path.dirname(folder)] if folder.endswith("/.husky/_") else [folder]


def is_socket(path: str) -> bool:
    try:
        return stat.S_ISSOCK(os.lstat(path).st_mode)
    except OSError:
        return False


def bound_sockets() -> set[str]:
    """The real paths of the unix sockets in /proc/net/unix, which finds those deeper than the scan goes."""
    try:
        with open("/proc/net/unix", "rb") as table:
            names = {line[line.index(b" /") + 1 : -1] for line in table if b" /" in line}
    except OSError:
        return set()
    return {real for name in names if is_socket(real := os.path.realpath(os.fsdecode(name)))}


def recent_sockets() -> set[str]:
    """`bound_sockets`, cached for up to half a second so that many running sandboxes share one read."""
    return _cached_sockets(int(time.monotonic() * 2))


def forget_sockets() -> None:
    _cached_sockets.cache_clear()


@lru_cache(maxsize=1)
def _cached_sockets(_tick: int) -> set[str]:
    return bound_sockets()
