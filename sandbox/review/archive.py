"""Held changes as one file, for a workspace with the same content on another machine.

The file is a line of JSON, then the blobs that it lists, end to end. Whoever made it may be hostile.
"""

import json
import os
import shutil
from pathlib import Path
from typing import Annotated, BinaryIO, Literal

from pydantic import BaseModel, Field, ValidationError

from sandbox.filesystem import git
from sandbox.filesystem.mounts import ancestors, within
from sandbox.review.collect import collect_changes
from sandbox.review.entries import Change, Entry, is_a
from sandbox.review.git import refs
from sandbox.review.safe_fs import digest
from sandbox.review.store import VERSION, ChangeStore, Manifest, check_version
from sandbox.util import paths
from sandbox.util.errors import SandboxError

_LARGEST_HEADER = 256 << 20


class _Version(BaseModel):
    v: int


class _Header(_Version):
    # A root's number, and a change whose path starts at that root.
    changes: list[tuple[Literal[0, 1], Change]]
    blobs: dict[Annotated[str, Field(pattern=r"^[0-9a-f]{20}$")], Annotated[int, Field(ge=0)]]


def pack(shelf: ChangeStore, file: Path) -> None:
    if not shelf.exists():
        raise SandboxError(f"run {shelf.run} holds no changes")
    with shelf.locked(), open(file, "wb") as archive:
        manifest = collect_changes(shelf)
        changes = []
        for change in manifest.pending:
            root = max((root for root in manifest.roots if within(change.path, root)), key=len)
            changes.append((manifest.roots.index(root), change._replace(path=change.path[len(root) + 1 :])))
        kept = {e.blob: e for _, change in changes for e in (change.before, change.after) if e and e.blob}
        sizes = {name: os.stat(shelf.blobs.path(entry)).st_size for name, entry in kept.items()}
        archive.write(json.dumps({"v": VERSION, "changes": changes, "blobs": sizes}).encode() + b"\n")
        for entry in kept.values():
            with shelf.blobs.open(entry) as content:
                shutil.copyfileobj(content, archive)


def unpack(file: Path, shelf: ChangeStore, workspace: str) -> None:
    roots = [workspace, *filter(None, [git.shared_dir(workspace)])]
    with open(file, "rb") as archive:
        try:
            data = json.loads(archive.readline(_LARGEST_HEADER))
            check_version(_Version.model_validate(data).v, f"the changes in {file}")
            header = _Header.model_validate(data)
            changes = _placed(header, roots)
            if sum(header.blobs.values()) != os.fstat(archive.fileno()).st_size - archive.tell():
                raise ValueError("its length is wrong")
        except (ValueError, RecursionError) as error:
            why = "its list of changes is malformed" if isinstance(error, ValidationError) else error
            raise SandboxError(f"{file} is not a sound archive of changes: {why}") from None
        paths.make_private(shelf.folder.parent)
        shelf.folder.mkdir(0o700)
        try:
            with shelf.locked():
                _extract(archive, header, shelf)
                shelf.keep(Manifest(roots, [_checked(change, shelf) for change in changes]))
        except BaseException:
            shelf.erase()
            raise


def _placed(header: _Header, roots: list[str]) -> list[Change]:
    changes: dict[str, Change] = {}
    for number, change in header.changes:
        os.fsencode(change.path)
        if (
            "\0" in change.path
            or not {"", ".", ".."}.isdisjoint(change.path.split("/"))
            or number >= len(roots)
        ):
            raise ValueError(f"{change.path!r} is not a path in the workspace")
        entries = [entry for entry in (change.before, change.after) if entry]
        whole = not (change.after and change.after.kind == "file") or change.after.blob
        if not (entries and whole and all(_is_sound(entry, header) for entry in entries)):
            raise ValueError(f"the entry for {change.path!r} is malformed")
        if is_a("special", change.after) or ("ref" in change.kinds and len(change.kinds) > 1):
            raise ValueError(f"the entry for {change.path!r} is of an impossible kind")
        path = f"{roots[number]}/{change.path}"
        changes[path] = Change(path, change.before, change.after, change.contested)
    leaves = {
        path for path, c in changes.items() if not is_a("folder", c.after) and (c.after or c.kinds != {"ref"})
    }
    for path, change in changes.items():
        if path in roots or (change.after and not leaves.isdisjoint(ancestors(path))):
            raise ValueError(f"{path!r} does not lie in a folder")
    return sorted(changes.values(), key=lambda change: change.path.split("/"))


def _is_sound(entry: Entry, header: _Header) -> bool:
    if b"\0" in os.fsencode(entry.value) or not 0 <= entry.mode <= 0o7777:
        return False
    if entry.kind == "file":
        return header.blobs.get(entry.blob) == entry.size if entry.blob else bool(entry.value)
    return not entry.blob and {"ref": refs.is_value(entry.value), "link": bool(entry.value)}.get(
        entry.kind, True
    )


def _extract(archive: BinaryIO, header: _Header, shelf: ChangeStore) -> None:
    paths.make_private(shelf.blobs.folder)
    for name, size in header.blobs.items():
        with open(shelf.blobs.folder / name, "xb") as blob:
            while size and (piece := archive.read(min(size, 1 << 20))):
                size -= blob.write(piece)


def _checked(change: Change, shelf: ChangeStore) -> Change:
    """A digest is taken afresh, so that the old content which a diff shows is what `apply` compares."""

    def checked(entry: Entry | None) -> Entry | None:
        if not (entry and entry.blob):
            return entry
        with shelf.blobs.open(entry) as content:
            return entry._replace(value=digest(content))

    return change._replace(before=checked(change.before), after=checked(change.after))
