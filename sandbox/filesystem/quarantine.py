"""The quarantine scan: after a run, move away new git metadata that could make the host's git run a program.

A read-only mount can protect only a path that exists. A sandbox can still create a repository with hooks,
or add a `commondir` file to an existing one. Such files are moved to the state folder. Other new files that
the host may run, such as `.envrc`, are only reported. A symlink that a guard depends on is put back.
"""

import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from sandbox.filesystem import git, git_authorship, gitconfig, leftovers, repo_config
from sandbox.filesystem.plan import MountPlan
from sandbox.filesystem.protected import Inventory, take_inventory
from sandbox.filesystem.scan import MAX_DEPTH, Scanner
from sandbox.policy.taint import Taint, ctime, remember_restoration
from sandbox.util import paths
from sandbox.util.pathnames import ancestors, link_target, trace, within_any

# Each pass unlocks one more level of folders, in the tree or in a git folder.
_MAX_UNLOCK_PASSES = 2 * MAX_DEPTH + 8


@dataclass
class Baseline:
    """The sensitive paths at the start of a run. It is plain data, so the cleanup watchdog can be sent it."""

    # The host folders that the sandbox can write.
    roots: list[str]
    # The paths that the user named with --write, which are left alone.
    unprotected: list[str]
    # Each sensitive path that existed, with its target if it was a symlink.
    present: dict[str, str | None]
    # Protected paths that do not exist, such as a hook folder or the target of a symlink.
    absent: list[str]
    # The symlinks to put back, each with its target and its ctime.
    links: dict[str, tuple[str, int]]

    @classmethod
    def empty(cls, roots: Iterable[str] = ()) -> "Baseline":
        """For folders in which all is new. With none, the scan checks only what was rescued."""
        return cls(list(roots), [], {}, [], {})


@dataclass
class QuarantineResult:
    # Each path that was moved, and where it went.
    quarantined: dict[str, str] = field(default_factory=dict)
    # New paths with one of the AUTORUN_NAMES, and new dotenv links, which are left in place and reported.
    reported: list[str] = field(default_factory=list)
    # Dangerous paths that could not be moved, or not be checked.
    stuck: list[str] = field(default_factory=list)
    # Symlinks that the run had removed or changed: whether each was put back.
    restored: dict[str, bool] = field(default_factory=dict)
    new_git_dirs: list[str] = field(default_factory=list)


def baseline(plan: MountPlan) -> Baseline:
    """Record which sensitive paths exist before the sandbox starts."""
    inventory, roots = plan.inventory, plan.roots
    traces = map(plan.trace, plan.protected_reasons)
    protected = [step for resolved in traces for step in resolved.steps if within_any(step, roots)]
    containers = [f"{git_dir}/{name}" for git_dir in inventory.git_dirs for name in ("modules", "worktrees")]
    metadata = [*inventory.dot_gits, *inventory.git_dirs, *containers]
    candidates = [*protected, *metadata, *inventory.dotenvs, *inventory.unread_indexes]
    present = dict(_present(dict.fromkeys(candidates)))
    links = {path: target for path in metadata if (target := present.get(path))} | dict(plan.guard_links)
    absent = [path for path in dict.fromkeys(protected) if path not in present]
    dated = {link: (target, ctime(link)) for link, target in links.items() if within_any(link, roots)}
    return Baseline(roots, list(plan.unprotected), present, absent, dated)


def quarantine_new_metadata(
    before: Baseline, run: str, scanners: Iterable[Scanner] | None = None
) -> QuarantineResult:
    """Scan and quarantine. Every process in the sandbox must be dead, or one could race the checks (TOCTOU)."""
    scanners = list(scanners or map(Scanner, before.roots))
    rescued = os.path.realpath(leftovers.rescue_folder(run))
    if os.path.isdir(rescued):  # The user may run git there too.
        before = replace(before, roots=[*before.roots, rescued])
        scanners += map(Scanner, leftovers.folders_with_git_data(rescued))
    return _QuarantineScan(before, run).run(scanners)


def unchecked(before: Baseline, scanners: Iterable[Scanner]) -> list[str]:
    """The new paths that the scan would have to check. This changes nothing, so the sandbox may be running."""
    inventory = take_inventory(before.roots, [scanner.scan() for scanner in scanners])
    found = dict.fromkeys((*inventory.dot_gits, *inventory.git_dirs, *inventory.autoruns, *before.absent))
    return list(filter(_QuarantineScan(before, "").is_new, found))


