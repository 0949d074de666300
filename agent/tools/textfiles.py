"""Files as the editing tools see them. Every byte is read and written inside the sandbox."""

import difflib
import hashlib
from codecs import BOM_UTF8
from dataclasses import dataclass

from ..core.tool import ToolContext, ToolError, capped

LARGEST = 20 << 20
_LARGEST_DIFFED = 1 << 20


@dataclass(frozen=True)
class Text:
    """`body` has no BOM, and has plain line feeds if the file uses CRLF throughout."""

    body: str = ""
    bom: bool = False
    crlf: bool = False

    @classmethod
    def of(cls, content: bytes) -> "Text":
        if b"\0" in content[:8192]:
            raise ToolError("this is a binary or UTF-16 file, not UTF-8 text")
        body = content.decode("utf-8-sig", "surrogateescape")
        crlf = 0 < body.count("\r\n") == body.count("\n")
        return cls(body.replace("\r\n", "\n") if crlf else body, content.startswith(BOM_UTF8), crlf)

    def saved(self, body: str) -> bytes:
        """`body` in this file's manner."""
        body = body.replace("\r\n", "\n").replace("\n", "\r\n") if self.crlf else body
        return BOM_UTF8 * self.bom + body.removeprefix("\ufeff" * self.bom).encode(errors="surrogateescape")


def lines_of(body: str) -> list[str]:
    """With their ends. Only a line feed ends a line, as for git and editors."""
    *whole, last = body.split("\n")
    return [f"{line}\n" for line in whole] + [last] * bool(last)


def load(path: str, context: ToolContext) -> bytes | None:
    try:
        return context.env.read_file(path, max_size=LARGEST)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ToolError(f"cannot read {context.short(path)}: {error.strerror}") from None


def store(path: str, content: bytes, context: ToolContext) -> None:
    try:
        context.env.write_file(path, content)
    except OSError as error:
        raise ToolError(f"cannot write {context.short(path)}: {error.strerror}") from None
    note_seen(path, content, context)


def note_seen(path: str, content: bytes, context: ToolContext) -> None:
    context.seen[path] = hashlib.sha256(content).hexdigest()


def require_seen(path: str, content: bytes, context: ToolContext) -> None:
    if path not in context.seen:
        raise ToolError(f"{context.short(path)} has not been read: Read it first")
    if context.seen[path] != hashlib.sha256(content).hexdigest():
        raise ToolError(f"{context.short(path)} has changed since it was read: Read it again")


def diff(name: str, before: bytes | None, after: bytes | None) -> str:
    if max(len(before or b""), len(after or b"")) > _LARGEST_DIFFED:
        return f"{name}: too large to show\n"
    old, new = ((each or b"").decode("utf-8-sig", "replace").splitlines() for each in (before, after))
    return capped(
        "".join(f"{line}\n" for line in difflib.unified_diff(old, new, name, name, lineterm="")), 50_000
    )
