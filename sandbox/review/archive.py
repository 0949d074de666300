"""Packing held changes into one file, to apply them to a copy of the workspace on another machine.

The file is a line of JSON, followed by the blobs that it lists. An archive is untrusted input: `unpack`
checks it for path traversal, writes through symlinks, and sizes or digests that do not match the content.
"""

import json
import os
import shutil
from pathlib import Path
from typing import Annotated, BinaryIO, Literal

from pydantic import BaseModel, Field, ValidationError

from sandbox.filesystem import git
from sandbox.policy.taint import Taint
from sandbox.review.collect import collect_changes
from sandbox.review.entries import Change, Entry, is_a
from sandbox.review.git import refs
from sandbox.review.safe_fs import digest
from sandbox.review.store import ChangeStore, Manifest, check_version, explain_os_errors
from sandbox.util import paths
from sandbox.util.errors import SandboxError
from sandbox.util.pathnames import topmost_of, within

VERSION = 1
_MAX_HEADER_BYTES = 256 << 20


class _Versioned(BaseModel):
    v: int


class _ArchiveHeader(_Versioned):
    # An index into `Manifest.roots`, and a change whose path is relative to that root.
    changes: list[tuple[Literal[0, 1], Change]]
    # Each blob's size. The name becomes a file name in the store, so the pattern blocks path traversal.
    blobs: dict[Annotated[str, Field(pattern=r"^[0-9a-f]{20}$")], Annotated[int, Field(ge=0)]]
    protect: list[Annotated[str, Field(pattern=r"^[^\x00]+$")]] = []


def pack(run: str, file: str | Path) -> None:
    """Write a run's held changes to one file, for `unpack` on another machine."""
    with explain_os_errors(f"pack the changes of run {run}"):
        _pack(ChangeStore(run), Path(file))


def unpack(file: str | Path, run: str, workspace: str | Path) -> None:
    """Hold the changes in a file from `pack` as those of `run`, for a workspace with the same content."""
    with explain_os_errors(f"unpack the changes of run {run}"):
        _unpack(Path(file), ChangeStore(run), os.path.realpath(workspace))


def _pack(store: ChangeStore, file: Path) -> None:
    if not store.exists():
        raise SandboxError(f"run {store.run} holds no changes")
    with store.locked(), open(file, "wb") as archive:
        manifest = collect_changes(store)
        changes = []
        for change in manifest.pending:
            root = max((root for root in manifest.roots if within(change.path, root)), key=len)
            changes.append((manifest.roots.index(root), change._replace(path=change.path[len(root) + 1 :])))
        entries = {e.blob: e for _, change in changes for e in (change.before, change.after) if e and e.blob}
        sizes = {name: os.stat(store.blobs.path(entry)).st_size for name, entry in entries.items()}
        header = {"v": VERSION, "changes": changes, "blobs": sizes, "protect": manifest.protect}
        archive.write(json.dumps(header).encode() + b"\n")
        for entry in entries.values():
            with store.blobs.open(entry) as content:
                shutil.copyfileobj(content, archive)


def _unpack(file: Path, store: ChangeStore, workspace: str) -> None:
    shared = git.shared_dir(workspace)
    roots = [
        workspace,
        *([shared] if shared and not git.is_planted_pointer(f"{workspace}/.git", Taint()) else []),
    ]
    with open(file, "rb") as archive:
        try:
            data = json.loads(archive.readline(_MAX_HEADER_BYTES))
            check_version(_Versioned.model_validate(data).v, VERSION, f"the changes in {file}")
            header = _ArchiveHeader.model_validate(data)
            changes = _validated_changes(header, roots)
            if sum(header.blobs.values()) != os.fstat(archive.fileno()).st_size - archive.tell():
                raise ValueError("its length is wrong")
        except (ValueError, RecursionError) as error:
            reason = "its list of changes is malformed" if isinstance(error, ValidationError) else error
            raise SandboxError(f"{file} is not a sound archive of changes: {reason}") from None
        paths.make_private(store.folder.parent)
        store.folder.mkdir(0o700)
        try:
            with store.locked():
                _extract(archive, header, store)
                changes = [_with_digests(change, store) for change in changes]
                store.save_and_prune(
                    Manifest(roots, changes, search_path=os.get_exec_path(), protect=header.protect)
                )
        except BaseException:
            store.delete()
            raise


def _validated_changes(header: _ArchiveHeader, roots: list[str]) -> list[Change]:
    """The header's changes with absolute paths. Raises `ValueError` if any is unsafe or inconsistent."""
    changes: dict[str, Change] = {}
    for number, change in header.changes:
        os.fsencode(change.path)  # Raises a ValueError if no file can have this name.
        if (
            "\0" in change.path
            or not {"", ".", ".."}.isdisjoint(change.path.split("/"))
            or number >= len(roots)
        ):
            raise ValueError(f"{change.path!r} is not a path in the workspace")
        entries = [entry for entry in (change.before, change.after) if entry]
        has_content = not (change.after and change.after.kind == "file") or change.after.blob
        if not (entries and has_content and all(_is_valid_entry(entry, header) for entry in entries)):
            raise ValueError(f"the entry for {change.path!r} is malformed")
        if is_a("special", change.after) or ("ref" in change.kinds and len(change.kinds) > 1):
            raise ValueError(f"the entry for {change.path!r} is of an impossible kind")
        path = f"{roots[number]}/{change.path}"
        changes[path] = Change(path, change.before, change.after, change.contested)
    # Nothing may be written below a path that the archive deletes, or makes a file or a symlink.
    in_leaf = topmost_of(
        path for path, c in changes.items() if not is_a("folder", c.after) and (c.after or c.kinds != {"ref"})
    )
    for path, change in changes.items():
        if path in roots or (change.after and in_leaf(os.path.dirname(path))):
            raise ValueError(f"{path!r} does not lie in a folder")
    return sorted(changes.values(), key=lambda change: change.path.split("/"))


def _is_valid_entry(entry: Entry, header: _ArchiveHeader) -> bool:
    if b"\0" in os.fsencode(entry.value) or not 0 <= entry.mode <= 0o7777:
        return False
    if entry.kind == "file":
        return header.blobs.get(entry.blob) == entry.size if entry.blob else bool(entry.value)
    has_valid_value = {"ref": refs.is_value(entry.value), "link": bool(entry.value)}.get(entry.kind, True)
    return not entry.blob and has_valid_value


def _extract(archive: BinaryIO, header: _ArchiveHeader, store: ChangeStore) -> None:
    paths.make_private(store.blobs.folder)
    for name, size in header.blobs.items():
        with open(store.blobs.folder / name, "xb") as blob:
            while size and (chunk := archive.read(min(size, 1 << 20))):
                size -= blob.write(chunk)


def _with_digests(change: Change, store: ChangeStore) -> Change:
    """Recompute the digests, so that the old content which a diff shows is what `apply` compares."""

    def with_digest(entry: Entry | None) -> Entry | None:
        if not (entry and entry.blob):
            return entry
        with store.blobs.open(entry) as content:
            return entry._replace(value=digest(content))

    return change._replace(before=with_digest(change.before), after=with_digest(change.after))
