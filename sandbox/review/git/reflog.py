"""Reflogs, which both the run and the user add to. The stash is one too: each line is a stash entry."""

import re
from collections.abc import Callable

from sandbox.review.blobs import BlobStore
from sandbox.review.entries import Change, Entry

MAX_BYTES = 256 << 20
_LINE = re.compile(
    rb"(\w{40}|\w{64}) ([0-9a-f]{40}|[0-9a-f]{64}) ([^<\n]*<[^>\n]*> \d+ [+-]\d{4}(?:\t.*)?\n)"
)


def lines(entry: Entry | None, blobs: BlobStore) -> list[bytes]:
    return re.findall(rb".*\n|.+", blobs.read(entry, MAX_BYTES))


def commits(entry: Entry | None, blobs: BlobStore) -> list[str]:
    """The commit that each valid line leads to."""
    return [match[2].decode() for match in map(_LINE.fullmatch, lines(entry, blobs)) if match]


def added(change: Change, blobs: BlobStore) -> list[bytes]:
    before = set(lines(change.before, blobs))
    return [line for line in lines(change.after, blobs) if line not in before]


def is_stash(path: str) -> bool:
    return path.endswith("/logs/refs/stash")


def cleaned(change: Change, blobs: BlobStore, has_commit: Callable[[str], bool]) -> bytes:
    """The new log, with only those new lines that are valid and lead to a commit that the user will have.

    The user's own lines all stay, as they may be the only way back to some work. The exception is the stash,
    whose dropped entries a diff shows.
    """
    before, after = lines(change.before, blobs), lines(change.after, blobs)
    own = set(before)
    kept, previous = [], b""
    for line in after if is_stash(change.path) else (*before, *(line for line in after if line not in own)):
        match = _LINE.fullmatch(line)
        if line in own:
            kept.append(line)
        elif match and has_commit(match[2].decode()):
            start = match[1] if has_commit(match[1].decode()) else previous or b"0" * len(match[2])
            kept.append(b" ".join((start, match[2], match[3])))
        else:
            continue
        previous = match[2] if match else previous
    return b"".join(kept)


def merged(change: Change, current: bytes, blobs: BlobStore) -> bytes:
    """The `current` reflog, less the lines that the change drops and plus those that it adds."""
    before, after = lines(change.before, blobs), lines(change.after, blobs)
    now = re.findall(rb".*\n|.+", current)
    if now[: len(before)] == before and not set(now[len(before) :]) & set(after) and is_stash(change.path):
        return b"".join(
            after + now[len(before) :]
        )  # Dropping an entry rewrites the next, which keeps its place.
    dropped, present = set(before) - set(after), {*before, *now}
    return b"".join(
        [line for line in now if line not in dropped] + [line for line in after if line not in present]
    )
