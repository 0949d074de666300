"""Find what must stay read-only or hidden inside a sandbox-writable folder.

A sandbox escapes if it can write a file that the host later runs: a git hook, a git config that names a
program, an editor's task file. It also escapes through a unix socket of the host, such as Docker's.
"""

import os
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

from sandbox.filesystem import git, gitconfig
from sandbox.filesystem.scan import ScanResult
from sandbox.filesystem.sensitive import AUTORUN_NAMES, AUTORUN_REASON, is_dotenv
from sandbox.util.pathnames import within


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


def take_inventory(roots: list[str], scans: Iterable[ScanResult]) -> Inventory:
    """Sort the scans' matches by kind, and follow git's pointers as far as they stay within `roots`."""

    def in_roots(path: str) -> bool:
        return any(within(path, root) for root in roots)

    inventory = Inventory()
    repositories = []
    for scan in scans:
        inventory.unreadable += scan.unreadable
        for path in scan.matches:
            folder, name = os.path.split(path)
            if name == ".git":
                inventory.dot_gits.append(path)
                repositories.append(git.git_dir(path))
            elif name == "HEAD":
                repositories.append(folder if git.is_git_dir(folder) else None)
            elif name in AUTORUN_NAMES:
                inventory.autoruns.append(path)
            elif is_dotenv(name) and os.path.isfile(path):
                inventory.dotenvs.append(path)
            elif is_socket(path):
                inventory.sockets.append(path)
    repositories += [git.common_dir(repository) for repository in repositories if repository]
    for repository in dict.fromkeys(repositories):
        if repository and in_roots(repository):
            inventory.git_dirs += git.walk_git_dirs(repository)
    inventory.git_dirs = list(dict.fromkeys(inventory.git_dirs))
    # A repository records where its submodules and worktrees are, which may be deeper than the scan goes.
    for git_dir in inventory.git_dirs:
        checkout = git.checkout_of(git_dir) if "/modules/" in git_dir else None
        dot_git = f"{checkout}/.git" if checkout else git.read_pointer(f"{git_dir}/gitdir", "")
        if dot_git and dot_git not in inventory.dot_gits and in_roots(dot_git) and os.path.lexists(dot_git):
            inventory.dot_gits.append(dot_git)
    return inventory


def protected_paths(inventory: Inventory, user_hooks_path: str | None) -> dict[str, str]:
    """Each path to keep read-only, with the reason. Some may not exist, and some may be symlinks.

    `user_hooks_path` is `core.hooksPath` from the user's global git config.
    """
    reasons = dict.fromkeys(inventory.autoruns, AUTORUN_REASON)
    pointer_files = [path for path in inventory.dot_gits if not os.path.isdir(path)]
    reasons |= dict.fromkeys(pointer_files, "it tells git where the repository is")

    hooks_paths: dict[str, list[str]] = {}
    for git_dir in inventory.git_dirs:
        # `commondir` and `gitdir` redirect git to another folder. `load` adds each config and its includes.
        files = [f"{git_dir}/commondir", f"{git_dir}/gitdir"]
        for name in git.CONFIGS:
            entries = gitconfig.load(f"{git_dir}/{name}", seen=files)
            hooks_paths.setdefault(git_dir, []).extend(v for key, v in entries if key == "core.hookspath")
        reasons |= dict.fromkeys(files, "git's config can name programs that the host runs")

    hook_folders = [f"{git_dir}/hooks" for git_dir in inventory.git_dirs]
    for dot_git in inventory.dot_gits:
        if own_dir := git.git_dir(dot_git):
            configured = (*hooks_paths.get(own_dir, ()), *hooks_paths.get(git.common_dir(own_dir), ()))
            for hooks_path in filter(None, (user_hooks_path, *configured)):
                hook_folders += _hook_folders(os.path.dirname(dot_git), hooks_path)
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


@lru_cache(maxsize=1)
def _cached_sockets(_tick: int) -> set[str]:
    return bound_sockets()
