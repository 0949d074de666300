"""Files put in an overlay's upper folder, so that a run's refs and stash stay as they were at its start.

An overlay caches its lookups. If the user's git packed the refs during a run, the run would lose the loose ones
and not see the new packed-refs. And if the user made a stash, the run would copy it up as its own.
"""

import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator

from sandbox.review import overlay
from sandbox.review.baseline import Fingerprint, fingerprint
from sandbox.review.blobs import BlobStore
from sandbox.review.entries import Entry
from sandbox.review.git.originals import MAX_PACKED_BYTES
from sandbox.review.store import Layers
from sandbox.util.pathnames import ancestors, folders_above, topmost_of

_PACKABLE = re.compile(
    r"([0-9a-f]{40}|[0-9a-f]{64}) /refs/(heads|tags|remotes|notes|stash)(/[^\s.][^\s~^:?*\[\\]*)?(?<!\.lock)"
)


def seed(layers: Layers, blobs: BlobStore, in_upper: Callable[[str], str | None]) -> dict[str, Fingerprint]:
    """Write the files, and return all that was made. `in_upper` gives a path's place, if it is below an overlay.

    The new packed-refs replaces the one in `layers.originals`.
    """
    made: dict[str, Fingerprint] = {}
    is_excluded, above_excluded = topmost_of(layers.excluded), folders_above(layers.excluded)
    for folder, files in list(_files(layers.originals, blobs)):
        parents = sorted(filter(in_upper, folders_above(files)))
        is_usable = all(map(in_upper, files)) and all(_is_own_folder(parent) for parent in parents)
        if not is_usable or is_excluded(folder) or folder in above_excluded:
            continue
        for path in (*parents, *files):
            target = in_upper(path) or ""
            if path not in files:
                os.makedirs(target, exist_ok=True)
                os.chmod(target, stat.S_IMODE(os.stat(path).st_mode))
            elif entry := files[path]:
                with open(target, "xb") as file:
                    file.write(blobs.read(entry, entry.size))
                os.chmod(target, entry.mode)
                layers.originals[path] = entry
            else:
                overlay.make_whiteout(target)
            made[target] = fingerprint(os.lstat(target))
    return made


def _is_own_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path) and os.access(path, os.R_OK | os.W_OK)


def _files(originals: dict[str, Entry], blobs: BlobStore) -> Iterator[tuple[str, dict[str, Entry | None]]]:
    """The files for each git folder. None hides the one below."""
    loose = defaultdict[str, dict[bytes, bytes]](dict)
    for path, entry in originals.items():
        folder = next((above for above in ancestors(path) if f"{above}/packed-refs" in originals), "")
        if entry.kind == "ref" and _PACKABLE.fullmatch(f"{entry.value} {path[len(folder) :]}"):
            loose[folder][os.fsencode(path[len(folder) + 1 :])] = os.fsencode(entry.value)
    for folder in (path.removesuffix("/packed-refs") for path in originals if path.endswith("/packed-refs")):
        files: dict[str, Entry | None] = {}
        if loose[folder]:
            packed = blobs.read(originals[f"{folder}/packed-refs"], MAX_PACKED_BYTES)
            values = {name: value for value, name in re.findall(rb"(?m)^(\w+) (.+)$", packed)} | loose[folder]
            lines = (b"%b %b\n" % (values[name], name) for name in sorted(values))
            files[f"{folder}/packed-refs"] = blobs.add(b"# pack-refs with: sorted \n" + b"".join(lines))
        if (log := originals.get(f"{folder}/logs/refs/stash")) and os.path.isdir(f"{folder}/logs/refs"):
            files |= {f"{folder}/logs/refs/stash": log if log.blob else None, f"{folder}/refs/stash": None}
        yield folder, files
