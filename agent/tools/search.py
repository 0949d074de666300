"""Glob and Grep. Both walk the tree inside the sandbox, so a symlink cannot lead them to host files."""

import os
import re
import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import Literal

from pydantic import Field
from wcmatch import glob

from sandbox.runtime.process import Result

from ..core.tool import Arguments, Intent, ToolContext, ToolError, ToolOutput, TypedTool, Unlisted

_MAX_FILES = 100
_FLAGS = glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE
_FIND = 'cd "$1" && { find . $3 -name .git -prune -o ! -type d -name "$2" -print0 2>/dev/null; true; }'
# GNU's stat, then BSD's.
_STAT_MTIMES = """cd "$1" || exit
if stat -c %Y . >/dev/null 2>&1; then xargs -0 stat -c '%.9Y %n'; else xargs -0 stat -f '%Fm %N'; fi"""
_RESULT_LINE = r"([^\0]+?)(?:\0|:(?= binary file matches| WARNING: stopped))(.*)\n"
_MODES = {"files_with_matches": "-l", "content": "-n", "count": "-c"}
_ONE_GLOB = r"(?:\{[^}]*\}|\[[^]]*\]|\\.|[^\s,])+"  # Spaces and commas separate globs, except in brackets.


class _GlobArguments(Arguments):
    pattern: str = Field(min_length=1, max_length=1000, description="Such as **/*.py")
    path: str = "."


class Glob(TypedTool[_GlobArguments]):
    name, arguments_model = "Glob", _GlobArguments
    description = "Find files by name, ignored ones too, newest first. Use this, not find or ls."

    def plan(self, arguments: _GlobArguments, context: ToolContext) -> Intent:
        return Intent("read", arguments.pattern, (_split_pattern(arguments, context)[0],))

    def act(self, arguments: _GlobArguments, context: ToolContext) -> ToolOutput:
        (folder, pattern), env = _split_pattern(arguments, context), context.env
        last, started = pattern.rpartition("/")[2], time.monotonic()
        depth = "" if "**" in pattern else f"-maxdepth {pattern.count('/') + 1}"
        argv = ["sh", "-c", _FIND, "sh", env.to_guest_path(folder), "*" if "{" in pattern else last, depth]
        found = env.run(argv, context.interrupt)
        if found.exit_code:
            raise ToolError(
                "the search timed out"
                if found.timed_out
                else f"there is no folder {context.display_path(folder)}"
            )
        matches = glob.compile(pattern, flags=_FLAGS).match
        names = [name for name in found.stdout.split(b"\0") if name and matches(os.fsdecode(name[2:]))]
        is_denied = _denial_check(folder, context)
        names = [name for name in names if not is_denied(os.path.join(folder, os.fsdecode(name)))]
        if len(names) > 1:
            argv = ["sh", "-c", _STAT_MTIMES, "sh", env.to_guest_path(folder)]
            timed = env.run(argv, context.interrupt, input=b"\0".join(names)).stdout
            times = {name: float(mtime) for mtime, name in re.findall(rb"(?m)^(\d+\.?\d*) (.*)$", timed)}
            names.sort(key=lambda name: (-times.get(name, 0), name))
        lines = [
            context.display_path(os.path.join(folder, name[2:].decode(errors="replace")))
            for name in names[:_MAX_FILES]
        ]
        response = {
            "filenames": lines[:],
            "durationMs": round((time.monotonic() - started) * 1000),
            "numFiles": len(lines),
            "truncated": len(names) > _MAX_FILES or found.truncated,
            "totalMatches": len(names),
            "countIsComplete": not found.truncated,
        }
        if response["truncated"]:
            lines.append(
                f"[cut at {len(lines)} of {len(names)}{' or more' * found.truncated}: narrow the pattern]"
            )
        return ToolOutput("\n".join(lines) or "no files match", response=response)


def _denial_check(start: str, context: ToolContext) -> Callable[[str], bool]:
    """For paths below `start`, which alone may be a symlink.

    The sandbox hides only the denied files that existed when it started, and not their names.
    """
    real = start if start == context.env.cwd else context.env.resolve_symlinks(start)

    @cache
    def is_denied(name: str) -> bool:
        path = context.absolute_path(name)
        return any(map(context.denials.denies_reading, {path, real + path.removeprefix(start)}))

    return is_denied


def _split_pattern(arguments: _GlobArguments, context: ToolContext) -> tuple[str, str]:
    """Split a pattern into its leading folders that have no wildcard, and the rest."""
    # As in .gitignore, a pattern with no slash matches at any depth.
    *folders, last = ("**/" * ("/" not in arguments.pattern) + arguments.pattern).split("/")
    fixed = next((n for n, name in enumerate(folders) if glob.is_magic(name, flags=_FLAGS)), len(folders))
    start = "/".join([*folders[:fixed], ""]) if fixed else "."
    folder = start if start.startswith("~/") else os.path.join(context.absolute_path(arguments.path), start)
    return context.absolute_path(folder), "/".join([*folders[fixed:], last or "*"])


def ripgrep(options: list[str], context: ToolContext, input: bytes = b"") -> Result[bytes]:
    result = context.env.run(["rg", "--no-config", "--color=never", *options], context.interrupt, input=input)
    if result.exit_code == 127:
        raise ToolError("ripgrep (rg) is not installed in the sandbox: use grep with Bash")
    return result


