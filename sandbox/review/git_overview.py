"""Git's part of a diff: refs, commits, the index, and every version of a file that only they hold."""

import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from sandbox.review.classify import ClassifiedChanges
from sandbox.review.content import MAX_SHOWN_BYTES
from sandbox.review.entries import GITLINK_MODE, LINK_MODE, NO_MODE, Change, Entry
from sandbox.review.git import reflog
from sandbox.review.git.history import Commit, FileVersion, History
from sandbox.review.git.versions import VersionMatcher
from sandbox.review.patches import quote

_MAX_REPEATED = 20  # How many commits a ref lists, of those that an earlier ref has listed.
Holder = tuple[str | None, str | None]


class GitVersion(NamedTuple):
    repository: str
    commit: str | None
    ref: str | None  # If neither is set, the version is in the index.
    change: Change


class GitOverview:
    """`files` are the changes that the diff shows anyway."""

    def __init__(self, classified: ClassifiedChanges, histories: list[History], files: list[Change]) -> None:
        self._classified, self._histories = classified, histories
        self._files = {change.path: change for change in files}

    def refs(self) -> list[dict[str, Any]]:
        found, listed = [], set[str]()
        for history in self._histories:
            for update in history.ref_updates:
                ids = [
                    each for n, each in enumerate(update.commits) if n < _MAX_REPEATED or each not in listed
                ]
                listed.update(ids)
                found.append(
                    {
                        "repository": self._classified.display_path(history.folder),
                        **{
                            key: getattr(update, key)
                            for key in ("name", "old", "new", "added", "dropped", "tag")
                        },
                        "old_subject": _subject(history.commits.get(update.old or ""))
                        if update.dropped
                        else "",
                        "commits": [
                            _commit(history.commits[each]) for each in ids if each in history.commits
                        ],
                    }
                )
        return found

    def staged(self) -> list[dict[str, Any]]:
        return [
            {
                "repository": self._classified.display_path(history.folder),
                "paths": sorted({file.path for file in history.staged}),
            }
            for history in self._histories
            if history.staged
        ]

    @cached_property
    def versions(self) -> list[GitVersion]:
        """The versions in new commits, oldest first, and in the index, that differ from the files shown."""
        return [version for history in self._histories for version in self._versions(history)]

    def _versions(self, history: History) -> Iterator[GitVersion]:
        scratch = self._classified.scratch_repo(history.folder)
        matcher = VersionMatcher(history, scratch)
        holders: list[tuple[Holder, list[FileVersion]]] = [
            *(((commit.id, None), commit.versions) for commit in reversed(history.commits.values())),
            *(((None, update.name), update.versions) for update in history.ref_updates),
            ((None, None), history.staged),
        ]
        unseen = [
            (holder, file)
            for holder, files in holders
            for file in files
            if not matcher.is_result_of(self._files.get(history.path_of(file)), file)
        ]
        ids = {each for _, file in unseen for each in (file.id, file.old_id) if each}
        stored = scratch.store_blobs(ids, MAX_SHOWN_BYTES)

        def entry(mode: str, blob_id: str) -> Entry | None:
            if mode == NO_MODE:
                return None
            if mode == GITLINK_MODE:
                return scratch.blobs.add(f"Subproject commit {blob_id}\n".encode())
            blob = stored.get(blob_id, Entry("file"))  # A partial clone lacks some.
            if mode == LINK_MODE:
                return Entry("link", value=os.fsdecode(scratch.blobs.read(blob, 4096)))
            return blob._replace(mode=int(mode, 8) & 0o777)

        for holder, file in unseen:
            entries = entry(file.old_mode, file.old_id), entry(file.mode, file.id)
            yield GitVersion(history.folder, *holder, Change(history.path_of(file), *entries))

    def lines(self, diffs: Iterator[list[str]]) -> Iterator[str]:
        """The text of the commits, tags and reflogs. `diffs` has the lines for each of `versions`."""
        by_holder, printed = defaultdict[tuple[str, str | None, str | None], list[str]](list), set[Change]()
        for version, lines in zip(self.versions, diffs, strict=True):
            name = quote(self._classified.display_path(version.change.path))
            by_holder[version[:3]] += [f"As above: {name}"] if version.change in printed else lines
            printed.add(version.change)
        for history in self._histories:
            for commit in reversed(history.commits.values()):
                lines = by_holder[history.folder, commit.id, None]
                if lines or (commit.id in history.reached and "\n" in commit.message.strip()):
                    yield from (*_text(f"commit {commit.id}", commit.message), *lines)
            for update in history.ref_updates:
                if (lines := by_holder[history.folder, None, update.name]) or update.tag:
                    yield from (*_text(f"ref {update.name}", update.tag), *lines)
            if lines := by_holder[history.folder, None, None]:
                yield from (
                    *_text(f"index of {quote(self._classified.display_path(history.folder))}", ""),
                    *lines,
                )
        yield from self._reflogs()

    def _reflogs(self) -> Iterator[str]:
        classified, folders = self._classified, {history.folder for history in self._histories}
        for path, change in classified.changes.items():
            if classified.roles[path] == "log" and classified.git.common_dir_of(change) in folders:
                added = b"".join(reflog.added(change, classified.blobs))
                title = f"reflog {quote(classified.display_path(path))}"
                yield from _text(title, os.fsdecode(added)) if added else ()


def _text(title: str, text: str) -> Iterator[str]:
    """The indent keeps a message from passing for a part of the diff."""
    yield from ("", title)
    yield from (f"    {line}" for line in text.strip("\n").split("\n") if text)


def _commit(commit: Commit) -> dict[str, Any]:
    return {
        "id": commit.id,
        "author": commit.author,
        "subject": _subject(commit),
        "message": commit.message,
        "files": sorted({file.path for file in commit.versions}),
    }


def _subject(commit: Commit | None) -> str:
    return commit.message.strip().partition("\n")[0] if commit else ""
