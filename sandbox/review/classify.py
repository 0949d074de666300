"""A look at held changes against the workspace as it is now: which are flagged, and what they do to git."""

import hashlib
import os
import re
import stat
from collections import defaultdict
from contextlib import ExitStack

from sandbox.filesystem import git, gitconfig
from sandbox.filesystem.mounts import ancestors
from sandbox.review.blobs import Blobs
from sandbox.review.entries import Change, is_a
from sandbox.review.git import index, objects, refs
from sandbox.review.git.files import GitFiles, Role
from sandbox.review.git.history import Carried, History, read_history
from sandbox.review.git.scratch_repo import GitError, ScratchRepo
from sandbox.review.risky_paths import Dangers, Flag
from sandbox.review.safe_fs import NoFollowTree

_METADATA = "git metadata that can change what git runs or believes"
_ROUTINE_SETTING = re.compile(r"branch\..+\.(merge|remote|rebase)")
_MOST_LINKS = 200


class Assessment(ExitStack):
    def __init__(self, roots: list[str], changes: list[Change], blobs: Blobs) -> None:
        super().__init__()
        self.workspace, self.roots, self.blobs = roots[0], roots, blobs
        self.changes = {change.path: change for change in changes}
        self.host = self.enter_context(NoFollowTree(roots))
        self.git = GitFiles(self.host, changes)
        self.roles: dict[str, Role | None] = {change.path: self.git.role(change) for change in changes}
        self.flags: dict[str, Flag] = {}
        self.histories: list[History] = []
        self._benches: dict[str, ScratchRepo] = {}
        self._by_repository = defaultdict[str, list[Change]](list)
        for change in changes:
            if common := self.git.common_of(change):
                self._by_repository[common].append(change)

    def bench(self, repository: str) -> ScratchRepo:
        if repository not in self._benches:
            changes = self._by_repository.get(repository, ())
            self._benches[repository] = self.enter_context(
                ScratchRepo(self.host, self.blobs, repository, changes)
            )
        return self._benches[repository]

    def staging(self, change: Change) -> index.Staging:
        return index.Staging(change, self.bench(self.git.common_of(change) or ""))

    def shown(self, path: str) -> str:
        return path.removeprefix(f"{self.workspace}/")

    def is_bookkeeping(self, change: Change) -> bool:
        """Whether it is git's own data, which is shown as commits and lands with them."""
        return (
            self.roles.get(change.path) not in (None, "other")
            and self.git.folder_of(change) not in self.git.removed
        )

    def examine(self) -> None:
        self._dangers = Dangers(self.host, self.roots, self.changes)
        new = {os.path.dirname(path) for path in self.changes if self._completes_repository(path)}
        for change in self.changes.values():
            top = next((folder for folder in ancestors(change.path) if folder in new), None) if new else None
            flag = Flag(top, "it makes this folder a git repository") if top else self._flag(change)
            if flag:
                self.flags[change.path] = flag
        for repository, changes in self._by_repository.items():
            if repository not in self.git.removed:
                self._examine_repository(repository, changes)

    def _completes_repository(self, path: str) -> bool:
        folder, name = os.path.split(path)

        def exists(name: str) -> bool:
            change = self.changes.get(f"{folder}/{name}")
            return bool((change and change.after) or self.host.status(f"{folder}/{name}"))

        if name not in ("HEAD", "objects", "commondir") or self.roles[path] or not self.changes[path].after:
            return False
        return exists("HEAD") and (exists("objects") or exists("commondir"))

    def _flag(self, change: Change) -> Flag | None:
        path, after, folder = change.path, change.after, self.git.folder_of(change)
        if "ref" in change.kinds and self.roles[path] != "ref":
            return Flag(path, "it is not a valid ref", final=True)
        if after and after.kind == "file" and after.mode & (stat.S_ISUID | stat.S_ISGID):
            return Flag(path, "it is setuid or setgid")
        if folder and folder in self.git.removed:
            return Flag(folder, "it deletes a git repository")
        if folder:
            return self._flag_in_git(change, folder) or self._dangers.of_path(os.path.dirname(folder))
        if path.endswith("/.git"):
            return Flag(path, "it tells git where the repository is")
        if after and after.kind == "link":
            return self._dangers.of_path(path, is_link=True) or self._dangers.of_link(path, after.value)
        return self._dangers.of_path(path)

    def _flag_in_git(self, change: Change, folder: str) -> Flag | None:
        name, role = change.path[len(folder) + 1 :], self.roles[change.path]
        if role in ("cache", "packed") or (role == "object" and not change.after):
            return Flag(change.path, "git would believe it unchecked", final=True)
        if name.lower().startswith("refs/replace/") and change.kinds != {"folder"}:
            return Flag(change.path, "it makes git show one commit in place of another")
        if role == "ref" and change.kinds != {"ref"}:
            return Flag(change.path, "it is not a valid ref")
        if role != "other":
            return None
        if change.kinds == {"file"} and self._is_routine(change, folder, name):
            self.roles[change.path] = "note" if folder in self.git.created else "other"
            return None
        return Flag(change.path, "the host runs git's hooks" if name.startswith("hooks") else _METADATA)

    def _is_routine(self, change: Change, folder: str, name: str) -> bool:
        """What git writes by itself when it makes a repository or a branch."""
        if name != "config":
            return name in ("info/exclude", "shallow") and folder in self.git.created and not change.before
        texts = [os.fsdecode(self.blobs.read(entry, 1 << 20)) for entry in (change.before, change.after)]
        (old, _), (new, understood) = map(gitconfig.parse, texts)
        if not (understood and change.after and change.after.size < 1 << 20):
            return False
        if folder in self.git.created and not change.before:
            return all(
                key != "core.worktree" and git.is_harmless(key, value, folder, ()) for key, value in new
            )
        remotes = {key[7:-4] for key, _ in old if re.fullmatch(r"remote\..+\.url", key)} | {"."}
        rest = [
            [entry for entry in entries if not _ROUTINE_SETTING.fullmatch(entry[0])] for entries in (old, new)
        ]
        named = {value for key, value in set(new) - set(old) if key.endswith(".remote")}
        return rest[0] == rest[1] and named <= remotes

    def _examine_repository(self, repository: str, changes: list[Change]) -> None:
        def having(role: Role) -> list[Change]:
            return [change for change in changes if self.roles[change.path] == role]

        bench = self.bench(repository)
        for path in objects.forged(having("object"), bench):
            self.flags[path] = Flag(path, "this git object is not what its name says", final=True)
        moves = {c.path.removeprefix(f"{repository}/"): c for c in changes if c.kinds == {"ref"}}
        stashes = [self.blobs.read(c.after, 1 << 20) for c in having("log") if c.path.endswith("/refs/stash")]
        logged = {
            word for log in stashes for line in log.splitlines() for word in os.fsdecode(line).split()[1:2]
        }
        history = read_history(bench, moves, having("index"), set(filter(refs.ID.fullmatch, logged)))
        self.histories.append(history)
        why = history.doubt or self._smuggled(history, bench)
        if any("/reftable/" in change.path for change in changes):
            why = "its refs are in a reftable, which cannot be checked"
        if why:
            for change in filter(self.is_bookkeeping, changes):
                self.flags.setdefault(change.path, Flag(repository, why))

    def _smuggled(self, history: History, bench: ScratchRepo) -> str:
        """A file that is held back must not arrive in a commit, where a checkout or a push would use it."""
        folder = history.folder
        top = os.path.dirname(folder) if folder.endswith("/.git") else git.checkout_of(folder)
        top = top if top and self.host.has(top) and folder not in self.roots else self.workspace
        links = {file.id for file in history.carried if file.mode == "120000"}
        if len(links) > _MOST_LINKS:
            return "its commits hold too many symlinks to check"
        found = set()
        for file in history.carried:
            path = f"{top}/{file.path}"
            if ".." in file.path.split("/"):
                found.add(file.path)
                continue
            flag = self._dangers.of_path(path, is_link=file.mode == "120000")
            if file.mode == "120000" and not flag:
                try:
                    flag = self._dangers.of_link(
                        path, bench.git("cat-file", "blob", file.id)[:4096].split("\0")[0]
                    )
                except GitError:
                    flag = Flag(path, "")
            if flag and not self._is_there(path, file, bench.hash):
                found.add(file.path)
        more = f" and {len(found) - 3} more" if len(found) > 3 else ""
        return f"its commits or its index change {', '.join(sorted(found)[:3])}{more}" if found else ""

    def _is_there(self, path: str, file: Carried, algorithm: str) -> bool:
        """Whether the workspace has this very version already."""
        if not (entry := self.host.entry(path)):
            return not int(file.mode)
        content = os.fsencode(entry.value) if is_a("link", entry) else self.host.read(path, 64 << 20)
        same_kind = is_a("link", entry) == (file.mode == "120000")
        return (
            same_kind
            and hashlib.new(algorithm, b"blob %d\0%b" % (len(content), content)).hexdigest() == file.id
        )
