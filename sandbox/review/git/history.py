"""What a run did to one repository: the refs that it moved, its new commits, and what it staged."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from sandbox.filesystem import git
from sandbox.review.entries import GITLINK_MODE, NO_MODE
from sandbox.review.git import refs
from sandbox.review.git.index import IndexChange
from sandbox.review.git.scratch_repo import GitError, ScratchRepo
from sandbox.review.safe_fs import NoFollowTree

_MAX_COMMITS = 1000
_MAX_LISTING_BYTES = 32 << 20  # A few small trees that repeat each other can name billions of files.
Graph = dict[str, list[str]]  # Each commit's parents, newest commit first.


class FileVersion(NamedTuple):
    """A version of a file in a new commit or in the index, and the one that it replaces."""

    path: str
    mode: str = NO_MODE
    id: str = ""
    old_mode: str = NO_MODE
    old_id: str = ""


@dataclass
class Commit:
    id: str
    author: str
    message: str
    versions: list[FileVersion] = field(default_factory=list)  # Empty if the user has the commit already.


@dataclass
class RefUpdate:
    name: str
    old: str | None
    new: str | None
    added: int = 0
    dropped: int = 0
    commits: list[str] = field(default_factory=list)
    tag: str = ""  # The text of an annotated tag.
    # What differs between the old commit and the new, beyond the versions in new commits.
    versions: list[FileVersion] = field(default_factory=list)


@dataclass
class History:
    folder: str
    checkout: str
    ref_updates: list[RefUpdate]
    commits: dict[str, Commit] = field(default_factory=dict)
    staged: list[FileVersion] = field(default_factory=list)
    # The type and size of each object that the refs and the index reach, and that the user's refs do not.
    reached: dict[str, tuple[str, int]] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)  # Of each version's content.
    unchecked_reason: str = ""  # Why it could not be checked in full.

    def path_of(self, file: FileVersion) -> str:
        return f"{self.checkout}/{file.path}"

    @property
    def versions(self) -> list[FileVersion]:
        return [*(file for commit in self.commits.values() for file in commit.versions), *self.staged]


def read_history(
    scratch: ScratchRepo, ref_updates: list[RefUpdate], indexes: Iterable[IndexChange]
) -> History:
    ordered = sorted(ref_updates, key=lambda update: (not update.name.startswith("refs/heads/"), update.name))
    history = History(scratch.repository, checkout_of(scratch.repository, scratch.host), ordered)
    try:
        for index in indexes:
            for path, entries in sorted(index.updates.items()):
                old = index.before[path][0].split()[:2] if path in index.before else []
                new = [entry.split()[:2] for entry in entries] or [[NO_MODE, ""]]
                history.staged += [FileVersion(path, *each, *old) for each in new]
        _read_commits(scratch, history)
    except GitError as error:
        history.unchecked_reason = f"its commits could not be checked ({error})"
    return history


def checkout_of(folder: str, host: NoFollowTree) -> str:
    """The folder that a git folder's paths count from. If it names none in the workspace, that stands in."""
    checkout = os.path.dirname(folder) if folder.endswith("/.git") else git.checkout_of(folder)
    return checkout if checkout and host.contains(checkout) and folder not in host.roots else host.roots[0]


