"""Classifying held changes: which of them are flagged, and what they do to each git repository.

A change is flagged if applying it could make the host run or trust something that the run wrote.
"""

import hashlib
import os
import re
import stat
from collections import defaultdict
from contextlib import ExitStack

from sandbox.filesystem import git, gitconfig
from sandbox.review.blobs import BlobStore
from sandbox.review.entries import Change, is_a
from sandbox.review.git import index, objects, refs
from sandbox.review.git.files import GitFiles, Role
from sandbox.review.git.history import FileVersion, History, read_history
from sandbox.review.git.scratch_repo import GitError, ScratchRepo
from sandbox.review.risky_paths import Flag, RiskyPaths
from sandbox.review.safe_fs import NoFollowTree
from sandbox.util.pathnames import ancestors

_METADATA_REASON = "git metadata that can change what git runs or believes"
_ROUTINE_SETTING = re.compile(r"branch\..+\.(merge|remote|rebase)")
_MAX_LINKS = 200


class ClassifiedChanges(ExitStack):
    """Held changes, set against the workspace as it is now.

    `roles` is ready at once, and `classify` fills in `flags` and `histories`. Exiting the context removes the
    scratch repositories.
    """

    def __init__(self, roots: list[str], changes: list[Change], blobs: BlobStore) -> None:
        super().__init__()
        self.workspace, self.roots, self.blobs = roots[0], roots, blobs
        self.changes = {change.path: change for change in changes}
        self.host = self.enter_context(NoFollowTree(roots))
        self.git = GitFiles(self.host, changes)
        self.roles: dict[str, Role | None] = {change.path: self.git.role(change) for change in changes}
        self.flags: dict[str, Flag] = {}
        self.histories: list[History] = []
        self._scratch_repos: dict[str, ScratchRepo] = {}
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

    def index_change(self, change: Change) -> index.IndexChange:
        return index.IndexChange(change, self.scratch_repo(self.git.common_dir_of(change) or ""))

    def display_path(self, path: str) -> str:
        return path.removeprefix(f"{self.workspace}/")

    def is_git_data(self, change: Change) -> bool:
        """Whether it is git's own data (objects, refs, index), which is shown and applied as commits."""
        return (
            self.roles.get(change.path) not in (None, "other")
            and self.git.git_dir_of(change) not in self.git.removed
        )

    def classify(self) -> None:
        self._risky_paths = RiskyPaths(self.host, self.roots, self.changes)
        new_repos = {os.path.dirname(path) for path in self.changes if self._completes_repository(path)}
        for change in self.changes.values():
            repo = next((p for p in ancestors(change.path) if p in new_repos), None) if new_repos else None
            flag = Flag(repo, "it makes this folder a git repository") if repo else self._flag(change)
            if flag:
                self.flags[change.path] = flag
        for repository, changes in self._by_repository.items():
            if repository not in self.git.removed:
                self._check_repository(repository, changes)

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
        if after and after.kind == "link":
            flag = self._risky_paths.check_path(path, is_link=True)
            return flag or self._risky_paths.check_symlink(path, after.value)
        return self._risky_paths.check_path(path)

    def _flag_in_git(self, change: Change, folder: str) -> Flag | None:
        name, role = change.path[len(folder) + 1 :], self.roles[change.path]
        if role in ("cache", "packed") or (role == "object" and not change.after):
            return Flag(change.path, "git would believe it unchecked", refused=True)
        if name.lower().startswith("refs/replace/") and change.kinds != {"folder"}:
            return Flag(change.path, "it makes git show one commit in place of another")
        if role == "ref" and change.kinds != {"ref"}:
            return Flag(change.path, "it is not a valid ref")
        if role != "other":
            return None
        if change.kinds == {"file"} and self._is_routine(change, folder, name):
            self.roles[change.path] = "inert" if folder in self.git.created else "other"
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

    def _check_repository(self, repository: str, changes: list[Change]) -> None:
        """Refuse forged objects, and flag all the git data if new commits are risky or cannot be checked."""

        def with_role(role: Role) -> list[Change]:
            return [change for change in changes if self.roles[change.path] == role]

        scratch = self.scratch_repo(repository)
        for path in objects.forged(with_role("object"), scratch):
            self.flags[path] = Flag(path, "this git object is not what its name says", refused=True)
        ref_updates = {c.path.removeprefix(f"{repository}/"): c for c in changes if c.kinds == {"ref"}}
        stash_logs = [
            self.blobs.read(c.after, 1 << 20) for c in with_role("log") if c.path.endswith("/refs/stash")
        ]
        stash_ids = {
            word for log in stash_logs for line in log.splitlines() for word in os.fsdecode(line).split()[1:2]
        }
        history = read_history(
            scratch, ref_updates, with_role("index"), set(filter(refs.ID.fullmatch, stash_ids))
        )
        self.histories.append(history)
        reason = history.unchecked_reason or self._smuggled_paths_reason(history, scratch)
        if any("/reftable/" in change.path for change in changes):
            reason = "its refs are in a reftable, which cannot be checked"
        if reason:
            for change in filter(self.is_git_data, changes):
                self.flags.setdefault(change.path, Flag(repository, reason))

    def _smuggled_paths_reason(self, history: History, scratch: ScratchRepo) -> str:
        """Why the new commits or the index are risky, or "" if they are not.

        A path that would be flagged must not be smuggled in through a commit, where a checkout or a push
        would use it.
        """
        folder = history.folder
        checkout = os.path.dirname(folder) if folder.endswith("/.git") else git.checkout_of(folder)
        if not (checkout and self.host.contains(checkout) and folder not in self.roots):
            checkout = self.workspace
        links = {file.id for file in history.versions if file.mode == "120000"}
        if len(links) > _MAX_LINKS:
            return "its commits hold too many symlinks to check"
        risky = set()
        for file in history.versions:
            path = f"{checkout}/{file.path}"
            if ".." in file.path.split("/"):
                risky.add(file.path)
                continue
            flag = self._risky_paths.check_path(path, is_link=file.mode == "120000")
            if file.mode == "120000" and not flag:
                try:
                    target = scratch.git("cat-file", "blob", file.id)[:4096].split("\0")[0]
                    flag = self._risky_paths.check_symlink(path, target)
                except GitError:
                    flag = Flag(path, "")
            if flag and not self._workspace_has(path, file, scratch.hash):
                risky.add(file.path)
        more = f" and {len(risky) - 3} more" if len(risky) > 3 else ""
        return f"its commits or its index change {', '.join(sorted(risky)[:3])}{more}" if risky else ""

    def _workspace_has(self, path: str, file: FileVersion, algorithm: str) -> bool:
        """Whether the workspace already has exactly this version of the file."""
        if not (entry := self.host.entry(path)):
            return not int(file.mode)
        content = os.fsencode(entry.value) if is_a("link", entry) else self.host.read(path, 64 << 20)
        same_kind = is_a("link", entry) == (file.mode == "120000")
        return (
            same_kind
            and hashlib.new(algorithm, b"blob %d\0%b" % (len(content), content)).hexdigest() == file.id
        )
