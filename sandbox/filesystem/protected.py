"""What must stay read-only or hidden inside a writable folder."""

import os
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

from sandbox.filesystem import git, gitconfig
from sandbox.filesystem.mounts import within
from sandbox.filesystem.scan import ScanResult
from sandbox.filesystem.sensitive import AUTORUN_NAMES, is_dotenv


@dataclass
class Inventory:
    """The sensitive paths under the writable folders at one moment."""

    host_runs: list[str] = field(default_factory=list)
    dot_gits: list[str] = field(default_factory=list)
    git_dirs: list[str] = field(default_factory=list)
    dotenvs: list[str] = field(default_factory=list)
    sockets: list[str] = field(default_factory=list)
    unlisted: list[str] = field(default_factory=list)


def take_inventory(roots: list[str], findings: Iterable[ScanResult]) -> Inventory:
    found = Inventory()
    tops = []
    for each in findings:
        found.unlisted += each.unlisted
        for path in each.named:
            folder, name = os.path.split(path)
            if name == ".git":
                found.dot_gits.append(path)
                tops.append(git.git_dir(path))
            elif name == "HEAD":
                tops.append(folder if git.is_git_dir(folder) else None)
            elif name in AUTORUN_NAMES:
                found.host_runs.append(path)
            elif is_dotenv(name) and os.path.isfile(path):
                found.dotenvs.append(path)
            elif is_socket(path):
                found.sockets.append(path)
    tops += [git.common_dir(top) for top in tops if top]
    for top in dict.fromkeys(tops):
        if top and any(within(top, root) for root in roots):
            found.git_dirs += git.family(top)
    found.git_dirs = list(dict.fromkeys(found.git_dirs))
    # Submodules and worktrees are known to their repository, however deep they lie.
    for directory in found.git_dirs:
        checkout = git.checkout_of(directory) if "/modules/" in directory else None
        dot_git = f"{checkout}/.git" if checkout else git.pointer(f"{directory}/gitdir", "")
        if dot_git and dot_git not in found.dot_gits and any(within(dot_git, root) for root in roots):
            found.dot_gits += [dot_git] if os.path.lexists(dot_git) else []
    return found


def protected_paths(found: Inventory, user_hooks: str | None) -> dict[str, str]:
    """Each path to keep read-only, with the reason. Some may not exist, and some may be symlinks."""
    protected_reasons = dict.fromkeys(found.host_runs, "the host runs or trusts it unasked")
    protected_reasons |= {
        path: "it tells git where the repository is" for path in found.dot_gits if not os.path.isdir(path)
    }
    hook_folders = [f"{directory}/hooks" for directory in found.git_dirs]
    hooks_paths: dict[str, list[str]] = {}
    for directory in found.git_dirs:
        files = [f"{directory}/commondir", f"{directory}/gitdir"]
        for name in git.CONFIGS:
            entries = gitconfig.load(f"{directory}/{name}", seen=files)
            hooks_paths.setdefault(directory, []).extend(v for key, v in entries if key == "core.hookspath")
        protected_reasons |= dict.fromkeys(files, "git's config can name programs that the host runs")
    for dot_git in found.dot_gits:
        if own := git.git_dir(dot_git):
            for value in (user_hooks, *hooks_paths.get(own, ()), *hooks_paths.get(git.common_dir(own), ())):
                if value:
                    folder = os.path.normpath(
                        os.path.join(os.path.dirname(dot_git), os.path.expanduser(value))
                    )
                    # husky's hooks are stubs in `_` that run the scripts beside that folder.
                    hook_folders += [folder, folder[:-2]] if folder.endswith("/.husky/_") else [folder]
    for folder in hook_folders:
        protected_reasons[folder] = "the host runs git's hooks"
        with suppress(OSError), os.scandir(folder) as entries_:
            protected_reasons |= {
                entry.path: protected_reasons[folder] for entry in entries_ if entry.is_symlink()
            }
    return protected_reasons


def is_socket(path: str) -> bool:
    try:
        return stat.S_ISSOCK(os.lstat(path).st_mode)
    except OSError:
        return False


def bound_sockets() -> set[str]:
    """The real paths of the unix sockets that the kernel lists, at any depth."""
    try:
        with open("/proc/net/unix", "rb") as table:
            names = {line[line.index(b" /") + 1 : -1] for line in table if b" /" in line}
    except OSError:
        return set()
    return {real for name in names if is_socket(real := os.path.realpath(os.fsdecode(name)))}


def recent_sockets() -> set[str]:
    """The same as of half a second ago at most, so that many live sandboxes share one look."""
    return _sockets_at(int(time.monotonic() * 2))


@lru_cache(maxsize=1)
def _sockets_at(_: int) -> set[str]:
    return bound_sockets()
