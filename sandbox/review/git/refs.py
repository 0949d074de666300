"""Branches, tags and HEAD as values, whether the run or the host stores them loose or in packed-refs."""

import os
import re
from collections import defaultdict
from collections.abc import Callable

from sandbox.review.blobs import BlobStore
from sandbox.review.entries import Change, Entry, is_a
from sandbox.review.git.files import GitFiles, role_of_name
from sandbox.review.git.originals import MAX_PACKED_BYTES, loose_refs, ref_value
from sandbox.review.safe_fs import NoFollowTree
from sandbox.util.pathnames import ancestors

ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_VALUE = re.compile(rf"{ID.pattern}|ref: refs/(?!.*\.\.)[^\x00-\x20\x7f]+")


def is_value(text: str) -> bool:
    return bool(_VALUE.fullmatch(text))


def parse_packed(content: bytes) -> dict[str, str]:
    """Parse packed-refs, leaving out invalid lines. A run's own packed-refs is never copied to the host."""
    pairs = (line.partition(" ") for line in os.fsdecode(content).split("\n"))
    return {
        name: value
        for value, _, name in pairs
        if ID.fullmatch(value) and name != "HEAD" and role_of_name(name) == "ref"
    }


def _entry(value: str | None) -> Entry | None:
    return Entry("ref", value=value) if value else None


class HostRefs:
    """The refs of the real repositories, as they are now. `read_packed` can stand in for reading packed-refs."""

    def __init__(
        self, host: NoFollowTree, read_packed: Callable[[str], bytes | None] = lambda _: None
    ) -> None:
        self.host, self._read_packed = host, read_packed
        self._packed: dict[str, dict[str, str]] = {}
        self._below: dict[str, dict[str, list[str]]] = {}

    def packed(self, folder: str) -> dict[str, str]:
        if folder not in self._packed:
            self._packed[folder] = parse_packed(self.packed_text(f"{folder}/packed-refs"))
        return self._packed[folder]

    def packed_text(self, path: str) -> bytes:
        return self._read_packed(path) or self.host.read(path, MAX_PACKED_BYTES)

    def loose(self, path: str) -> str:
        return ref_value(self.host.read(path, 4096))

    def split(self, path: str) -> tuple[str, str]:
        """The git folder and the ref's name."""
        for folder in reversed(list(ancestors(path))):
            if path.startswith(f"{folder}/refs/") and self.host.status(f"{folder}/HEAD"):
                return folder, path[len(folder) + 1 :]
        return os.path.split(path)

    def entry(self, path: str) -> Entry | None:
        folder, name = self.split(path)
        return _entry(self.loose(path) or self.packed(folder).get(name))

    def values(self, folder: str) -> dict[str, str]:
        """Every ref's value, by name."""
        loose = {path[len(folder) + 1 :]: value for path, value in loose_refs(self.host, folder).items()}
        return self.packed(folder) | loose

    def clashing(self, path: str) -> list[str]:
        """The paths of the refs that keep one from being made at `path`, as `a` and `a/b` cannot both exist."""
        folder, name = self.split(path)
        if folder not in self._below:
            self._below[folder] = defaultdict(list)
            for other in self.values(folder):
                for parent in ancestors(f"/{other}"):
                    self._below[folder][parent[1:]].append(f"{folder}/{other}")
        above = (parent for parent in ancestors(path) if parent.startswith(f"{folder}/refs/"))
        return [*filter(self.entry, above), *self._below[folder].get(name, ())]


def from_files(
    changes: list[Change], git: GitFiles, blobs: BlobStore, originals: dict[str, Entry]
) -> list[Change]:
    """Replace the changes to loose and packed refs by one change for each ref whose value has moved."""
    kept, by_folder = [], defaultdict[str, dict[str, Change]](dict)
    for change in changes:
        folder, role = git.git_dir_of(change), git.role(change)
        valid = role == "ref" and (not is_a("file", change.after) or is_value(_value(change.after, blobs)))
        if folder and folder not in git.removed and (valid or role == "packed"):
            by_folder[folder][change.path[len(folder) + 1 :]] = change
        else:
            kept.append(change)
    host_refs = HostRefs(git.host)
    for folder, files in by_folder.items():
        packed_change = files.pop("packed-refs", None)
        original = originals.get(f"{folder}/packed-refs") or (packed_change and packed_change.before)
        has_originals = f"{folder}/HEAD" in originals
        old = (
            parse_packed(blobs.read(original, MAX_PACKED_BYTES))
            if original or packed_change
            else host_refs.packed(folder)
        )
        new = parse_packed(blobs.read(packed_change.after, MAX_PACKED_BYTES)) if packed_change else old
        for name in {*files, *(name for name, _ in old.items() ^ new.items())}:
            path, loose = f"{folder}/{name}", files.get(name)
            if has_originals:
                before = originals[path].value if path in originals else ""
            else:
                before = _value(loose.before, blobs) if loose else host_refs.loose(path)
            # A run under an overlay stops seeing a loose ref once the user's git has packed it.
            after = _value(loose.after, blobs) if loose else before if host_refs.loose(path) == before else ""
            values = _entry(before or old.get(name)), _entry(after or new.get(name))
            if values[0] != values[1]:
                kept.append(Change(path, *values, bool(loose and loose.contested and not has_originals)))
    return kept


def _value(entry: Entry | None, blobs: BlobStore) -> str:
    return ref_value(blobs.read(entry, 4096))


def as_files(changes: list[Change], host_refs: HostRefs, blobs: BlobStore) -> list[Change]:
    """The same changes, with each ref change turned into file writes for the repository as it is now."""
    host = host_refs.host
    steps = {change.path: change for change in changes if "ref" not in change.kinds}
    ref_updates = [change for change in changes if "ref" in change.kinds]
    needed = {folder for update in ref_updates if update.after for folder in ancestors(update.path)}
    unpacked = defaultdict[str, set[bytes]](set)
    for update in ref_updates:
        current, (folder, name) = host.entry(update.path), host_refs.split(update.path)
        if update.after:
            head = host.entry(f"{folder}/HEAD")
            file = blobs.add(os.fsencode(update.after.value) + b"\n", head.mode if head else 0o644)
            steps[update.path] = Change(update.path, current, file)
        elif is_a("file", current):
            steps[update.path] = Change(
                update.path, current, Entry("folder", 0o755) if update.path in needed else None
            )
        if not update.after and name in host_refs.packed(folder):
            unpacked[f"{folder}/packed-refs"].add(os.fsencode(name))
    for path, names in unpacked.items():
        # A line that starts with ^ belongs to the tag before it.
        records = re.findall(rb"[^\n]*\n(?:\^[^\n]*\n)?", host_refs.packed_text(path))
        rest = b"".join(
            record for record in records if record.split(b"\n")[0].partition(b" ")[2] not in names
        )
        current = host.entry(path)
        steps[path] = Change(path, current, blobs.add(rest, current.mode if current else 0o644))
    return list(steps.values())
