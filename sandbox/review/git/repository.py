"""Choosing what is taken from a run's changes to one git folder: only what a diff can account for."""

import re
from collections.abc import Callable, Iterator, Mapping

from sandbox.filesystem import git
from sandbox.review.entries import Change, is_a
from sandbox.review.git import objects, reflog
from sandbox.review.git.files import Role, is_unfinished
from sandbox.review.git.history import History, RefUpdate, read_history
from sandbox.review.git.index import IndexChange
from sandbox.review.git.refs import HostRefs
from sandbox.review.git.scratch_repo import GitError, ScratchRepo
from sandbox.util.pathnames import folders_above

_SKELETON = re.compile(r"|hooks|info|objects(/info|/pack)?|refs(/heads|/tags)?")


class RepositoryChanges:
    """`taken` stands in for the held `changes`. `forged` has the paths of objects that must not be applied."""

    def __init__(
        self,
        scratch: ScratchRepo,
        changes: list[Change],
        roles: Mapping[str, Role | None],
        index_change: Callable[[Change], IndexChange],
    ) -> None:
        self._scratch, self._changes, self._roles = scratch, changes, roles
        self._folder, self._blobs = scratch.repository, scratch.blobs
        self.forged = objects.forged([*self._with_role("object"), *self._with_role("lfs")], scratch)
        scratch.forget(self.forged)
        self.history = read_history(scratch, self._ref_updates(), map(index_change, self._with_role("index")))
        new_objects = [c for c in self._with_role("object") if c.after and not c.before and c.stage == "held"]
        replacements = self._reached_objects([c for c in new_objects if c.path not in self.forged])
        taken = [*self._other_files(), *replacements]
        if not any(reflog.is_stash(change.path) for change in taken):  # The stash's ref only follows its log.
            taken = [
                c
                for c in taken
                if c.stage != "held" or c.kinds != {"ref"} or not c.path.endswith("/refs/stash")
            ]
        self.taken = self._with_needed_folders(taken)

    def _with_role(self, role: Role) -> list[Change]:
        return [change for change in self._changes if self._roles[change.path] == role]

    def _ref_updates(self) -> list[RefUpdate]:
        """The stash is its log, so each entry counts as a ref of its own."""
        updates = []
        for change in self._changes:
            name, entries = change.path.removeprefix(f"{self._folder}/"), (change.before, change.after)
            if change.kinds == {"ref"} and name != "refs/stash":
                old_value, new_value = (entry.value if entry else None for entry in entries)
                updates.append(RefUpdate(name, old_value, new_value))
            elif self._roles[change.path] == "log" and reflog.is_stash(change.path):
                added, dropped = reflog.stash_changes(change, self._blobs)
                updates += [RefUpdate("refs/stash", None, commit) for commit in added]
                updates += [RefUpdate("refs/stash", commit, None) for commit in dropped]
        return updates

    def _reached_objects(self, new_objects: list[Change]) -> list[Change]:
        """The objects that the shown refs and index reach. If that is not known, all of them."""
        history = self.history
        history.unchecked_reason = history.unchecked_reason or self._unchecked_reason()
        if not history.unchecked_reason:
            try:
                reached, ids = objects.only(new_objects, history.reached.keys(), self._scratch)
            except GitError as error:
                history.unchecked_reason = f"its objects could not be checked ({error})"
            else:
                history.unchecked_reason = _unshown_reason(history, ids)
                return reached
        return [change for change in new_objects if objects.is_storage(change.path)]

    def _unchecked_reason(self) -> str:
        others = {change.path.removeprefix(f"{self._folder}/"): change for change in self._with_role("other")}
        names = [re.sub("^worktrees/[^/]+/", "", name) for name, change in others.items() if change.after]
        shallow, is_new = others.get("shallow"), not self._scratch.host.status(f"{self._folder}/HEAD")
        if shallow and not is_new and any(entry and entry.size for entry in (shallow.before, shallow.after)):
            return "it changes where the history is cut off, in .git/shallow"
        if any("/reftable/" in change.path for change in self._changes):
            return "its refs are in a reftable, which cannot be checked"
        if "HEAD" in names or any(map(is_unfinished, names)):
            return "it has a new worktree or an unfinished merge or rebase, whose commits cannot all be shown"
        return ""

    def _other_files(self) -> Iterator[Change]:
        host_refs = HostRefs(self._scratch.host)
        held_refs = {change.path: change.after for change in self._changes if change.kinds == {"ref"}}

        def has_ref(log: Change) -> bool:
            ref = self._folder + log.path.removeprefix(self._folder).replace("/logs/", "/", 1)
            return reflog.is_stash(log.path) or bool(
                held_refs[ref] if ref in held_refs else host_refs.entry(ref)
            )

        for change in self._changes:
            role = self._roles[change.path]
            if change.stage != "held" or change.path in self.forged:
                yield change
            elif role == "log":
                yield from self._cleaned_log(change, has_ref(change))
            elif role == "inert" and is_a("file", change.before) and is_a("folder", change.after):
                # A log gives way to a folder only if its branch has gone.
                yield from [] if has_ref(change) else [change]
            elif role == "object":
                yield from [] if change.after else [change]  # It is refused.
            elif role != "inert" or "folder" in change.kinds:
                yield change

    def _cleaned_log(self, change: Change, has_ref: bool) -> Iterator[Change]:
        if not has_ref:
            yield from [change._replace(after=None)] if change.before else []
        elif change.after or reflog.is_stash(change.path):
            content = reflog.cleaned(change, self._blobs, self._has_commit)
            if content != self._blobs.read(change.before, reflog.MAX_BYTES):
                yield change._replace(after=self._blobs.add(content) if content else None)

    def _has_commit(self, commit: str) -> bool:
        if commit in self.history.reached:
            return True
        return bool(re.fullmatch("[0-9a-f]+", commit)) and git.has_object(self._folder, commit)

    def _with_needed_folders(self, changes: list[Change]) -> list[Change]:
        """Drop new folders that would stay empty, except in a new repository, and give data ordinary modes."""
        needed = folders_above(
            change.path for change in changes if change.after and change.kinds != {"folder"}
        )
        is_new = not self._scratch.host.status(f"{self._folder}/HEAD")
        taken = []
        for change in changes:
            after, role = change.after, self._roles.get(change.path, "object")
            name = change.path[len(self._folder) + 1 :]
            if not after or change.stage != "held" or role not in ("inert", "object", "lfs"):
                taken.append(change)
            elif role != "inert":
                taken.append(change._replace(after=after._replace(mode=0o444)))
            elif after.kind == "folder" and (change.path in needed or (is_new and _SKELETON.fullmatch(name))):
                taken.append(change._replace(after=after._replace(mode=after.mode & 0o2775 | 0o700)))
        return taken


def _unshown_reason(history: History, new_ids: set[str]) -> str:
    """A ref can also point at a file's content, a folder's or a tag of a tag, and then no commit shows it."""
    shown = {file.id for file in history.versions}
    shown |= {
        update.new for update in history.ref_updates if update.new and "\ntype commit\n" in update.tag[:90]
    }
    tips = {update.new for update in history.ref_updates}
    kinds = {each: history.reached[each][0] for each in new_ids - shown}
    has_more = any(
        kind in ("blob", "tag") or (kind == "tree" and each in tips) for each, kind in kinds.items()
    )
    return "a ref leads to content that is in no commit" if has_more else ""
