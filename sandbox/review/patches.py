"""Formatting one change as a patch in git's format."""

import base64
import difflib
import hashlib
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from sandbox.review.entries import Entry

_CONTEXT_LINES = 3
# With more pairs of equal lines than this, difflib takes too long, so the lines are replaced as one block.
_MAX_EQUAL_PAIRS = 3_000_000
_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")
_ESCAPES = {b'"'[0]: '\\"', b"\\"[0]: "\\\\", b"\t"[0]: "\\t", b"\n"[0]: "\\n"}


class PatchSide(NamedTuple):
    entry: Entry
    content: bytes

    @property
    def mode(self) -> str:
        return "120000" if self.entry.kind == "link" else "100755" if self.entry.mode & 0o100 else "100644"


def quote(name: str) -> str:
    """Quote a file name as git does, so that it cannot forge lines or inject terminal escapes."""
    if name.isprintable() and '"' not in name and "\\" not in name:
        return name
    escaped = (_ESCAPES.get(b) or (chr(b) if 32 <= b < 127 else f"\\{b:03o}") for b in os.fsencode(name))
    return f'"{"".join(escaped)}"'


def lines(name: str, old: PatchSide | None, new: PatchSide | None, *, exact: bool) -> Iterator[str]:
    """The lines of one file's patch.

    An `exact` patch restores every byte. It is printed unescaped, so content with control characters is
    encoded as binary, against terminal escape injection.
    """
    if old and new and old.entry.kind != new.entry.kind:
        yield from lines(name, old, None, exact=exact)
        old = None
    before, after = old.content if old else b"", new.content if new else b""
    if not (old or new) or (old and new and before == after and old.mode == new.mode):
        return
    left, right = quote(f"a/{name}"), quote(f"b/{name}")
    yield f"diff --git {left} {right}"
    if old and new:
        yield from [f"old mode {old.mode}", f"new mode {new.mode}"] if old.mode != new.mode else []
    elif side := old or new:
        yield f"{'deleted' if old else 'new'} file mode {side.mode}"
    binary = (
        is_binary(before)
        or is_binary(after)
        or (exact and not (_is_printable_text(before) and _is_printable_text(after)))
    )
    if exact and (before != after or not (old and new)):
        yield f"index {_blob_id(old)}..{_blob_id(new)}"
    left, right = left if old else "/dev/null", right if new else "/dev/null"
    if before == after:
        return
    if binary:
        yield from _binary_patch(after, before) if exact else [f"Binary files {left} and {right} differ"]
    else:
        end = "\t" if " " in name else ""
        yield from (f"--- {left}{end if old else ''}", f"+++ {right}{end if new else ''}")
        yield from hunks(before, after)


def is_binary(content: bytes) -> bool:
    """Git's heuristic: a NUL in the first 8,000 bytes."""
    return b"\0" in content[:8000]


def _is_printable_text(content: bytes) -> bool:
    try:
        return not _TERMINAL_CONTROLS.search(content.decode())
    except UnicodeDecodeError:
        return False


def _blob_id(side: PatchSide | None) -> str:
    if not side:
        return "0" * 40
    return hashlib.sha1(b"blob %d\0%b" % (len(side.content), side.content), usedforsecurity=False).hexdigest()


def _binary_patch(*contents: bytes) -> Iterator[str]:
    yield "GIT binary patch"
    for content in contents:
        yield f"literal {len(content)}"
        packed = zlib.compress(content)
        for start in range(0, len(packed), 52):
            size = len(chunk := packed[start : start + 52])
            yield chr(size + 64 if size <= 26 else size + 70) + base64.b85encode(chunk, pad=True).decode()
        yield ""


def hunks(before: bytes, after: bytes) -> Iterator[str]:
    old, new = (re.findall(r"[^\n]*\n|[^\n]+", c.decode(errors="surrogateescape")) for c in (before, after))
    head = max(_common_prefix_length(old, new) - _CONTEXT_LINES, 0)
    old, new = old[head:], new[head:]
    tail = max(
        min(_common_prefix_length(old[::-1], new[::-1]), min(len(old), len(new)) - _CONTEXT_LINES)
        - _CONTEXT_LINES,
        0,
    )
    old, new = old[: len(old) - tail], new[: len(new) - tail]
    counts = Counter(new)
    common = len(new) // 100 + 1  # difflib passes over lines that are more frequent than this.
    if sum(counts[line] for line in old if counts[line] <= common) > _MAX_EQUAL_PAIRS:
        groups = [[("replace", 0, len(old), 0, len(new))]]
        if tail:  # A hunk with no lines after it would have to end the file.
            groups = [
                [
                    ("replace", 0, len(old) - 1, 0, len(new) - 1),
                    ("equal", len(old) - 1, len(old), 0, len(new)),
                ]
            ]
    else:
        groups = [
            list(group)
            for group in difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT_LINES)
        ]
    for group in groups:
        first, last = group[0], group[-1]
        yield f"@@ -{_hunk_range(head, first[1], last[2])} +{_hunk_range(head, first[3], last[4])} @@"
        for tag, start, end, new_start, new_end in group:
            marked = [(" " if tag == "equal" else "-") + line for line in old[start:end]]
            marked += [] if tag == "equal" else ["+" + line for line in new[new_start:new_end]]
            for line in marked:
                yield from [line[:-1]] if line.endswith("\n") else [line, "\\ No newline at end of file"]


def _common_prefix_length(old: list[str], new: list[str]) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((count for count, (one, other) in pairs if one != other), min(len(old), len(new)))


def _hunk_range(offset: int, start: int, end: int) -> str:
    first = offset + start + (end > start)
    return str(first) if end - start == 1 else f"{first},{end - start}"
