"""Git's files as they were when a run began. The user's git may rewrite any of them while it is going."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from sandbox.review.blobs import BlobStore
from sandbox.review.entries import Entry
from sandbox.review.safe_fs import NoFollowTree
from sandbox.util.pathnames import ancestors

_COPIED = ("index", "packed-refs", "logs/refs/stash")
_PACKABLE = re.compile(
    r"([0-9a-f]{40}|[0-9a-f]{64}) /refs/(heads|tags|remotes|notes|stash)(/[^\s.][^\s~^:?*\[\\]*)?(?<!\.lock)"
)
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


def all_packed(originals: Mapping[str, Entry], blobs: BlobStore) -> Iterator[tuple[str, bytes]]:
    """Each git folder that has loose refs, with a packed-refs that has those too.

    An overlay caches its lookups. If the user's git packed the refs during a run, the run would lose the loose
    ones and not see the new packed-refs. So it gets this one in its own layer.
    """
    by_folder = defaultdict[str, dict[bytes, bytes]](dict)
    for path, entry in originals.items():
        folder = next((above for above in ancestors(path) if f"{above}/packed-refs" in originals), "")
        if entry.kind == "ref" and _PACKABLE.fullmatch(f"{entry.value} {path[len(folder) :]}"):
            by_folder[folder][os.fsencode(path[len(folder) + 1 :])] = os.fsencode(entry.value)
    for folder, loose in by_folder.items():
        packed = blobs.read(originals.get(f"{folder}/packed-refs"), MAX_PACKED_BYTES)
        values = {name: value for value, name in re.findall(rb"(?m)^(\w+) (.+)$", packed)} | loose
        yield (
            folder,
            b"# pack-refs with: sorted \n" + b"".join(b"%b %b\n" % (values[n], n) for n in sorted(values)),
        )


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
    return content.decode(errors="surrogateescape").removesuffix("\n")
