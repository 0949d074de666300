"""Held changes set against the workspace as it is now: the role of each, and those that are left out."""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property

from sandbox.policy.files import read_small
from sandbox.review import bytecode, ignored
from sandbox.review.blobs import BlobStore
from sandbox.review.entries import Change
from sandbox.review.git.files import GitFiles, Role
from sandbox.review.git.history import History
from sandbox.review.git.index import IndexChange
from sandbox.review.git.repository import RepositoryChanges
from sandbox.review.git.scratch_repo import ScratchRepo
from sandbox.review.risky_paths import Flag
from sandbox.review.safe_fs import NoFollowTree
from sandbox.review.store import Manifest
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import folders_above, topmost_of


class ClassifiedChanges(ExitStack):
    """`roles` is ready at once, which is all that an undo needs. Exiting the context removes the scratch repositories.

    For a diff or an apply, `flags.classify` fills in the rest.
    """

    def __init__(self, manifest: Manifest, changes: list[Change], blobs: BlobStore) -> None:
        super().__init__()
        self.manifest, roots = manifest, manifest.roots
        self.workspace, self.roots, self.blobs = roots[0], roots, blobs
        self.changes = {change.path: change for change in changes}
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
        applied = {change.path: change for change in self.manifest.changes if change.stage != "held"}

        def read_original(path: str, max_bytes: int) -> bytes:
            if not self.host.contains(path):  # The workspace is a part of a repository.
                with suppress(PolicyError):
                    return read_small(path, max_bytes)
            change = applied.get(path)
            return self.blobs.read(change.before, max_bytes) if change else self.host.read(path, max_bytes)

        folders = folders_above(path for path in self.changes if not self.roles[path])
        return topmost_of(ignored.ignored_folders(self.workspace, folders, read_original, self.scratch_repo))

    def dropped_with(self, selected: list[Change]) -> set[str]:
        """The left-out paths that need not be held once `selected` is applied."""
        repositories = {None, *map(self.git.common_dir_of, filter(self.is_git_data, selected))}
        is_all = len(selected) == len(self.changes)
        return {
            path
            for path, change in self.left_out.items()
            if is_all or self.git.common_dir_of(change) in repositories
        }

    def leave_out_unshown(self) -> list[RepositoryChanges]:
        """Move what is never applied from `changes` to `left_out`, and fill in `histories`."""
        repositories = [
            RepositoryChanges(self.scratch_repo(folder), changes, self.roles, self.index_change)
            for folder, changes in self._by_repository.items()
            if folder not in self.git.removed
        ]
        self._leave_out(repositories)
        self.histories = [repository.history for repository in repositories]
        return repositories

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
