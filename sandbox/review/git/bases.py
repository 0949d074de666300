"""Recovering the content that a run started from, for a file that the user changed while it was going.

Neither an overlay nor a copy keeps that content. Git has it if the file was unmodified at the start, which the
index proves by having the same ctime, inode and size for it as our own listing.
"""

import os
import re
import stat
from collections.abc import Mapping
from contextlib import suppress

from sandbox.filesystem import git
from sandbox.review.baseline import Fingerprint
from sandbox.review.blobs import MAX_ORIGINAL_BYTES, BlobStore
from sandbox.review.entries import Entry
from sandbox.review.git import index
from sandbox.review.git.history import checkout_of
from sandbox.review.git.scratch_repo import GitError, ScratchRepo
from sandbox.review.safe_fs import NoFollowTree

_INDEX_ENTRY = re.compile(
    r"100\d{3} (?P<id>\w+) 0\t(?P<name>[^\0]+)\0 +ctime: (?P<seconds>\d+):(?P<nanoseconds>\d+)\n.*\n"
    r".*ino: (?P<inode>\d+)\n.*\n +size: (?P<size>\d+)"
)


def recover(
    host: NoFollowTree, blobs: BlobStore, originals: Mapping[str, Entry], wanted: Mapping[str, Fingerprint]
) -> dict[str, Entry]:
    """The stored content of those `wanted` files that git can supply."""
    found: dict[str, Entry] = {}
    for path, original in originals.items():
        folder, name = os.path.split(path)
        if name == "index" and original.blob:
            checkout = checkout_of(folder, host)
            inside = {path: wanted[path] for path in wanted if path.startswith(f"{checkout}/")}
            if inside:
                with suppress(GitError), ScratchRepo(host, blobs, git.common_dir(folder)) as scratch:
                    scratch.put_index(folder, blobs.read(original, index.MAX_BYTES))
                    found |= _from_index(scratch, checkout, inside)
    return found


def _from_index(scratch: ScratchRepo, checkout: str, wanted: Mapping[str, Fingerprint]) -> dict[str, Entry]:
    ids = {}
    for entry in _INDEX_ENTRY.finditer(scratch.git("ls-files", "--stage", "--debug", "-z")):
        if (path := f"{checkout}/{entry['name']}") in wanted:
            _, inode, ctime, size = wanted[path]
            cached = [int(entry[name]) for name in ("seconds", "nanoseconds", "inode", "size")]
            if cached == [*divmod(ctime, 10**9), inode & 0xFFFFFFFF, size]:
                ids[path] = entry["id"]
    stored = scratch.store_blobs(ids.values(), MAX_ORIGINAL_BYTES)
    return {
        path: blob._replace(mode=stat.S_IMODE(wanted[path][0]), value=scratch.blobs.digest(blob))
        for path, blob_id in ids.items()
        # The size differs if a filter, such as one for line ends, stands between the blob and the file.
        if (blob := stored.get(blob_id)) and blob.blob and blob.size == wanted[path][3]
    }
