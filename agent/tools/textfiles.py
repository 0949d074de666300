"""Reads, writes and diffs text files for the editing tools. All file access is inside the sandbox."""

import difflib
import hashlib
from codecs import BOM_UTF8
from dataclasses import dataclass

from ..core.tool import ToolContext, ToolError, truncate

MAX_FILE_BYTES = 20 << 20
_MAX_DIFF_INPUT_BYTES = 1 << 20


@dataclass(frozen=True)
class FileText:
    """`body` has no BOM, and has plain line feeds if the file uses CRLF throughout."""

    body: str = ""
    bom: bool = False
    crlf: bool = False

    @classmethod
    def of(cls, content: bytes) -> "FileText":
        if b"\0" in content[:8192]:
            raise ToolError("this is a binary or UTF-16 file, not UTF-8 text")
        body = content.decode("utf-8-sig", "surrogateescape")
        crlf = 0 < body.count("\r\n") == body.count("\n")
        return cls(body.replace("\r\n", "\n") if crlf else body, content.startswith(BOM_UTF8), crlf)

    def encode(self, body: str) -> bytes:
        """Encode `body` with this file's BOM and line endings."""
        body = body.replace("\r\n", "\n").replace("\n", "\r\n") if self.crlf else body
        return BOM_UTF8 * self.bom + body.removeprefix("\ufeff" * self.bom).encode(errors="surrogateescape")


def lines_of(body: str) -> list[str]:
    """Split into lines, keeping their endings. Only a line feed ends a line, as for git and editors."""
    *whole, last = body.split("\n")
    return [f"{line}\n" for line in whole] + [last] * bool(last)


def load(path: str, context: ToolContext) -> bytes | None:
    try:
        return context.env.read_file(path, max_size=MAX_FILE_BYTES)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ToolError(f"cannot read {context.display_path(path)}: {error.strerror}") from None


def store(path: str, content: bytes, context: ToolContext) -> None:
    try:
        context.env.write_file(path, content)
    except OSError as error:
        raise ToolError(f"cannot write {context.display_path(path)}: {error.strerror}") from None
    record_read(path, content, context)


def record_read(path: str, content: bytes, context: ToolContext) -> None:
    context.file_hashes[path] = hashlib.sha256(content).hexdigest()


def require_fresh_read(path: str, content: bytes, context: ToolContext) -> None:
    """Keep the model from overwriting content that it has not seen."""
    if path not in context.file_hashes:
        raise ToolError(f"{context.display_path(path)} has not been read: Read it first")
    if context.file_hashes[path] != hashlib.sha256(content).hexdigest():
        raise ToolError(f"{context.display_path(path)} has changed since it was read: Read it again")


def diff(name: str, before: bytes | None, after: bytes | None) -> str:
    if max(len(before or b""), len(after or b"")) > _MAX_DIFF_INPUT_BYTES:
        return f"{name}: too large to show\n"
    old, new = ((content or b"").decode("utf-8-sig", "replace").splitlines() for content in (before, after))
    return truncate(
        "".join(f"{line}\n" for line in difflib.unified_diff(old, new, name, name, lineterm="")), 50_000
    )


def hunks(before: bytes | None, after: bytes) -> list[dict[str, object]]:
    """The change as Claude Code's `structuredPatch`. It is empty for a file that is too large to compare."""
    if max(len(before or b""), len(after)) > _MAX_DIFF_INPUT_BYTES:
        return []
    old, new = (lines_of((content or b"").decode("utf-8-sig", "replace")) for content in (before, after))
    found: list[dict[str, object]] = []
    for group in difflib.SequenceMatcher(None, old, new).get_grouped_opcodes():
        lines = []
        for tag, i, i_end, j, j_end in group:
            sides = {" ": old[i:i_end]} if tag == "equal" else {"-": old[i:i_end], "+": new[j:j_end]}
            for line in (sign + line for sign, side in sides.items() for line in side):
                lines += [line[:-1]] if line.endswith("\n") else [line, "\\ No newline at end of file"]
        (_, i, _, j, _), (_, _, i_end, _, j_end) = group[0], group[-1]
        found.append(
            {
                "oldStart": i + 1,
                "oldLines": i_end - i,
                "newStart": j + 1,
                "newLines": j_end - j,
                "lines": lines,
            }
        )
    return found
