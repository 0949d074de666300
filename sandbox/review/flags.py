"""Flagging the held changes that could make the host run or trust something that the run wrote."""

import os
import stat
from contextlib import suppress
from functools import cached_property

from sandbox.filesystem import git, gitconfig, repo_config
from sandbox.review import bytecode, content, risky_commits
from sandbox.review.classify import ClassifiedChanges
from sandbox.review.entries import Change
from sandbox.review.git.repository import RepositoryChanges
from sandbox.review.risky_paths import Flag, RiskyPaths
from sandbox.util.pathnames import topmost_of

_METADATA_REASON = "git metadata that can change what git runs or believes"


def classify(classified: ClassifiedChanges) -> None:
    """Leave out what is never applied, and fill in `classified.flags`."""
    repositories = classified.leave_out_unshown()
    _Flagger(classified).flag_all(repositories)


class _Flagger:
    def __init__(self, classified: ClassifiedChanges) -> None:
        self._classified, self._changes, self._flags = classified, classified.changes, classified.flags
        self._host, self._blobs = classified.host, classified.blobs
        self._git, self._roles = classified.git, classified.roles
        self._risky_paths = RiskyPaths(
            self._host,
            classified.roots,
            self._changes,
            classified.manifest.search_path,
            classified.manifest.protect,
        )

    def flag_all(self, repositories: list[RepositoryChanges]) -> None:
        in_new_repo = topmost_of(
            os.path.dirname(path) for path in self._changes if self._completes_repository(path)
        )
        for change in self._changes.values():
            repo = in_new_repo(os.path.dirname(change.path))
            flag = Flag(repo, "it makes this folder a git repository") if repo else self._flag(change)
            if flag := flag or self._flag_if_too_large(change):
                self._flags[change.path] = flag
        for repository in repositories:
            self._check_repository(repository)

    def _completes_repository(self, path: str) -> bool:
        """Whether this change makes its folder a bare repository, whose config git would then obey."""
        folder, name = os.path.split(path)

        def exists(name: str) -> bool:
            change = self._changes.get(f"{folder}/{name}")
            return bool((change and change.after) or self._host.status(f"{folder}/{name}"))

        if name not in ("HEAD", "objects", "commondir") or self._roles[path] or not self._changes[path].after:
            return False
        return exists("HEAD") and (exists("objects") or exists("commondir"))

    def _flag(self, change: Change) -> Flag | None:
        path, after, folder = change.path, change.after, self._git.git_dir_of(change)
        if "ref" in change.kinds and self._roles[path] != "ref":
            return Flag(path, "it is not a valid ref", refused=True)
        if after and after.kind == "file" and after.mode & (stat.S_ISUID | stat.S_ISGID):
            return Flag(path, "it is setuid or setgid")
        if folder and folder in self._git.removed:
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
        return set(filter(bytecode.is_cache, map(os.path.basename, self._classified.left_out)))

    def _flag_if_too_large(self, change: Change) -> Flag | None:
        """Otherwise a run could hide code by padding it."""
        after = change.after
        if not after or after.size <= content.MAX_SHOWN_BYTES or self._classified.is_shown_as_history(change):
            return None
        with suppress(PermissionError):
            sample = self._blobs.read(after, content.SAMPLE_BYTES)
            if not content.is_text(change.path, after.mode, sample) or self._classified.ignored_folder(
                change
            ):
                return None
        return Flag(change.path, "it is text, and too large for a diff to show")

    def _flag_in_git(self, change: Change, folder: str) -> Flag | None:
        name, role = change.path[len(folder) + 1 :], self._roles[change.path]
        if role in ("cache", "packed") or (role in ("object", "lfs") and not change.after):
            return Flag(change.path, "git would believe it unchecked", refused=True)
        if name.lower().startswith("refs/replace/") and change.kinds != {"folder"}:
            return Flag(change.path, "it makes git show one commit in place of another")
        if role == "ref" and change.kinds != {"ref"}:
            return Flag(change.path, "it is not a valid ref")
        if role != "other":
            return None
        if change.kinds == {"file"} and self._is_routine(change, folder, name):
            self._roles[change.path] = "initial" if folder in self._git.created else "other"
            return None
        if name == "info/sparse-checkout":
            return Flag(
                change.path,
                "it decides which files git sees; once it is applied: git sparse-checkout reapply",
            )
        return Flag(
            change.path, "the host runs git's hooks" if name.startswith("hooks") else _METADATA_REASON
        )

    def _is_routine(self, change: Change, folder: str, name: str) -> bool:
        """Whether git writes this by itself on making a repository or a branch, and it names no program."""
        if name not in git.CONFIGS:
            return name in ("info/exclude", "shallow") and folder in self._git.created and not change.before
        texts = [os.fsdecode(self._blobs.read(entry, 1 << 20)) for entry in (change.before, change.after)]
        (old, _), (new, parsed_fully) = map(gitconfig.parse, texts)
        if not (parsed_fully and change.after and change.after.size < 1 << 20):
            return False
        if folder in self._git.created and not change.before and name == "config":
            return all(
                key != "core.worktree" and git.is_harmless(key, value, folder, ()) for key, value in new
            )
        harmless, _ = repo_config.changes(old, new, folder)
        # The order counts too, since the last value wins and an include sets values.
        others = [[entry for entry in entries if entry[0] not in harmless] for entries in (old, new)]
        return others[0] == others[1]

    def _check_repository(self, repository: RepositoryChanges) -> None:
        """Refuse forged objects, and flag all the git data if new commits are risky or cannot be checked."""
        history = repository.history
        for path in repository.forged:
            self._flags[path] = Flag(path, "this git object is not what its name says", refused=True)
        scratch = self._classified.scratch_repo(history.folder)
        reason = history.unchecked_reason or risky_commits.reason(
            history, scratch, self._risky_paths, self._unflagged
        )
        if reason:
            for change in filter(self._classified.is_git_data, repository.taken):
                if change.path in self._changes:
                    self._flags.setdefault(change.path, Flag(history.folder, reason))
            for path in risky_commits.only_copies(history, scratch, self._changes.__contains__):
                why = "your version of it would be only in the run's commits or stash, which are flagged"
                self._flags.setdefault(path, Flag(path, why))

    def _unflagged(self, path: str) -> Change | None:
        return None if path in self._flags else self._changes.get(path)
