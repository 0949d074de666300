"""Merging a run's edit of a file with the user's, for `apply --merge`."""

import os
import stat

from sandbox.review.blobs import MAX_ORIGINAL_BYTES
from sandbox.review.classify import ClassifiedChanges
from sandbox.review.conflicts import ConflictState
from sandbox.review.entries import Change, Entry, is_a
from sandbox.review.git.scratch_repo import GitError

_MAX_CONFLICTS = 127  # The exit status of `git merge-file` is their number, up to this.


def obstacle(change: Change, state: ConflictState, classified: ClassifiedChanges) -> str:
    """Why a conflict cannot be merged, short of trying. It is "" if it may be."""
    entries = (change.before, change.after, state.current)
    if not all(is_a("file", entry) for entry in entries) or classified.is_git_data(change):
        return "only edits to a file can be merged"
    if change.contested or not (change.before and change.before.blob):
        return "the content that the run started from is not known"
    if any(entry and entry.size > MAX_ORIGINAL_BYTES for entry in entries):
        return "it is too large to merge"
    return ""


def merge(change: Change, state: ConflictState, classified: ClassifiedChanges) -> Entry | str:
    """The file with both edits, or else the reason why there is none."""
    if reason := obstacle(change, state, classified):
        return reason
    assert change.before and change.after and state.current
    blobs, scratch = classified.blobs, classified.scratch_repo("")
    mode = state.current.mode if change.after.mode == change.before.mode else change.after.mode
    if mode & ~change.after.mode & (stat.S_ISUID | stat.S_ISGID):
        return "it is setuid or setgid now"
    own = classified.host.read(change.path, MAX_ORIGINAL_BYTES)
    base, theirs = (blobs.read(entry, MAX_ORIGINAL_BYTES) for entry in (change.before, change.after))
    if base in (own, theirs):  # One side changed only the mode.
        content = theirs if own == base else own
    elif any(b"\0" in side[:8000] for side in (own, base, theirs)):
        return "git cannot merge a file that has a NUL"
    else:
        names = [scratch.folder / name for name in ("own", "base", "theirs")]
        for name, side in zip(names, (own, base, theirs), strict=True):
            name.write_bytes(side)
        try:
            content = os.fsencode(scratch.git("merge-file", "--stdout", "--quiet", *map(str, names)))
        except GitError as error:
            return "the edits overlap" if 0 < error.status <= _MAX_CONFLICTS else str(error)
    return blobs.add(content, mode)._replace(written=change.after.written)