class _GrepArguments(Arguments):
    synonyms = (("-C", "context"),)

    pattern: str = Field(min_length=1, max_length=10_000, description="A regular expression.")
    path: str = "."
    glob: str = Field("", max_length=1000, description="Only these files, such as *.py")
    output_mode: Literal["files_with_matches", "content", "count"] = "files_with_matches"
    ignore_case: bool = Field(False, alias="-i")
    around: int = Field(0, alias="-C", ge=0, description="Lines of context.")
    after: Unlisted[int] = Field(0, alias="-A", ge=0)
    before: Unlisted[int] = Field(0, alias="-B", ge=0)
    numbers: Unlisted[bool] = Field(True, alias="-n")
    only_matching: Unlisted[bool] = Field(False, alias="-o")
    type: Unlisted[str] = ""
    multiline: bool = False
    head_limit: int = Field(250, ge=0)
    offset: int = Field(0, ge=0)

    @property
    def has_context(self) -> bool:
        return bool(self.around or self.after or self.before)

    def options(self) -> list[str]:
        options = ["--hidden", "--no-require-git", "--no-heading", "-H", "--null", _MODES[self.output_mode]]
        options += ["--max-columns=500", "--max-columns-preview"]
        options += ["-i"] * self.ignore_case + ["-U", "--multiline-dotall"] * self.multiline
        options += [f"--type={self.type}"] * bool(self.type)
        if self.output_mode == "content":
            options += ["-o"] * self.only_matching
            sides = [f"-A{self.after or self.around}", f"-B{self.before or self.around}"]
            # A separator would be read as the start of the next name, which would then match no deny rule.
            options += [*sides, "--no-context-separator"] * self.has_context
        globs = dict.fromkeys([self.glob, *re.findall(_ONE_GLOB, self.glob), "!.git"])
        return options + [f"--glob={each}" for each in globs if each]


class Grep(TypedTool[_GrepArguments]):
    name, arguments_model = "Grep", _GrepArguments
    description = "Search inside files with ripgrep, skipping ignored ones. Use this, not grep."

    def plan(self, arguments: _GrepArguments, context: ToolContext) -> Intent:
        return Intent("read", arguments.pattern, (context.absolute_path(arguments.path),))

    def act(self, arguments: _GrepArguments, context: ToolContext) -> ToolOutput:
        found, is_whole = _search(arguments, context)
        mode, offset, limit = arguments.output_mode, arguments.offset, arguments.head_limit
        if mode == "content":
            lines = list(_content_lines(found, arguments))
        else:
            lines = [f"{path}:{rest}" if rest else path for path, rest in found]
        # The page ends where the output would be cut, so that the next offset skips nothing.
        page, room = list[str](), context.max_output - 250
        for line in lines[offset : offset + limit if limit else None]:
            if (room := room - len(line) - 1) < 0 and page:
                break
            page.append(line)
        end = offset + len(page)
        notes = [f"[{len(lines)} lines in all; go on with offset={end}]"] * (end < len(lines))
        notes += ["[the search was cut short, so matches are missing: narrow it]"] * (not is_whole)
        if mode != "content" and (arguments.has_context or arguments.only_matching):
            notes.append('[-A, -B, -C and -o need output_mode="content"]')
        response: dict[str, object] = {"mode": mode, "filenames": [], "numFiles": len(page)}
        if mode == "content":
            response |= {
                "numFiles": 0,
                "content": "\n".join(page),
                "numLines": len(page),
                "totalLines": len(lines),
            }
        elif mode == "count":
            matches = sum(int(rest) for _, rest in found[offset:end] if rest.isdecimal())
            response |= {"content": "\n".join(page), "numMatches": matches}
        else:
            response |= {"filenames": page, "totalFiles": len(lines)}
        response |= {"appliedLimit": len(page)} if end < len(lines) else {}
        response |= {"appliedOffset": offset} if offset else {}
        nothing = f"(there are only {len(lines)} lines)" if lines else "no matches"
        return ToolOutput("\n".join([*(page or [nothing]), *notes]), response=response)


def _search(arguments: _GrepArguments, context: ToolContext) -> tuple[list[tuple[str, str]], bool]:
    """The name and the rest of each line of ripgrep's, and whether those are all."""
    name = context.display_path(start := context.absolute_path(arguments.path))
    name = "./-" if name == "-" else name  # To ripgrep that is stdin.
    result = ripgrep([*arguments.options(), f"--regexp={arguments.pattern}", "--", name], context)
    # What follows a cut starts in the middle of a line, which may be a denied file's.
    stdout = result.stdout[: len(result.stdout) // 2 - 100] if result.truncated else result.stdout
    # A name ends with NUL, except in the line about a binary file.
    pattern = r"([^\0]*)\0()" if arguments.output_mode == "files_with_matches" else _RESULT_LINE
    is_denied = _denial_check(start, context)
    found = [
        (path.removeprefix("./"), rest)
        for path, rest in re.findall(pattern, stdout.decode(errors="replace"))
        if not is_denied(path)
    ]
    errors = [
        line for line in result.stderr.decode(errors="replace").splitlines() if "(os error 13)" not in line
    ]
    if not found and (result.timed_out or (errors and result.exit_code > 1)):
        raise ToolError("\n".join(errors) or "the search timed out")
    # ripgrep works in parallel. Pages need a stable order, which also lets a repeated call be noticed.
    return sorted(found, key=lambda parts: parts[0]), not (result.truncated or result.timed_out)


def _content_lines(found: list[tuple[str, str]], arguments: _GrepArguments) -> Iterator[str]:
    """As grep prints them: `:` marks a match, `-` a line of context, and `--` a gap."""
    last = None
    for path, rest in found:
        if not (parts := re.match(r"(\d+)([:-])(.*)", rest)):
            yield f"{path}:{rest}"
            continue
        number, mark, text = int(parts[1]), parts[2], parts[3]
        if arguments.has_context and last not in (None, (path, number - 1), (path, number)):
            yield "--"
        last = path, number
        yield f"{path}{mark}{rest if arguments.numbers else text}"
