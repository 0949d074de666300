"""What a run did to one repository, told as commits."""

import os
from dataclasses import dataclass, field
from typing import NamedTuple

from sandbox.review.entries import Change
from sandbox.review.git import refs
from sandbox.review.git.index import Staging
from sandbox.review.git.scratch_repo import GitError, ScratchRepo

MOST_COMMITS = 1000
_MOST_TOLD = 20  # Refs for each repository, and commits for each ref.


class Carried(NamedTuple):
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
class Move:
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
    moves: list[Move] = field(default_factory=list)
    staged: list[str] = field(default_factory=list)
    carried: set[Carried] = field(default_factory=set)
    doubt: str = ""  # Why it could not be checked in full.


def read_history(
    bench: ScratchRepo, moves: dict[str, Change], indexes: list[Change], logged: set[str]
) -> History:
    """`moves` has each ref's change by its name. `logged` has the stashes, which only a reflog names."""
    history = History(bench.repository)
    for name, change in sorted(
        moves.items(), key=lambda pair: (not pair[0].startswith("refs/heads/"), pair[0])
    ):
        old, new = (entry and entry.value for entry in (change.before, change.after))
        history.moves.append(Move(change.path, name, old, new))
    try:
        for change in indexes:
            for path, entries in Staging(change, bench).wanted.items():
                history.staged.append(path)
                history.carried |= {Carried(path, *about.split()[:2]) for about in entries}
        _read_commits(bench, history, logged)
    except GitError as error:
        history.doubt = f"its commits could not be checked ({error})"
    return history


def _read_commits(bench: ScratchRepo, history: History, logged: set[str]) -> None:
    known = "".join(f"^{tip}\n" for tip in refs.HostRefs(bench.host).tips(bench.repository))
    tips = "".join(f"{tip}\n" for tip in {*logged, *(move.new for move in history.moves)} if _is_id(tip))
    staged = "".join(f"{file.id}\n" for file in history.carried if file.mode != "160000")
    if not tips + staged:
        commits = []
    else:
        missing = "--missing=allow-any" if bench.is_partial else "--missing=error"
        bench.git("rev-list", "--objects", "--quiet", missing, "--stdin", given=tips + staged + known)
        commits = bench.git(
            "rev-list", f"--max-count={MOST_COMMITS + 1}", "--stdin", given=tips + known
        ).split()
    if len(commits) > MOST_COMMITS:
        history.doubt = f"it gains more than {MOST_COMMITS:,} commits, too many to check"
    files = _files(bench, commits[:MOST_COMMITS])
    history.carried.update(*files.values())
    for move in history.moves[:_MOST_TOLD]:
        if _is_id(move.old):
            others = (
                f"^{move.new}\n" if _is_id(move.new) else known.replace(f"^{move.old}\n", "") + _not(tips)
            )
            move.dropped = int(bench.git("rev-list", "--count", "--stdin", given=f"{move.old}\n{others}"))
        if _is_id(move.new):
            span = f"{move.new}\n" + (f"^{move.old}\n" if _is_id(move.old) else known)
            move.added = int(bench.git("rev-list", "--count", "--stdin", given=span))
            told = bench.git("log", "-z", f"-{_MOST_TOLD}", "--format=%H%n%an%n%s", "--stdin", given=span)
            for record in told.split("\0")[:-1]:
                commit, author, subject = [*record.split("\n", 2), "", ""][:3]
                paths = sorted({file.path for file in files.get(commit, ())})
                move.commits.append(Commit(commit, author[:100], subject[:200], paths))


def _files(bench: ScratchRepo, commits: list[str]) -> dict[str, list[Carried]]:
    files: dict[str, list[Carried]] = {}
    if commits:
        options = ("-r", "-m", "-z", "--root", "--raw", "--no-abbrev", "--no-renames", "--stdin")
        words = iter(bench.git("diff-tree", *options, given="\n".join(commits) + "\n").split("\0")[:-1])
        current: list[Carried] = []
        for word in words:
            if word.startswith(":"):
                _, mode, _, blob, _ = word.split()
                current.append(Carried(os.path.normpath(next(words)), mode, blob))
            else:
                current = files.setdefault(word, [])
    return files


def _not(tips: str) -> str:
    return "".join(f"^{tip}\n" for tip in tips.split())


def _is_id(value: str | None) -> bool:
    return bool(value and refs.ID.fullmatch(value))
