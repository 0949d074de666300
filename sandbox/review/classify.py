"""Classifying held changes: which of them are flagged, and what they do to each git repository.

A change is flagged if applying it could make the host run or trust something that the run wrote.
"""

import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

from sandbox.filesystem import git, gitconfig
from sandbox.policy.files import read_small
from sandbox.review import bytecode, content, ignored, risky_commits
from sandbox.review.blobs import BlobStore
from sandbox.review.entries import Change
from sandbox.review.git.files import GitFiles, Role
from sandbox.review.git.history import History
from sandbox.review.git.index import IndexChange
from sandbox.review.git.repository import RepositoryChanges
from sandbox.review.git.scratch_repo import ScratchRepo
from sandbox.review.risky_paths import Flag, RiskyPaths
from sandbox.review.safe_fs import NoFollowTree
from sandbox.review.store import Manifest
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import folders_above, topmost_of

_METADATA_REASON = "git metadata that can change what git runs or believes"
_ROUTINE_SETTING = re.compile(r"branch\..+\.(merge|remote|rebase)")


class ClassifiedChanges(ExitStack):
    """Held changes, set against the workspace as it is now.

    `roles` is ready at once. `classify` moves what is never applied from `changes` to `left_out`, and fills in
    `flags` and `histories`. Exiting the context removes the scratch repositories.
    """

    def __init__(self, manifest: Manifest, changes: list[Change], blobs: BlobStore) -> None:
        super().__init__()
        self._manifest, roots = manifest, manifest.roots
        self.workspace, self.roots, self.blobs = roots[0], roots, blobs
        self.changes = {change.path: change for change in changes}
        self.heads, self.were_forced = manifest.heads, {change.path for change in manifest.conflicted}
        self.host = self.enter_context(NoFollowTree(roots))
        self.git = GitFiles(self.host, changes)
        self.roles: dict[str, Role | None] = {change.path: self.git.role(change) for change in changes}
        self.left_out: dict[str, Change] = {}
        self.flags: dict[str, Flag] = {}
        self.histories: list[History] = []
        self._scratch_repos: dict[str, ScratchRepo] = {}
        self._index_changes: dict[Change, IndexChange] = {}
        self._by_repository = defaultdict[str, list[Change]](list)
        for change in changes:
            if common := self.git.common_dir_of(change):
                self._by_repository[common].append(change)

    def scratch_repo(self, repository: str) -> ScratchRepo:
        if repository not in self._scratch_repos:
            changes = self._by_repository.get(repository, ())
            self._scratch_repos[repository] = self.enter_context(
                ScratchRepo(self.host, self.blobs, repository, changes)
            )
        return self._scratch_repos[repository]

    def index_change(self, change: Change) -> IndexChange:
        if change not in self._index_changes:
            scratch = self.scratch_repo(self.git.common_dir_of(change) or "")
            self._index_changes[change] = IndexChange(change, scratch)
        return self._index_changes[change]

    def display_path(self, path: str) -> str:
        return path.removeprefix(f"{self.workspace}/")

    def is_git_data(self, change: Change) -> bool:
        """Whether it is git's own data (objects, refs, index), which is applied as a whole."""
        return (
            self.roles.get(change.path) not in (None, "other")
            and self.git.git_dir_of(change) not in self.git.removed
        )

    def is_shown_as_history(self, change: Change) -> bool:
        """Whether the refs, commits and staged files in a diff account for it, so that it is not listed too."""
        is_file = self.roles[change.path] in ("lfs", "initial", "ended")
        is_git_dir = change.path == self.git.git_dir_of(change)
        return self.is_git_data(change) and not (is_file or is_git_dir)

    def ignored_folder(self, change: Change) -> str | None:
        """The topmost folder above the change that the user's own rules ignore."""
        return self._ignored_folder(os.path.dirname(change.path))

    @cached_property
    def _ignored_folder(self) -> Callable[[str], str | None]:
        applied = {change.path: change for change in self._manifest.changes if change.stage != "held"}

        def read_original(path: str, max_bytes: int) -> bytes:
            if not self.host.contains(path):  # The workspace is a part of a repository.
                with suppress(PolicyError):
                    return read_small(Path(path), max_bytes)
            change = applied.get(path)
            return self.blobs.read(change.before, max_bytes) if change else self.host.read(path, max_bytes)

        folders = folders_above(path for path in self.changes if not self.roles[path])
        return topmost_of(ignored.ignored_folders(self.workspace, folders, read_original, self.scratch_repo))

    def dropped_with(self, selected: list[Change]) -> set[str]:
        """The left-out paths that need not be held once `selected` is applied."""
        repositories = {self.git.common_dir_of(change) for change in selected if self.is_git_data(change)} | {
            None
        }
        is_all = len(selected) == len(self.changes)
        return {
            path
            for path, change in self.left_out.items()
            if is_all or self.git.common_dir_of(change) in repositories
        }

    def classify(self) -> None:
        repositories = [
            RepositoryChanges(self.scratch_repo(folder), changes, self.roles, self.index_change)
            for folder, changes in self._by_repository.items()
            if folder not in self.git.removed
        ]
        self._leave_out(repositories)
        self._risky_paths = RiskyPaths(self.host, self.roots, self.changes, self._manifest.search_path)
        in_new_repo = topmost_of(
            os.path.dirname(path) for path in self.changes if self._completes_repository(path)
        )
        for change in self.changes.values():
            repo = in_new_repo(os.path.dirname(change.path))
            flag = Flag(repo, "it makes this folder a git repository") if repo else self._flag(change)
            if flag := flag or self._flag_if_too_large(change):
                self.flags[change.path] = flag
        for repository in repositories:
            self._check_repository(repository)

    def _leave_out(self, repositories: list[RepositoryChanges]) -> None:
        held, folders = self.changes, {repository.history.folder for repository in repositories}
        taken = [change for change in held.values() if self.git.common_dir_of(change) not in folders]
        taken += [change for repository in repositories for change in repository.taken]
        self.changes = {
            change.path: change
            for change in sorted(taken, key=lambda change: change.path.split("/"))
            if change.stage != "held" or not bytecode.is_bytecode(change, self.workspace)
        }
        self.left_out = {path: change for path, change in held.items() if path not in self.changes}
        self.roles |= {
            path: self.git.role(change) for path, change in self.changes.items() if path not in held
        }

    def _completes_repository(self, path: str) -> bool:
        """Whether this change makes its folder a bare repository, whose config git would then obey."""
        folder, name = os.path.split(path)

        def exists(name: str) -> bool:
            change = self.changes.get(f"{folder}/{name}")
            return bool((change and change.after) or self.host.status(f"{folder}/{name}"))

        if name not in ("HEAD", "objects", "commondir") or self.roles[path] or not self.changes[path].after:
            return False
        return exists("HEAD") and (exists("objects") or exists("commondir"))

    def _flag(self, change: Change) -> Flag | None:
        path, after, folder = change.path, change.after, self.git.git_dir_of(change)
        if "ref" in change.kinds and self.roles[path] != "ref":
            return Flag(path, "it is not a valid ref", refused=True)
        if after and after.kind == "file" and after.mode & (stat.S_ISUID | stat.S_ISGID):
            return Flag(path, "it is setuid or setgid")
        if folder and folder in self.git.removed:
            return Flag(folder, "it deletes a git repository")
        if folder:
            return self._flag_in_git(change, folder) or self._risky_paths.check_path(os.path.dirname(folder))
        if path.endswith("/.git"):
            return Flag(path, "it tells git where the repository is")
        is_moved_cache = (
            not after and "/__pycache__" not in path and os.path.basename(path) in self._cache_names
        )
        if is_moved_cache:
            return Flag(path, "it was moved, and byte code is never applied, so you would lose it")
        return self._risky_paths.check(path, after)

    @cached_property
    def _cache_names(self) -> set[str]:
        return set(filter(bytecode.is_cache, map(os.path.basename, self.left_out)))

    def _flag_if_too_large(self, change: Change) -> Flag | None:
        """Otherwise a run could hide code by padding it."""
        after = change.after
        if not after or after.size <= content.MAX_SHOWN_BYTES or self.is_shown_as_history(change):
            return None
        with suppress(PermissionError):
            sample = self.blobs.read(after, content.SAMPLE_BYTES)
            if not content.is_text(change.path, after.mode, sample) or self.ignored_folder(change):
                return None
        return Flag(change.path, "it is text, and too large for a diff to show")

    def _flag_in_git(self, change: Change, folder: str) -> Flag | None:
        name, role = change.path[len(folder) + 1 :], self.roles[change.path]
        if role in ("cache", "packed") or (role in ("object", "lfs") and not change.after):
            return Flag(change.path, "git would believe it unchecked", refused=True)
        if name.lower().startswith("refs/replace/") and change.kinds != {"folder"}:
            return Flag(change.path, "it makes git show one commit in place of another")
        if role == "ref" and change.kinds != {"ref"}:
            return Flag(change.path, "it is not a valid ref")
        if role != "other":
            return None
        if change.kinds == {"file"} and self._is_routine(change, folder, name):
            self.roles[change.path] = "initial" if folder in self.git.created else "other"
            return None
        return Flag(
            change.path, "the host runs git's hooks" if name.startswith("hooks") else _METADATA_REASON
        )

    def _is_routine(self, change: Change, folder: str, name: str) -> bool:
        """Whether git writes this by itself on making a repository or a branch, and it names no program."""
        if name != "config":
            return name in ("info/exclude", "shallow") and folder in self.git.created and not change.before
        texts = [os.fsdecode(self.blobs.read(entry, 1 << 20)) for entry in (change.before, change.after)]
        (old, _), (new, parsed_fully) = map(gitconfig.parse, texts)
        if not (parsed_fully and change.after and change.after.size < 1 << 20):
            return False
        if folder in self.git.created and not change.before:
            return all(
                key != "core.worktree" and git.is_harmless(key, value, folder, ()) for key, value in new
            )
        remotes = {key[7:-4] for key, _ in old if re.fullmatch(r"remote\..+\.url", key)} | {"."}
        other_settings = [
            [entry for entry in entries if not _ROUTINE_SETTING.fullmatch(entry[0])] for entries in (old, new)
        ]
        new_remotes = {value for key, value in set(new) - set(old) if key.endswith(".remote")}
        return other_settings[0] == other_settings[1] and new_remotes <= remotes

    def _check_repository(self, repository: RepositoryChanges) -> None:
        """Refuse forged objects, and flag all the git data if new commits are risky or cannot be checked."""
        history = repository.history
        self.histories.append(history)
        for path in repository.forged:
            self.flags[path] = Flag(path, "this git object is not what its name says", refused=True)
        scratch = self.scratch_repo(history.folder)
        reason = history.unchecked_reason or risky_commits.reason(
            history, scratch, self._risky_paths, self._unflagged
        )
        if reason:
            for change in filter(self.is_git_data, repository.taken):
                if change.path in self.changes:
                    self.flags.setdefault(change.path, Flag(history.folder, reason))
            for path in risky_commits.only_copies(history, scratch, self.changes.__contains__):
                why = "your version of it would be only in the run's commits or stash, which are flagged"
                self.flags.setdefault(path, Flag(path, why))

    def _unflagged(self, path: str) -> Change | None:
        return None if path in self.flags else self.changes.get(path)
