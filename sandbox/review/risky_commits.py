"""What would be flagged as a file must not be smuggled in through a commit, where a checkout or a push would use it."""

import os
from collections.abc import Callable
from contextlib import suppress

from sandbox.review import bytecode
from sandbox.review.content import MAX_SHOWN_BYTES
from sandbox.review.entries import LINK_MODE, NO_MODE, Change, Entry
from sandbox.review.git.history import FileVersion, History
from sandbox.review.git.scratch_repo import ScratchRepo
from sandbox.review.git.versions import VersionMatcher
from sandbox.review.risky_paths import RiskyPaths
from sandbox.util.pathnames import Inherited, folders_above

_MAX_LINKS = 200


def reason(
    history: History, scratch: ScratchRepo, risky_paths: RiskyPaths, unflagged: Callable[[str], Change | None]
) -> str:
    """Why the new commits or the index are risky, or "" if they are not."""
    versions, matcher = set(history.versions), VersionMatcher(history, scratch)
    links = {file for file in versions if file.mode == LINK_MODE}
    if len({file.id for file in links}) > _MAX_LINKS:
        return "its commits hold too many symlinks to check"
    stored = scratch.store_blobs((file.id for file in links), 4096)
    targets = {
        file: os.fsdecode(scratch.blobs.read(stored.get(file.id), 4096)).split("\0")[0] for file in links
    }
    risky_paths.add_links((history.path_of(file), target) for file, target in targets.items())
    in_repository = _embedded_repositories(history, scratch)

    def why(file: FileVersion, path: str) -> str:
        mode = int(file.mode, 8) & 0o777
        entry = Entry("link", value=targets[file] or "/") if file in links else Entry("file", mode)
        if flag := risky_paths.check(path, None if file.mode == NO_MODE else entry):
            return flag.reason
        if file.mode != NO_MODE and (path.endswith("/HEAD") or in_repository(path)):
            return "it can be a part of a git repository"
        if file.mode != NO_MODE and bytecode.is_cache(file.path):
            return "it is byte code"
        is_large = history.reached.get(file.id, ("", 0))[1] > MAX_SHOWN_BYTES
        if is_large and not matcher.is_result_of(unflagged(path), file):
            return "it is too large for a diff to show"
        return ""

    risky = {}
    for file in versions:
        if ".." in file.path.split("/"):
            risky[file.path] = "it leaves the workspace"
            continue
        try:
            if (found := why(file, history.path_of(file))) and not matcher.is_in_workspace(file):
                risky[file.path] = found
        except OSError as error:
            risky[file.path] = str(error.strerror).lower()
    named = ", ".join(f"{path} ({found})" for path, found in sorted(risky.items()))
    return named and f"its commits or its index change {named}"


def _embedded_repositories(history: History, scratch: ScratchRepo) -> Callable[[str], bool]:
    """A test for paths below a folder that git would take for a bare repository, and whose config it would obey."""
    committed = folders_above(f"{history.path_of(file)}/" for file in history.versions)

    def is_repository(above: bool, folder: str) -> bool:
        def has(name: str) -> bool:
            return f"{folder}/{name}" in committed or bool(scratch.host.status(f"{folder}/{name}"))

        is_inside = folder.startswith(f"{history.checkout}/") and folder != history.folder
        return above or (is_inside and has("HEAD") and (has("objects") or has("commondir")))

    check = Inherited(False, is_repository)
    return lambda path: check(os.path.dirname(path))


def only_copies(history: History, scratch: ScratchRepo, is_changed: Callable[[str], bool]) -> set[str]:
    """The changed files whose present content is in the run's commits, and in none of the user's."""
    found, matcher = set[str](), VersionMatcher(history, scratch)
    for file in history.versions:
        with suppress(OSError):
            if file.id in history.reached and is_changed(path := history.path_of(file)):
                found |= {path} if matcher.is_in_workspace(file) else set()
    return found
