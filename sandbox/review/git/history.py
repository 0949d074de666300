"""What a run did to one repository: the refs that it moved, its new commits, and what it staged."""

import os
from dataclasses import dataclass, field
from typing import NamedTuple

from sandbox.review.entries import Change
from sandbox.review.git import refs
from sandbox.review.git.index import IndexChange
from sandbox.review.git.scratch_repo import GitError, ScratchRepo

_MAX_COMMITS = 1000
_MAX_DETAILED = 20  # How many refs of a repository, and commits of a ref, are described.


class FileVersion(NamedTuple):
    """A version of a file in a new commit or in the index. A deletion has a mode of zeros."""

    path: str
    mode: str
    id: str


class Commit(NamedTuple):
    id: str
    author: str
    subject: str
    files: list[str]


@dataclass
class RefUpdate:
    path: str
    name: str
    old: str | None
    new: str | None
    added: int = 0
    dropped: int = 0
    commits: list[Commit] = field(default_factory=list)


@dataclass
class History:
    folder: str
    ref_updates: list[RefUpdate] = field(default_factory=list)
    staged: list[str] = field(default_factory=list)
    versions: set[FileVersion] = field(default_factory=set)
    unchecked_reason: str = ""  # Why it could not be checked in full.


def read_history(
    scratch: ScratchRepo, ref_updates: dict[str, Change], indexes: list[Change], stash_ids: set[str]
) -> History:
    """`ref_updates` maps ref names to changes. `stash_ids` are commits that only the stash reflog names."""
    history = History(scratch.repository)
    for name, change in sorted(
        ref_updates.items(), key=lambda pair: (not pair[0].startswith("refs/heads/"), pair[0])
    ):
        old, new = (entry and entry.value for entry in (change.before, change.after))
        history.ref_updates.append(RefUpdate(change.path, name, old, new))
    try:
        for change in indexes:
            for path, entries in IndexChange(change, scratch).updates.items():
                history.staged.append(path)
                history.versions |= {FileVersion(path, *entry.split()[:2]) for entry in entries}
        _read_commits(scratch, history, stash_ids)
    except GitError as error:
        history.unchecked_reason = f"its commits could not be checked ({error})"
    return history


def _read_commits(scratch: ScratchRepo, history: History, stash_ids: set[str]) -> None:
    known = "".join(f"^{tip}\n" for tip in refs.HostRefs(scratch.host).tips(scratch.repository))
    tips = "".join(
        f"{tip}\n" for tip in {*stash_ids, *(update.new for update in history.ref_updates)} if _is_id(tip)
    )
    staged = "".join(f"{file.id}\n" for file in history.versions if file.mode != "160000")
    if not tips + staged:
        commits = []
    else:
        missing = "--missing=allow-any" if scratch.is_partial else "--missing=error"
        # A connectivity check: this fails if the new commits or the index need a missing object.
        scratch.git("rev-list", "--objects", "--quiet", missing, "--stdin", input_text=tips + staged + known)
        commits = scratch.git(
            "rev-list", f"--max-count={_MAX_COMMITS + 1}", "--stdin", input_text=tips + known
        ).split()
    if len(commits) > _MAX_COMMITS:
        history.unchecked_reason = f"it gains more than {_MAX_COMMITS:,} commits, too many to check"
    files = _files_by_commit(scratch, commits[:_MAX_COMMITS])
    history.versions.update(*files.values())
    for update in history.ref_updates[:_MAX_DETAILED]:
        if _is_id(update.old):
            others = (
                f"^{update.new}\n"
                if _is_id(update.new)
                else known.replace(f"^{update.old}\n", "") + _negated(tips)
            )
            update.dropped = int(
                scratch.git("rev-list", "--count", "--stdin", input_text=f"{update.old}\n{others}")
            )
        if _is_id(update.new):
            revisions = f"{update.new}\n" + (f"^{update.old}\n" if _is_id(update.old) else known)
            update.added = int(scratch.git("rev-list", "--count", "--stdin", input_text=revisions))
            log = scratch.git(
                "log", "-z", f"-{_MAX_DETAILED}", "--format=%H%n%an%n%s", "--stdin", input_text=revisions
            )
            for record in log.split("\0")[:-1]:
                commit, author, subject = [*record.split("\n", 2), "", ""][:3]
                paths = sorted({file.path for file in files.get(commit, ())})
                update.commits.append(Commit(commit, author[:100], subject[:200], paths))


def _files_by_commit(scratch: ScratchRepo, commits: list[str]) -> dict[str, list[FileVersion]]:
    files: dict[str, list[FileVersion]] = {}
    if commits:
        options = ("-r", "-m", "-z", "--root", "--raw", "--no-abbrev", "--no-renames", "--stdin")
        words = iter(
            scratch.git("diff-tree", *options, input_text="\n".join(commits) + "\n").split("\0")[:-1]
        )
        current: list[FileVersion] = []
        for word in words:
            if word.startswith(":"):
                _, mode, _, blob, _ = word.split()
                current.append(FileVersion(os.path.normpath(next(words)), mode, blob))
            else:
                current = files.setdefault(word, [])
    return files


def _negated(tips: str) -> str:
    return "".join(f"^{tip}\n" for tip in tips.split())


def _is_id(value: str | None) -> bool:
    return bool(value and refs.ID.fullmatch(value))
