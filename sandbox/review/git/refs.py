"""Branches, tags and HEAD as values, so that it does not matter whether either side has packed them."""

import os
import re
from collections import defaultdict

from sandbox.filesystem.mounts import ancestors
from sandbox.review.blobs import Blobs
from sandbox.review.entries import Change, Entry, is_a
from sandbox.review.git.files import GitFiles, role_of_name
from sandbox.review.safe_fs import NoFollowTree
from sandbox.review.store import Layers

ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_VALUE = re.compile(rf"{ID.pattern}|ref: refs/(?!.*\.\.)[^\x00-\x20\x7f]+")
_LARGEST_PACKED = 256 << 20


def is_value(text: str) -> bool:
    return bool(_VALUE.fullmatch(text))


def _loose(content: bytes) -> str:
    return os.fsdecode(content).removesuffix("\n")


def _packed(content: bytes) -> dict[str, str]:
    """Lines that git would not accept are left out. The file itself is never carried over."""
    pairs = (line.partition(" ") for line in os.fsdecode(content).split("\n"))
    return {
        name: value
        for value, _, name in pairs
        if ID.fullmatch(value) and name != "HEAD" and role_of_name(name) == "ref"
    }


def _entry(value: str | None) -> Entry | None:
    return Entry("ref", value=value) if value else None


class HostRefs:
    """The refs of the real repositories, as they are now."""

    def __init__(self, host: NoFollowTree) -> None:
        self._host = host
        self._packs: dict[str, dict[str, str]] = {}

    def packed(self, folder: str) -> dict[str, str]:
        if folder not in self._packs:
            self._packs[folder] = _packed(self._host.read(f"{folder}/packed-refs", _LARGEST_PACKED))
        return self._packs[folder]

    def loose(self, path: str) -> str:
        return _loose(self._host.read(path, 4096))

    def split(self, path: str) -> tuple[str, str]:
        """The git folder and the ref's name."""
        for folder in reversed(list(ancestors(path))):
            if path.startswith(f"{folder}/refs/") and self._host.status(f"{folder}/HEAD"):
                return folder, path[len(folder) + 1 :]
        return os.path.split(path)

    def entry(self, path: str) -> Entry | None:
        folder, name = self.split(path)
        return _entry(self.loose(path) or self.packed(folder).get(name))

    def tips(self, folder: str) -> set[str]:
        values, pending = set(self.packed(folder).values()), [f"{folder}/refs", f"{folder}/HEAD"]
        for path in pending:
            pending += [f"{path}/{name}" for name in self._host.names(path)]
            values.add(self.loose(path))
        return set(filter(ID.fullmatch, values))


def from_files(changes: list[Change], git: GitFiles, blobs: Blobs, layers: Layers) -> list[Change]:
    """Replace the changes to loose and packed refs by one change for each ref whose value has moved."""
    kept, by_folder = [], defaultdict[str, dict[str, Change]](dict)
    for change in changes:
        folder, role = git.folder_of(change), git.role(change)
        sound = role == "ref" and (not is_a("file", change.after) or is_value(_value(change.after, blobs)))
        if folder and folder not in git.removed and (sound or role == "packed"):
            by_folder[folder][change.path[len(folder) + 1 :]] = change
        else:
            kept.append(change)
    now = HostRefs(git.host)
    for folder, files in by_folder.items():
        packing = files.pop("packed-refs", None)
        original = layers.originals.get(f"{folder}/packed-refs") or (packing and packing.before)
        old = _packed(blobs.read(original, _LARGEST_PACKED)) if original or packing else now.packed(folder)
        new = _packed(blobs.read(packing.after, _LARGEST_PACKED)) if packing else old
        for name in {*files, *(name for name, _ in old.items() ^ new.items())}:
            path, loose = f"{folder}/{name}", files.get(name)
            before = _value(loose.before, blobs) if loose else now.loose(path)
            after = _value(loose.after, blobs) if loose else before
            values = _entry(before or old.get(name)), _entry(after or new.get(name))
            if values[0] != values[1]:
                kept.append(Change(path, *values, bool(loose and loose.contested)))
    return kept


def _value(entry: Entry | None, blobs: Blobs) -> str:
    return _loose(blobs.read(entry, 4096))


def as_files(changes: list[Change], host: NoFollowTree, blobs: Blobs) -> list[Change]:
    """The same changes, with those of refs spelled out for the repository as it is now."""
    now = HostRefs(host)
    steps = {change.path: change for change in changes if "ref" not in change.kinds}
    moves = [change for change in changes if "ref" in change.kinds]
    needed = {folder for move in moves if move.after for folder in ancestors(move.path)}
    unpacked = defaultdict[str, set[bytes]](set)
    for move in moves:
        current, (folder, name) = host.entry(move.path), now.split(move.path)
        if move.after:
            head = host.entry(f"{folder}/HEAD")
            file = blobs.add(os.fsencode(move.after.value) + b"\n", head.mode if head else 0o644)
            steps[move.path] = Change(move.path, current, file)
        elif is_a("file", current):
            steps[move.path] = Change(
                move.path, current, Entry("folder", 0o755) if move.path in needed else None
            )
        if not move.after and name in now.packed(folder):
            unpacked[f"{folder}/packed-refs"].add(os.fsencode(name))
    for path, names in unpacked.items():
        # A line that starts with ^ belongs to the tag before it.
        records = re.findall(rb"[^\n]*\n(?:\^[^\n]*\n)?", host.read(path, _LARGEST_PACKED))
        rest = b"".join(
            record for record in records if record.split(b"\n")[0].partition(b" ")[2] not in names
        )
        current = host.entry(path)
        steps[path] = Change(path, current, blobs.add(rest, current.mode if current else 0o644))
    return list(steps.values())
