"""Formatting one change as a patch in git's format."""

import base64
import os
import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from sandbox.review import content as contents
from sandbox.review.entries import NO_MODE, Change, Entry, git_mode
from sandbox.review.git.objects import blob_id

_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")
_ESCAPES = {b'"'[0]: '\\"', b"\\"[0]: "\\\\", b"\t"[0]: "\\t", b"\n"[0]: "\\n"}


class PatchSide(NamedTuple):
    entry: Entry
    content: bytes


class FileDiff(NamedTuple):
    """A change with its content. A side is None if it is no file or symlink, or if it could not be read."""

    name: str
    change: Change
    old: PatchSide | None
    new: PatchSide | None

    @property
    def contents(self) -> tuple[bytes, bytes]:
        return self.old.content if self.old else b"", self.new.content if self.new else b""

    @property
    def lacks_old(self) -> bool:
        return not self.old and git_mode(self.change.before) != NO_MODE

    @property
    def is_shown(self) -> bool:
        """The loss of the old content does not hide the new."""
        return bool(self.new) or not (self.lacks_old or git_mode(self.change.after) != NO_MODE)

    @property
    def is_text(self) -> bool:
        sides = [side for side in (self.old, self.new) if side and side.content]
        has_text = any(contents.is_text(self.name, side.entry.mode, side.content) for side in sides)
        return self.is_shown and (has_text or not sides)


def quote(name: str) -> str:
    """Quote a file name as git does, so that it cannot forge lines or inject terminal escapes."""
    if name.isprintable() and '"' not in name and "\\" not in name:
        return name
    escaped = (_ESCAPES.get(b) or (chr(b) if 32 <= b < 127 else f"\\{b:03o}") for b in os.fsencode(name))
    return f'"{"".join(escaped)}"'


def lines(file: FileDiff, hunks: list[str], *, exact: bool) -> Iterator[str]:
    """The lines of one file's patch.

    An `exact` patch restores every byte. It is printed unescaped, so content with control characters is
    encoded as binary, against terminal escape injection.
    """
    name, _, old, new = file
    before, after = file.contents
    if old and new and old.entry.kind != new.entry.kind:
        yield from lines(
            file._replace(change=file.change._replace(after=None), new=None),
            whole_hunk(before, b""),
            exact=exact,
        )
        old, before, hunks = None, b"", whole_hunk(b"", after)
    old_mode, new_mode = (git_mode(side and side.entry) for side in (old, new))
    if before == after and old_mode == new_mode:
        return
    left, right = quote(f"a/{name}"), quote(f"b/{name}")
    yield f"diff --git {left} {right}"
    if old and new:
        yield from [f"old mode {old_mode}", f"new mode {new_mode}"] if old_mode != new_mode else []
    else:
        yield f"deleted file mode {old_mode}" if old else f"new file mode {new_mode}"
    binary = not (_is_printable_text(before) and _is_printable_text(after)) if exact else not file.is_text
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
        yield from hunks


def _is_printable_text(content: bytes) -> bool:
    try:
        return not _TERMINAL_CONTROLS.search(content.decode())
    except UnicodeDecodeError:
        return False


def _blob_id(side: PatchSide | None) -> str:
    return blob_id(side.content, "sha1") if side else "0" * 40


def _binary_patch(*contents: bytes) -> Iterator[str]:
    yield "GIT binary patch"
    for content in contents:
        yield f"literal {len(content)}"
        packed = zlib.compress(content)
        for start in range(0, len(packed), 52):
            size = len(chunk := packed[start : start + 52])
            yield chr(size + 64 if size <= 26 else size + 70) + base64.b85encode(chunk, pad=True).decode()
        yield ""


def whole_hunk(before: bytes, after: bytes) -> list[str]:
    """One hunk that removes every old line and adds every new one."""
    if before == after:
        return []
    ranges, lines = [], []
    for sign, content in (("-", before), ("+", after)):
        texts = os.fsdecode(content).removesuffix("\n").split("\n") if content else []
        ranges.append(f"{sign}1" if len(texts) == 1 else f"{sign}{min(len(texts), 1)},{len(texts)}")
        lines += [sign + text for text in texts]
        lines += ["\\ No newline at end of file"] if content and not content.endswith(b"\n") else []
    return [f"@@ {' '.join(ranges)} @@", *lines]