class _QuarantineScan:
    def __init__(self, before: Baseline, run: str) -> None:
        self.before, self.result = before, QuarantineResult()
        self.store = paths.state() / "quarantine" / run

    def run(self, scanners: list[Scanner]) -> QuarantineResult:
        for link, (target, old) in self.before.links.items():
            if ctime(link) != old:
                self.attempt(link, self.restore, link, target)
        inventory = self.unlock_and_scan(scanners)
        # A new `.git` that points outside the roots leads git to metadata that is not checked here.
        for dot_git in inventory.dot_gits:
            git_dir = git.git_dir(dot_git)
            if self.is_new(dot_git) and git_dir and not self.in_roots(git_dir):
                self.quarantine(dot_git)
        for git_dir in inventory.git_dirs:
            self.attempt(git_dir, self.check_git_dir, git_dir)
        # A `core.hooksPath` folder or an included config file that the run created, or redirected by a symlink.
        for path in self.before.absent:
            if os.path.dirname(path) not in inventory.git_dirs and self.is_new(first := trace(path).steps[0]):
                self.quarantine(first)
        # The secrets that the user later writes to such a dotenv file would go to another name too.
        dotenv_links = [path for path in inventory.dotenvs if self.is_new(path) and _has_other_name(path)]
        self.result.reported += [*filter(self.is_new, inventory.autoruns), *dotenv_links]
        self.result.stuck += filter(self.is_new, inventory.unread_indexes)
        self.result.new_git_dirs += filter(self.is_new, inventory.git_dirs)
        return self.result

    def attempt(self, path: str, check: Callable[..., None], *arguments: str) -> None:
        """An input that makes one check raise must not spare the sandbox the others."""
        try:
            check(*arguments)
        except Exception:
            self.result.stuck.append(path)

    def restore(self, link: str, target: str) -> None:
        # With `sandbox trust`, the user may have accepted another target meanwhile, or none.
        expected = Taint().expected_target(link)
        if not (target := target if expected is None else expected):
            return
        was_changed = link_target(link) != target
        with suppress(OSError):
            for parent in reversed(list(filter(self.in_roots, ancestors(link)))):
                # Symlink attack: a parent that is now a link must not lead the host to another folder.
                if os.path.islink(parent):
                    raise NotADirectoryError
                _unlock(parent)
            if link_target(link) != target:
                if os.path.lexists(link):
                    self.quarantine(link)
                os.symlink(target, link)
        if not (is_back := remember_restoration(link, target)) or was_changed:
            self.result.restored[link] = is_back

    def unlock_and_scan(self, scanners: list[Scanner]) -> Inventory:
        """A sandbox could hide a repository from the scan with `chmod 0`, so unlock folders and scan again."""
        for _ in range(_MAX_UNLOCK_PASSES):
            inventory = take_inventory(self.before.roots, [scanner.scan() for scanner in scanners])
            parts = ("", "/hooks", "/modules", "/worktrees")
            git_folders = [git_dir + part for git_dir in inventory.git_dirs for part in parts]
            unlocked = [folder for folder in (*inventory.unreadable, *git_folders) if _unlock(folder)]
            if not unlocked:
                break
        return inventory

    def check_git_dir(self, git_dir: str) -> None:
        # The scan does not follow symlinks here, but git does.
        for path in (git_dir, f"{git_dir}/modules", f"{git_dir}/worktrees"):
            if os.path.islink(path) and self.is_new(path):
                self.quarantine(path)
        if os.path.islink(git_dir):
            return
        # `commondir` makes git take config and hooks from elsewhere. Only a linked worktree needs one.
        commondir = f"{git_dir}/commondir"
        if self.is_new(commondir) and f"{git.common_dir(git_dir)}/worktrees" != os.path.dirname(git_dir):
            self.quarantine(commondir)
        hooks = f"{git_dir}/hooks"
        if self.is_new(hooks):
            if os.path.islink(hooks):
                self.quarantine(hooks)
            elif os.path.isdir(hooks):
                for name in os.listdir(hooks):
                    if not name.endswith(".sample"):
                        self.quarantine(f"{hooks}/{name}")
        for name in git.CONFIGS:
            if self.is_new(f"{git_dir}/{name}"):
                self.check_config(git_dir, f"{git_dir}/{name}")
        configs = (f"{git_dir}/{name}" for name in git.CONFIGS)
        git_authorship.note(
            (c for c in configs if c in self.before.unprotected or self.is_new(c)), by_run=True
        )

    def check_config(self, git_dir: str, path: str) -> None:
        """Unless a new config is plainly harmless, replace it with a copy that has only its harmless settings."""
        self.replace_copied_link(path)
        text = gitconfig.read_text(path)
        entries, fully_parsed = gitconfig.parse(text)
        harmless = [entry for entry in entries if git.is_harmless(*entry, git_dir, self.before.roots)]
        if path.endswith(".worktree"):
            allowed = repo_config.harmless_for_worktree(harmless, git_dir)
            # A new submodule's own working tree moves here with a sparse checkout.
            is_own = self.is_new(f"{git_dir}/config") and not os.path.dirname(git_dir).endswith("/worktrees")
            harmless = [
                entry for entry in harmless if entry in allowed or (is_own and entry[0].startswith("core."))
            ]
        status = os.lstat(path)
        # Through a symlink or a hard link, the config could later be changed under an unprotected name.
        is_plain_file = stat.S_ISREG(status.st_mode) and status.st_nlink == 1
        # `read_text` returns nothing for a file that is too large or unreadable.
        was_read = bool(text) or status.st_size == 0
        if is_plain_file and was_read and fully_parsed and harmless == entries:
            return
        if self.quarantine(path):
            with suppress(OSError), open(path, "x", encoding="utf-8", errors="surrogateescape") as file:
                file.write(gitconfig.render(harmless))

    def replace_copied_link(self, path: str) -> None:
        """In the sandbox a config is a symlink to its private copy, so `cp -r` of a repository copies that."""
        if (target := link_target(path)) and (original := self.configs.get(target)):
            _unlock(os.path.dirname(path))
            os.unlink(path)
            with open(path, "x", encoding="utf-8", errors="surrogateescape") as file:
                file.write(gitconfig.read_text(original))

    @cached_property
    def configs(self) -> dict[str, str]:
        names = (path for path in self.before.present if os.path.basename(path) in git.CONFIGS)
        return {repo_config.guest_path(path): path for path in names}

    def in_roots(self, path: str) -> bool:
        return within_any(path, self.before.roots)

    def is_new(self, path: str) -> bool:
        """Whether the run created `path` or changed where it links to, without the user's --write for it."""
        known = self.before.present
        return path not in self.before.unprotected and any(
            path not in known or known[path] != target for _, target in _present([path])
        )

    def quarantine(self, path: str) -> bool:
        """Move `path` out of git's reach. Returns whether it was moved."""
        # Symlink attack: a parent that is a link must not make the host move a file outside the roots.
        real = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        if not self.in_roots(real) or real in self.before.roots:
            return False
        _unlock(os.path.dirname(real))
        # Rename in place first. That makes git ignore it, even if the disk is too full for the move.
        # The name is random and short, so that the sandbox cannot have taken it or made it too long.
        destination = f"{os.path.dirname(real)}/quarantined-{os.urandom(8).hex()}.sample"
        try:
            os.rename(real, destination)
        except OSError:
            self.result.stuck.append(path)
            return False
        with suppress(OSError):
            name = f"{len(os.listdir(paths.make_private(self.store))) + 1}-{os.path.basename(real)[:50]}"
            destination = str(shutil.move(destination, self.store / name))
        self.result.quarantined[path] = destination
        return True


def _present(names: Iterable[str]) -> Iterator[tuple[str, str | None]]:
    """Those that exist, each with its target if it is a symlink."""
    for path in names:
        try:
            yield path, os.readlink(path)
        except OSError as error:
            if error.errno == errno.EINVAL:
                yield path, None
        except ValueError:
            continue


def _has_other_name(path: str) -> bool:
    return os.path.islink(path) or os.lstat(path).st_nlink > 1


def _unlock(folder: str) -> bool:
    """Restore the owner's permissions on a folder, never through a symlink. Returns whether any were missing."""
    with suppress(OSError):
        if not os.access(folder, os.R_OK | os.W_OK | os.X_OK) and stat.S_ISDIR(
            (status := os.lstat(folder)).st_mode
        ):
            os.chmod(folder, stat.S_IMODE(status.st_mode) | 0o700)
            return True
    return False
