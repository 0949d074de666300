"""A run's git objects: which are forged, and which files hold a given set of them and no others.

Git trusts the name of an object file on disk, so a forged one could stand in for other content.
"""

import hashlib
import io
import os
import re
import zlib
from collections.abc import Iterable, Set
from typing import BinaryIO

from sandbox.review.entries import Change
from sandbox.review.git.scratch_repo import GitError, ScratchRepo
from sandbox.review.safe_fs import NoFollowTree, digest

_LOOSE = re.compile(r"/objects/([0-9a-f]{2})/([0-9a-f]+)\Z")
_CHUNK_BYTES = 1 << 20
_MAX_INDEX_BYTES = 256 << 20


def forged(changes: Iterable[Change], scratch: ScratchRepo) -> set[str]:
    """The paths of the objects that must not be applied. `scratch` must include the same changes."""
    added = {change.path: change.after for change in changes if change.after}
    invalid = set()
    for path, entry in added.items():
        stem, suffix = os.path.splitext(path)
        with scratch.blobs.open(entry) as file:
            if loose := _LOOSE.search(path):
                valid = _loose_id(file, scratch.hash) == loose[1] + loose[2]
            elif path.startswith(f"{scratch.repository}/lfs/"):
                valid = digest(file) == os.path.basename(path)
            elif suffix == ".pack":
                valid = f"{stem}.idx" in added and _is_valid_pack(scratch, os.path.basename(path))
                invalid |= set() if valid else {f"{stem}.idx"} & added.keys()
            else:
                valid = suffix != ".idx" or f"{stem}.pack" in added
        invalid |= set() if valid else {path}
    return invalid


def blob_id(content: bytes | BinaryIO, algorithm: str) -> str:
    """The id that git gives to this content."""
    file = io.BytesIO(content) if isinstance(content, bytes) else content
    hasher = hashlib.new(algorithm, b"blob %d\0" % file.seek(0, os.SEEK_END), usedforsecurity=False)
    file.seek(0)
    while chunk := file.read(_CHUNK_BYTES):
        hasher.update(chunk)
    return hasher.hexdigest()


def is_storage(path: str) -> bool:
    return bool(_LOOSE.search(path)) or path.endswith((".pack", ".idx"))


def only(changes: list[Change], wanted: Set[str], scratch: ScratchRepo) -> tuple[list[Change], set[str]]:
    """Changes that add those `wanted` objects that `changes` have, and their ids.

    A pack that has other objects too, as after `git gc`, is replaced by a smaller one.
    """
    by_path, taken, ids = {change.path: change for change in changes}, list[Change](), set[str]()
    for path, change in by_path.items():
        if (loose := _LOOSE.search(path)) and loose[1] + loose[2] in wanted:
            taken.append(change)
            ids.add(loose[1] + loose[2])
        elif (stem := path.removesuffix(".pack")) != path and (index := by_path.get(f"{stem}.idx")):
            content = scratch.blobs.read(index.after, _MAX_INDEX_BYTES)
            listing = scratch.git("show-index", input_text=os.fsdecode(content))
            packed = {line.split()[1] for line in listing.splitlines()}
            if needed := packed & wanted:
                pack = [change, index] if needed == packed else _repack(needed, scratch)
                if scratch.is_partial and f"{stem}.promisor" in by_path:
                    marker = pack[0].path.removesuffix(".pack") + ".promisor"
                    pack.append(Change(marker, None, scratch.blobs.add(b"")))
                taken += pack
                ids |= needed
    return taken, ids


def _repack(ids: set[str], scratch: ScratchRepo) -> list[Change]:
    """With one thread the result, and so its name, is the same for `diff` and for `apply`."""
    listing = "".join(f"{each}\n" for each in sorted(ids))
    name = scratch.git("pack-objects", "-q", "--threads=1", "pack", input_text=listing).strip()
    changes = []
    with NoFollowTree({(folder := f"{scratch.repository}/objects/pack"): str(scratch.files)}) as files:
        for path in (f"{folder}/pack-{name}.pack", f"{folder}/pack-{name}.idx"):
            if entry := files.entry(path):
                changes.append(Change(path, None, scratch.blobs.link(files, path, entry)))
    return changes


def _loose_id(file: BinaryIO, algorithm: str) -> str | None:
    """A loose object's real id, or None if it is malformed. Chunks keep a zlib bomb from filling memory."""
    hasher, stream = hashlib.new(algorithm), zlib.decompressobj()
    try:
        while not stream.eof:
            compressed = stream.unconsumed_tail or file.read(_CHUNK_BYTES)
            hasher.update(chunk := stream.decompress(compressed, _CHUNK_BYTES))
            if not (compressed or chunk):
                return None
    except zlib.error:
        return None
    return None if stream.unused_data or file.read(1) else hasher.hexdigest()


def _is_valid_pack(scratch: ScratchRepo, name: str) -> bool:
    try:
        scratch.git("index-pack", "--verify", str(scratch.git_dir / "objects/pack" / name))
    except GitError:
        return False
    return True
