"""Reflogs, which both the run and the user add to. The stash is one too: each line is a stash entry.

A line starts with the id that the line before it leads to. Git rewrites that when it drops a line, so lines are
compared without it.
"""

import re
from collections import Counter
from collections.abc import Callable

from sandbox.review.blobs import BlobStore
from sandbox.review.entries import Change, Entry
from sandbox.review.git.refs import HostRefs

MAX_BYTES = 256 << 20
_LINE = re.compile(rb"(\w{40}|\w{64}) ([0-9a-f]{40}|[0-9a-f]{64}) [^<\n]*<[^>\n]*> \d+ [+-]\d{4}(\t.*)?\n")
Lines = list[tuple[bytes, bytes]]  # Each line without its first id, and whole.


def is_stash(path: str) -> bool:
    return path.endswith("/logs/refs/stash")


def stash_ref(log: str) -> str:
    """The path of the ref, which always has the newest entry of the stash's `log`."""
    return log.removesuffix("/logs/refs/stash") + "/refs/stash"


def stash_ref_change(log: str, content: bytes, host_refs: HostRefs) -> Change:
    """What happens to that ref if the log comes to have `content`."""
    ref, entries = stash_ref(log), commits(content)
    return Change(ref, host_refs.entry(ref), Entry("ref", value=entries[-1]) if entries else None)


def commits(content: bytes) -> list[str]:
    """The commit that each valid line leads to."""
    return [match[2].decode() for _, line in _parse(content) if (match := _LINE.fullmatch(line))]


def stash_changes(change: Change, blobs: BlobStore) -> tuple[list[str], list[str]]:
    """The commits of the entries that a change to the stash's log adds, and of those that it drops."""
    old, new = (Counter(commits(blobs.read(entry, MAX_BYTES))) for entry in (change.before, change.after))
    return list(new - old), list(old - new)


def added(change: Change, blobs: BlobStore) -> list[bytes]:
    """The new lines, without their ids."""
    before = dict(_read(change.before, blobs))
    return [key.partition(b" ")[2] for key, _ in _read(change.after, blobs) if key not in before]


def cleaned(change: Change, blobs: BlobStore, has_commit: Callable[[str], bool]) -> bytes:
    """The new log, with only those new lines that are valid and lead to a commit that the user will have.

    The user's own lines all stay, as they may be the only way back to some work. The exception is the stash,
    whose dropped entries a diff shows.
    """
    before, after = _read(change.before, blobs), _read(change.after, blobs)
    own, kept = dict(before), list[bytes]()
    for key, line in (
        after if is_stash(change.path) else before + [pair for pair in after if pair[0] not in own]
    ):
        if key in own:
            kept.append(own[key])
        elif (match := _LINE.fullmatch(line)) and has_commit(match[2].decode()):
            kept.append(line if has_commit(match[1].decode()) else _after(kept, key))
    return b"".join(kept)


def merged(change: Change, current: bytes, blobs: BlobStore) -> bytes:
    """The `current` reflog, less the lines that the change drops and plus those that it adds."""
    before, after, now = _read(change.before, blobs), _read(change.after, blobs), _parse(current)
    dropped, present = dict(before).keys() - dict(after).keys(), dict(before + now)
    lines = [pair for pair in now if pair[0] not in dropped] + [
        pair for pair in after if pair[0] not in present
    ]
    if not is_stash(change.path):
        return b"".join(line for _, line in lines)
    # An entry that an undo brings back returns to its place, and the user's newer ones stay on top.
    places = {key: number for number, (key, _) in enumerate(after)}
    entries = list[bytes]()
    for key, line in sorted(lines, key=lambda pair: places.get(pair[0], len(places))):
        entries.append(_after(entries, key) if _LINE.fullmatch(line) else line)
    return b"".join(entries)


def _after(lines: list[bytes], key: bytes) -> bytes:
    """The whole line for `key`, if it follows `lines`."""
    last = _LINE.fullmatch(lines[-1]) if lines else None
    return (last[2] if last else b"0" * key.index(b" ")) + b" " + key


def _read(entry: Entry | None, blobs: BlobStore) -> Lines:
    return _parse(blobs.read(entry, MAX_BYTES))


def _parse(content: bytes) -> Lines:
    return [(line.partition(b" ")[2], line) for line in re.findall(rb".*\n", content)]
