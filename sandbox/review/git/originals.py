"""Git's files as they were when a run began. The user's git may rewrite any of them while it is going."""

import os
from collections.abc import Iterable
from contextlib import suppress

from sandbox.review.blobs import BlobStore
from sandbox.review.entries import Entry
from sandbox.review.safe_fs import NoFollowTree

_COPIED = ("index", "packed-refs", "logs/refs/stash")
MAX_PACKED_BYTES = 256 << 20


def take(host: NoFollowTree, blobs: BlobStore, git_dirs: Iterable[str]) -> dict[str, Entry]:
    """The value of each loose ref, and a copy of the other files. An entry with no blob means no file."""
    originals: dict[str, Entry] = {}
    for folder in git_dirs:
        with suppress(PermissionError):
            # These come first, as git removes a loose ref only after it has packed it.
            originals |= {path: Entry("ref", value=value) for path, value in loose_refs(host, folder).items()}
        for path in (f"{folder}/{name}" for name in _COPIED):
            with suppress(PermissionError, FileNotFoundError):
                entry = host.entry(path)
                is_file = entry and entry.kind == "file"
                originals[path] = blobs.copy(host, path, entry) if entry and is_file else Entry("file")
    return originals


def loose_refs(host: NoFollowTree, folder: str) -> dict[str, str]:
    """The content of each ref's file, HEAD included, by path."""
    values, pending = {}, [f"{folder}/refs", f"{folder}/HEAD"]
    while pending:
        if value := ref_value(host.read(path := pending.pop(), 4096)):
            values[path] = value
        else:
            pending += [f"{path}/{name}" for name in host.names(path)]
    return values


def ref_value(content: bytes) -> str:
    return os.fsdecode(content).removesuffix("\n")
