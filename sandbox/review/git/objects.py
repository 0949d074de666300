"""Checking that a git object is what its name says. Git takes that on trust for a file on disk."""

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
_PIECE = 1 << 20


def forged(changes: Iterable[Change], bench: ScratchRepo) -> set[str]:
    """The paths of the objects that must not land. The bench must have been given the same changes."""
    added = {change.path: change.after for change in changes if change.after}
    bad = set()
    for path, entry in added.items():
        stem, suffix = os.path.splitext(path)
        with bench.blobs.open(entry) as file:
            if loose := _LOOSE.search(path):
                sound = _loose_id(file, bench.hash) == loose[1] + loose[2]
            elif path.startswith(f"{bench.repository}/lfs/"):
                sound = digest(file) == os.path.basename(path)
            elif suffix == ".pack":
                sound = f"{stem}.idx" in added and _is_sound_pack(bench, os.path.basename(path))
                bad |= set() if sound else {f"{stem}.idx"} & added.keys()
            else:
                sound = suffix != ".idx" or f"{stem}.pack" in added
        bad |= set() if sound else {path}
    return bad


def _loose_id(file: BinaryIO, algorithm: str) -> str | None:
    total, stream = hashlib.new(algorithm), zlib.decompressobj()
    try:
        while not stream.eof:
            given = stream.unconsumed_tail or file.read(_PIECE)
            total.update(piece := stream.decompress(given, _PIECE))
            if not (given or piece):
                return None
    except zlib.error:
        return None
    return None if stream.unused_data or file.read(1) else total.hexdigest()


def _is_sound_pack(bench: ScratchRepo, name: str) -> bool:
    try:
        bench.git("index-pack", "--verify", str(bench.git_dir / "objects/pack" / name))
    except GitError:
        return False
    return True
