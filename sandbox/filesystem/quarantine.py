"""The end of a run. A mount cannot guard a path that did not exist, so new git metadata is dealt with here."""

import os
import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from sandbox.filesystem import git, gitconfig
from sandbox.filesystem.mounts import within
from sandbox.filesystem.protected import Inventory, take_inventory
from sandbox.filesystem.scan import DEPTH, Scanner
from sandbox.util import paths


@dataclass
class Baseline:
    """How things stood at the start, in plain data that can outlive the launcher."""

    roots: list[str]
    unprotected: list[str]
    present: dict[str, str | None]  # Each sensitive path, with its target if it is a symlink.
    absent: list[str]  # Hook folders and included config files that git would use if they existed.


@dataclass
class QuarantineResult:
    quarantined: dict[str, str] = field(default_factory=dict)  # Where each one went.
    named: list[str] = field(default_factory=list)
    stuck: list[str] = field(default_factory=list)  # Dangerous, and could not be moved.


def baseline(
    roots: list[str], unprotected: Iterable[str], found: Inventory, protected_reasons: Iterable[str]
) -> Baseline:
    inside = [
        path for path in protected_reasons if any(within(os.path.normpath(path), root) for root in roots)
    ]
    containers = [f"{directory}/{name}" for directory in found.git_dirs for name in ("modules", "worktrees")]
    candidates = [*inside, *found.dot_gits, *found.git_dirs, *containers]
    present = {path: _target(path) for path in candidates if os.path.lexists(path)}
    return Baseline(roots, list(unprotected), present, [path for path in inside if path not in present])


def quarantine_new_metadata(
    before: Baseline, run: str, scanners: Iterable[Scanner] | None = None
) -> QuarantineResult:
    """Call this only once nothing in the sandbox is alive."""
    return _Quarantine(before, run).run(list(scanners or map(Scanner, before.roots)))


class _Quarantine:
    def __init__(self, before: Baseline, run: str) -> None:
        self.before, self.left = before, QuarantineResult()
        self.store = paths.state() / "quarantine" / run

    def run(self, scanners: list[Scanner]) -> QuarantineResult:
        for _ in range(
            2 * DEPTH + 8
        ):  # A folder closed with chmod would hide what is in it until it is opened.
            found = take_inventory(self.before.roots, [survey.look() for survey in scanners])
            containers = [
                f"{d}/{name}" for d in found.git_dirs for name in ("", "hooks", "modules", "worktrees")
            ]
            if not [folder for folder in (*found.unlisted, *containers) if _open_up(folder.rstrip("/"))]:
                break
        for path in found.dot_gits:
            directory = git.git_dir(path)
            if self.is_new(path) and directory and not self.is_inside(directory):
                self.quarantine(path)
        for directory in found.git_dirs:
            self.check_git_dir(directory)
        for path in self.before.absent:
            if os.path.dirname(path) not in found.git_dirs and self.is_new(path):
                self.quarantine(path)
        self.left.named += [path for path in found.host_runs if self.is_new(path)]
        return self.left

    def check_git_dir(self, directory: str) -> None:
        for path in (directory, f"{directory}/modules", f"{directory}/worktrees"):
            if os.path.islink(path) and self.is_new(path):
                self.quarantine(path)
        if os.path.islink(directory):
            return
        common = f"{directory}/commondir"
        if self.is_new(common) and f"{git.common_dir(directory)}/worktrees" != os.path.dirname(directory):
            self.quarantine(common)
        hooks = f"{directory}/hooks"
        if self.is_new(hooks):
            if os.path.islink(hooks):
                self.quarantine(hooks)
            elif os.path.isdir(hooks):
                for name in os.listdir(hooks):
                    if not name.endswith(".sample"):
                        self.quarantine(f"{hooks}/{name}")
        for name in git.CONFIGS:
            if self.is_new(f"{directory}/{name}"):
                self.check_config(directory, f"{directory}/{name}")

    def check_config(self, directory: str, path: str) -> None:
        """Keep the settings that a fresh clone needs, and take away the rest."""
        text = gitconfig.read_text(path)
        entries, understood = gitconfig.parse(text)
        kept = [
            (key, value)
            for key, value in entries
            if git.is_harmless(key, value, directory, self.before.roots)
        ]
        status = os.lstat(path)
        plain = stat.S_ISREG(status.st_mode) and status.st_nlink == 1 and bool(text or not status.st_size)
        if not (plain and understood and kept == entries) and self.quarantine(path):
            with suppress(OSError), open(path, "x", encoding="utf-8", errors="surrogateescape") as file:
                file.write(gitconfig.render(kept))

    def is_inside(self, path: str) -> bool:
        return any(within(path, root) for root in self.before.roots)

    def is_new(self, path: str) -> bool:
        if not os.path.lexists(path) or path in self.before.unprotected:
            return False
        return path not in self.before.present or self.before.present[path] != _target(path)

    def quarantine(self, path: str) -> bool:
        real = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        if not self.is_inside(real) or real in self.before.roots:
            return False
        _open_up(os.path.dirname(real))
        # Renaming first disarms it at once, even if the disk is too full to take it further.
        resting = f"{real}.quarantined-{self.store.name}.sample"
        try:
            os.rename(real, resting)
        except OSError:
            self.left.stuck.append(path)
            return False
        with suppress(OSError):
            name = f"{len(self.left.quarantined) + 1}-{os.path.basename(real)}"
            resting = str(shutil.move(resting, paths.make_private(self.store) / name))
        self.left.quarantined[path] = resting
        if target := self.before.present.get(path):
            with suppress(OSError):
                os.symlink(target, real)
        return True


def _target(path: str) -> str | None:
    return os.readlink(path) if os.path.islink(path) else None


def _open_up(folder: str) -> bool:
    """Give ourselves back the use of a folder of ours. Says whether it was closed to us."""
    with suppress(OSError):
        status = os.lstat(folder)
        if stat.S_ISDIR(status.st_mode) and not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
            os.chmod(folder, stat.S_IMODE(status.st_mode) | 0o700)
            return True
    return False