def _read_commits(scratch: ScratchRepo, history: History) -> None:
    updates, own = history.ref_updates, refs.HostRefs(scratch.host).values(scratch.repository)
    tips, known = _ids(update.new for update in updates), _ids(own.values())
    staged = _ids(file.id for file in history.staged if file.mode != GITLINK_MODE)
    if tips or staged:
        # This is a connectivity check too: it fails if the new commits or the index need a missing object.
        missing = "--missing=allow-any" if scratch.is_partial else "--missing=error"
        listed = _rev_list(scratch, tips | staged, known, "--objects", "--no-object-names", missing)
        history.reached = scratch.describe(listed.split())
    new = _graph(scratch, tips, known, f"--max-count={_MAX_COMMITS + 1}")
    if len(new) > _MAX_COMMITS:
        history.unchecked_reason = f"it gains more than {_MAX_COMMITS:,} commits, too many to check"
    moved = {update.name for update in updates}
    remaining = tips | _ids(value for name, value in own.items() if name not in moved)
    peeled = scratch.peel(_ids(value for update in updates for value in (update.old, update.new)))
    lost = _graph(scratch, _ids(update.old for update in updates if update.new not in peeled), remaining)
    for update in updates:
        old_commit, new_commit = peeled.get(update.old or ""), peeled.get(update.new or "")
        if old_commit and new_commit:
            sides = scratch.git("rev-list", "--left-right", f"{old_commit}...{new_commit}").split()
            update.commits = [side[1:] for side in sides if side[0] == ">"]
            update.dropped = len(sides) - len(update.commits)
            update.versions = _differences(scratch, {new_commit: [old_commit]}).get(new_commit, [])
        else:
            update.commits, update.dropped = _reachable(new, new_commit), len(_reachable(lost, old_commit))
        update.added = len(update.commits)
        update.commits = [each for n, each in enumerate(update.commits) if each in new or n < _MAX_COMMITS]
        if update.new and history.reached.get(update.new, ("",))[0] == "tag":
            update.tag = scratch.git("cat-file", "tag", update.new)
    listed_ids = [*new, *(each for update in updates for each in update.commits)]
    listed_ids += [update.old for update in updates if update.old and update.old in lost]
    history.commits = _describe_commits(scratch, listed_ids)
    for commit, versions in _differences(scratch, new).items():
        history.commits[commit].versions = versions
    in_commits = {file[:3] for commit in history.commits.values() for file in commit.versions}
    for update in updates:
        update.versions = [file for file in update.versions if file[:3] not in in_commits]
    ids = _ids(file.id for file in (*history.versions, *(file for each in updates for file in each.versions)))
    history.sizes = {each: size for each, (_, size) in scratch.describe(ids).items()}


def _rev_list(scratch: ScratchRepo, tips: set[str], excluded: set[str], *options: str) -> str:
    revisions = "".join(f"{tip}\n" for tip in sorted(tips)) + "".join(f"^{tip}\n" for tip in excluded)
    return scratch.git("rev-list", *options, "--stdin", input_text=revisions) if tips else ""


def _graph(scratch: ScratchRepo, tips: set[str], excluded: set[str], *options: str) -> Graph:
    lines = _rev_list(scratch, tips, excluded, "--parents", "--topo-order", *options).splitlines()
    return {commit: parents for commit, *parents in map(str.split, lines)}


def _reachable(graph: Graph, tip: str | None) -> list[str]:
    found, pending = dict[str, None](), [tip]
    while pending:
        if (commit := pending.pop()) in graph and commit not in found:
            found[commit] = None
            pending += reversed(graph[commit])
    return list(found)


def _describe_commits(scratch: ScratchRepo, ids: list[str]) -> dict[str, Commit]:
    options = ("-z", "--no-walk=unsorted", "--format=%H%n%an%n%B", "--stdin")
    log = scratch.git("log", *options, input_text="\n".join(dict.fromkeys(ids)) + "\n") if ids else ""
    records = ([*record.split("\n", 2), "", ""] for record in log.split("\0")[:-1])
    described = {record[0]: Commit(record[0], record[1], record[2]) for record in records}
    return {commit: described.get(commit) or Commit(commit, "", "") for commit in ids}


def _differences(scratch: ScratchRepo, commits: Graph) -> dict[str, list[FileVersion]]:
    """What each commit changes from its first parent."""
    options = ("-r", "-z", "--root", "--raw", "--no-abbrev", "--no-renames", "--ignore-submodules=none")
    pairs = "".join(" ".join([commit, *parents[:1]]) + "\n" for commit, parents in commits.items())
    listing = pairs and scratch.git(
        "diff-tree", *options, "--stdin", input_text=pairs, max_bytes=_MAX_LISTING_BYTES
    )
    found: dict[str, list[FileVersion]] = {}
    words, current = iter(listing.split("\0")[:-1]), list[FileVersion]()
    for word in words:
        if word.startswith(":"):
            old_mode, mode, old_id, new_id, _ = word[1:].split()
            current.append(FileVersion(os.path.normpath(next(words)), mode, new_id, old_mode, old_id))
        else:
            current = found.setdefault(word, [])
    return found


def _ids(values: Iterable[str | None]) -> set[str]:
    return {value for value in values if value and refs.ID.fullmatch(value)}
