"""Glob and Grep. Both walk the tree inside the sandbox, so a symlink cannot lead them to host files."""

import os
import re
from typing import Literal

from pydantic import Field
from wcmatch import glob

from ..core.tool import Arguments, Intent, ToolContext, ToolError, ToolOutput, TypedTool

_MAX_FILES = 100
_FLAGS = glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE
_FIND = 'cd "$1" && { find . $3 -name .git -prune -o ! -type d -name "$2" -print0 2>/dev/null; true; }'
# GNU's stat, then BSD's.
_STAT_MTIMES = """cd "$1" || exit
if stat -c %Y . >/dev/null 2>&1; then xargs -0 stat -c '%.9Y %n'; else xargs -0 stat -f '%Fm %N'; fi"""
_RESULT_LINE = r"([^\0]+?)(?:\0|:(?= binary file matches| WARNING: stopped))(.*)\n"
_MODES = {"files_with_matches": "-l", "content": "-n", "count": "-c"}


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
        last = pattern.rpartition("/")[2]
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
        names = [name for name in names if not _is_denied(os.path.join(folder, os.fsdecode(name)), context)]
        if not names:
            return ToolOutput("no files match")
        timed = env.run(
            ["sh", "-c", _STAT_MTIMES, "sh", env.to_guest_path(folder)],
            context.interrupt,
            input=b"\0".join(names),
        )
        times = {name: float(time) for time, name in re.findall(rb"(?m)^(\d+\.?\d*) (.*)$", timed.stdout)}
        names.sort(key=lambda name: (-times.get(name, 0), name))
        lines = [
            context.display_path(os.path.join(folder, name[2:].decode(errors="replace")))
            for name in names[:_MAX_FILES]
        ]
        if len(names) > _MAX_FILES or found.truncated:
            lines.append(
                f"[cut at {len(lines)} of {len(names)}{' or more' * found.truncated}: narrow the pattern]"
            )
        return ToolOutput("\n".join(lines))


def _is_denied(path: str, context: ToolContext) -> bool:
    """The sandbox hides only the denied files that existed when it started, and not their names."""
    return context.denials.denies_reading(context.absolute_path(path))


def _split_pattern(arguments: _GlobArguments, context: ToolContext) -> tuple[str, str]:
    """Split a pattern into its leading folders that have no wildcard, and the rest."""
    *folders, last = arguments.pattern.split("/")
    fixed = next((n for n, name in enumerate(folders) if glob.is_magic(name, flags=_FLAGS)), len(folders))
    start = "/".join([*folders[:fixed], ""]) if fixed else "."
    folder = start if start.startswith("~/") else os.path.join(context.absolute_path(arguments.path), start)
    return context.absolute_path(folder), "/".join([*folders[fixed:], last or "*"])


class _GrepArguments(Arguments):
    pattern: str = Field(min_length=1, max_length=10_000, description="A regular expression.")
    path: str = "."
    glob: str | None = Field(None, description="Only these files, such as *.py")
    output_mode: Literal["files_with_matches", "content", "count"] = "files_with_matches"


class Grep(TypedTool[_GrepArguments]):
    name, arguments_model = "Grep", _GrepArguments
    description = "Search inside files with ripgrep, skipping ignored ones. Use this, not grep."

    def plan(self, arguments: _GrepArguments, context: ToolContext) -> Intent:
        return Intent("read", arguments.pattern, (context.absolute_path(arguments.path),))

    def act(self, arguments: _GrepArguments, context: ToolContext) -> ToolOutput:
        name = context.display_path(context.absolute_path(arguments.path))
        argv = ["rg", "--no-config", "--hidden", "--no-require-git", "--no-heading", "-H", "--color=never"]
        argv += ["--null", "--max-columns=500", "--max-columns-preview", _MODES[arguments.output_mode]]
        argv += [*([f"--glob={arguments.glob}"] if arguments.glob else []), "--glob=!.git"]
        result = context.env.run([*argv, f"--regexp={arguments.pattern}", "--", name], context.interrupt)
        if result.exit_code == 127:
            raise ToolError("ripgrep (rg) is not installed in the sandbox: use grep with Bash")
        # A name ends with NUL, except in the line about a binary file.
        pattern = r"([^\0]*)\0()" if arguments.output_mode == "files_with_matches" else _RESULT_LINE
        found = re.findall(pattern, result.stdout.decode(errors="replace"))
        # ripgrep works in parallel. A stable order lets a repeated call be noticed.
        lines = [
            f"{path}:{rest}" if rest else path
            for path, rest in sorted(found, key=lambda parts: parts[0])
            if not _is_denied(path, context)
        ]
        errors = [
            line
            for line in result.stderr.decode(errors="replace").splitlines()
            if "(os error 13)" not in line
        ]
        if not lines and (result.timed_out or (errors and result.exit_code > 1)):
            raise ToolError("\n".join(errors) or "the search timed out")
        return ToolOutput("\n".join(line.removeprefix("./") for line in lines) or "no matches")
