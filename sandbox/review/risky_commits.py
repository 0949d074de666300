"""What would be flagged as a file must not be smuggled in through a commit, where a checkout or a push would use it."""

import os
from collections.abc import Callable

from sandbox.review import bytecode
from sandbox.review.content import MAX_SHOWN_BYTES
from sandbox.review.entries import LINK_MODE, NO_MODE, Change, Entry, git_mode
from sandbox.review.git.history import FileVersion, History
from sandbox.review.git.objects import blob_id
from sandbox.review.git.scratch_repo import ScratchRepo
from sandbox.review.risky_paths import RiskyPaths

_MAX_LINKS = 200


def reason(
    history: History, scratch: ScratchRepo, risky_paths: RiskyPaths, unflagged: Callable[[str], Change | None]
) -> str:
    """Why the new commits or the index are risky, or "" if they are not."""
    versions = set(history.versions)
    links = {file.id for file in versions if file.mode == LINK_MODE}
    if len(links) > _MAX_LINKS:
        return "its commits hold too many symlinks to check"
    targets, risky = scratch.store_blobs(links, 4096), dict[str, str]()
    for file in versions:
        path, is_link = f"{history.checkout}/{file.path}", file.mode == LINK_MODE
        if ".." in file.path.split("/"):
            risky[file.path] = "it leaves the workspace"
            continue
        target = os.fsdecode(scratch.blobs.read(targets.get(file.id), 4096)).split("\0")[0]
        entry = Entry("link", value=target or "/") if is_link else Entry("file", int(file.mode, 8) & 0o777)
        if flag := risky_paths.check(path, entry):
            why = flag.reason
        elif file.mode != NO_MODE and bytecode.is_cache(file.path):
            why = "it is byte code"
        elif history.reached.get(file.id, ("", 0))[1] > MAX_SHOWN_BYTES:
            is_listed = (change := unflagged(path)) and has_version(change, file, scratch)
            why = "" if is_listed else "it is too large for a diff to show"
        else:
            continue
        if why and not _workspace_has(path, file, scratch):
            risky[file.path] = why
    named = ", ".join(f"{path} ({why})" for path, why in sorted(risky.items()))
    return named and f"its commits or its index change {named}"


def has_version(change: Change, file: FileVersion, scratch: ScratchRepo) -> bool:
    """Whether a held change leaves exactly this version of the file."""
    after = change.after
    if git_mode(after) != file.mode:
        return False
    if not after or after.kind != "file":
        return file.mode == NO_MODE or bool(
            after and blob_id(os.fsencode(after.value), scratch.hash) == file.id
        )
    with scratch.blobs.open(after) as content:
        return blob_id(content, scratch.hash) == file.id


def _workspace_has(path: str, file: FileVersion, scratch: ScratchRepo) -> bool:
    """Whether the workspace already has exactly this version of the file."""
    entry = scratch.host.entry(path)
    if not entry or entry.kind != "file":
        return has_version(Change(path, None, entry), file, scratch)
    with scratch.host.open(path) as content:
        return git_mode(entry) == file.mode and blob_id(content, scratch.hash) == file.id
