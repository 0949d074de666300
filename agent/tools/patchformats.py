"""Parses unified diffs and Codex's patch format, and applies their hunks. Nothing here does I/O."""

import codecs
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ..core.tool import ToolError
from .textfiles import lines_of

_RANGE = re.compile(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+\d{1,9}(?:,(\d{1,9}))? @@")
_CODEX_FILE = re.compile(r"\*\*\* (Add|Update|Delete) File: (.+)")
_NORMALISERS: tuple[Callable[[str], str], ...] = (lambda line: line.rstrip("\r\n"), str.rstrip, str.strip)


@dataclass
class Hunk:
    lines: list[str] = field(default_factory=list)  # Each starts with a space, `-` or `+`.
    line_hint: int | None = None  # How many lines a unified diff says come before it.
    anchors: list[str] = field(default_factory=list)  # Lines that Codex's format says come before it.
    at_end: bool = False
    no_newline: str = ""  # The prefixes (space, `-`, `+`) of lines that have no line feed.


@dataclass
class FilePatch:
    old: str | None  # None for a new file.
    new: str | None  # None for a deletion.
    hunks: list[Hunk] = field(default_factory=list)
    executable: bool | None = None


def parse(text: str) -> list[FilePatch]:
    lines = text.removeprefix("\ufeff").replace("\r\n", "\n").rstrip("\n").split("\n")
    is_codex = any(map(_CODEX_FILE.match, lines))
    files = list(_parse_codex(lines) if is_codex else _parse_unified(lines))
    if not files or any(not (patch.old or patch.new) for patch in files):
        raise ToolError(
            "no file is named: write a unified diff, or *** Begin Patch with *** Update File: PATH"
        )
    for patch in files:
        if (
            patch.old == patch.new
            and patch.executable is None
            and not any(hunk.lines for hunk in patch.hunks)
        ):
            raise ToolError(f"the patch for {patch.old} has no lines")
    return files


def file_names(text: str) -> list[str]:
    return [name for patch in parse(text) for name in (patch.old, patch.new) if name]


def _parse_codex(lines: list[str]) -> Iterator[FilePatch]:
    patch = None
    for line in lines:
        if line.strip() == "*** End Patch":
            break
        if head := _CODEX_FILE.match(line):
            yield from [patch] if patch else []
            path = head[2].strip()
            patch = FilePatch(
                None if head[1] == "Add" else path, None if head[1] == "Delete" else path, [Hunk()]
            )
        elif not patch:
            continue
        elif line.startswith("*** Move to: "):
            patch.new = line.partition(": ")[2].strip()
        elif line.strip() == "*** End of File":
            patch.hunks[-1].at_end = True
        elif line.startswith("@@"):
            patch.hunks += [Hunk()] if patch.hunks[-1].lines else []
            patch.hunks[-1].anchors += (
                [anchor] if (anchor := _RANGE.sub("", line).lstrip("@").strip()) else []
            )
        elif line[:1] in " +-":
            patch.hunks[-1].lines.append(line or (" " if patch.old else "+"))
        else:
            raise ToolError(f"a line of the patch starts with none of space, + and -: {line[:100]!r}")
    yield from [patch] if patch else []


def _parse_unified(lines: list[str]) -> list[FilePatch]:
    """Models miscount, so a hunk's counts only decide whether `--- ` starts a file or removes a line."""
    files: list[FilePatch] = []
    hunk, old_lines_left, skip, has_git_header = None, 0, False, False
    for line, following, third in zip(lines, [*lines[1:], ""], [*lines[2:], "", ""], strict=False):
        if skip:
            skip = False
        elif line.startswith("diff --git "):
            names = line.removeprefix("diff --git ")
            name = _name(names[len(names) // 2 + 1 :])
            files.append(FilePatch(name, name))
            hunk, has_git_header = None, True
        elif (
            line.startswith("--- ")
            and following.startswith("+++ ")
            and (old_lines_left <= 0 or third.startswith("@@"))
        ):
            files += [] if has_git_header else [FilePatch(None, None)]
            files[-1].old, files[-1].new = _name(line[4:]), _name(following[4:])
            hunk, skip, has_git_header = None, True, False
        elif not files:
            continue
        elif line.startswith("@@"):
            numbers = _RANGE.match(line)
            old_lines_left = int(numbers[2] or 1) if numbers else 0
            files[-1].hunks.append(
                hunk := Hunk(line_hint=max(0, int(numbers[1]) - bool(old_lines_left)) if numbers else None)
            )
        elif not hunk:
            _git_header(files[-1], line)
        elif line.startswith("\\") and hunk.lines:
            hunk.no_newline += hunk.lines[-1][0]
        elif line[:1] in " +-":
            hunk.lines.append(line or " ")
            old_lines_left -= line[:1] != "+"
        elif not line.startswith(("```", "diff ", "Index: ", "====")):
            raise ToolError(f"a line of the patch starts with none of space, + and -: {line[:100]!r}")
    return files


def _git_header(patch: FilePatch, line: str) -> None:
    if line.startswith(("Binary files", "GIT binary", "copy from")) or line.endswith("mode 120000"):
        raise ToolError("binary files, copies and symlinks cannot be patched: use Bash")
    if line.startswith("rename from "):
        patch.old = _name(line.removeprefix("rename from "), prefixed=False)
    elif line.startswith("rename to "):
        patch.new = _name(line.removeprefix("rename to "), prefixed=False)
    elif line.startswith("deleted file"):
        patch.new = None
    elif line.startswith(("new file mode", "new mode")):
        patch.old = None if line.startswith("new file") else patch.old
        patch.executable = line.endswith("755")


def _name(text: str, prefixed: bool = True) -> str | None:
    name = text.partition("\t")[0].strip()
    if len(name) > 1 and name[0] == name[-1] == '"':  # Git quotes odd names as C does.
        try:
            name = codecs.escape_decode(name[1:-1].encode())[0].decode(errors="surrogateescape")
        except ValueError:
            raise ToolError(f"cannot read the file name {name[:100]}") from None
    return None if name == "/dev/null" else re.sub("^[ab]/", "", name) if prefixed else name


def apply_hunks(body: str, hunks: list[Hunk]) -> str:
    lines, result, position = lines_of(body), list[str](), 0
    no_final_newline = bool(body) and not body.endswith("\n")
    for number, hunk in enumerate((hunk for hunk in hunks if hunk.lines), 1):
        start = _locate(lines, hunk, position)
        if start is None:
            expected = "\n".join(line[1:] for line in hunk.lines if line[0] != "+")[:300]
            raise ToolError(f"hunk {number} does not match the file. It expects:\n{expected}")
        result += lines[position:start]
        position = start
        for line in hunk.lines:
            if line[0] != "-":  # Context is kept as the file has it.
                result.append(f"{line[1:]}\n" if line[0] == "+" else lines[position])
            position += line[0] != "+"
        no_final_newline = hunk.no_newline.strip("-") != "" if hunk.no_newline else no_final_newline
    text = "".join(line if line.endswith("\n") else f"{line}\n" for line in (*result, *lines[position:]))
    return text.removesuffix("\n") if no_final_newline else text


def _locate(lines: list[str], hunk: Hunk, position: int) -> int | None:
    """The index at which a hunk applies. Whitespace is ignored step by step until its old lines match."""
    for anchor in hunk.anchors:
        position = next((n for n in range(position, len(lines)) if lines[n].strip() == anchor), position)
    old = [line[1:] for line in hunk.lines if line[0] != "+"]
    if not old:
        target = position + 1 if hunk.anchors else len(lines) if hunk.line_hint is None else hunk.line_hint
        return min(len(lines), max(position, target))
    for normalise in _NORMALISERS:
        have, want = list(map(normalise, lines)), list(map(normalise, old))
        starts = [
            n for n in range(position, len(have)) if have[n] == want[0] and have[n : n + len(want)] == want
        ]
        if starts:
            target = len(lines) if hunk.at_end else hunk.line_hint or 0
            return min(starts, key=lambda start: abs(start - target))
    return None
