"""Detecting forged git objects, whose content does not match the hash in their name.

Git trusts the name of an object file on disk, so a forged one could stand in for other content.
"""

import hashlib
import os
import re
import zlib
from collections.abc import Iterable
from typing import BinaryIO

from sandbox.review.entries import Change
from sandbox.review.git.scratch_repo import GitError, ScratchRepo
from sandbox.review.safe_fs import digest

_LOOSE = re.compile(r"/objects/([0-9a-f]{2})/([0-9a-f]+)\Z")
_CHUNK_BYTES = 1 << 20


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
