"""ApplyPatch: every file is worked out first, and a write that fails takes the earlier ones back."""

from contextlib import suppress

from pydantic import Field

from ..core.tool import Arguments, Intent, ToolContext, ToolError, ToolOutput, TypedTool
from . import patchformats, textfiles
from .textfiles import Text

Contents = dict[str, bytes | None]  # None is a file that is not there.


class _PatchArguments(Arguments):
    patch: str = Field(max_length=4 << 20)


class ApplyPatch(TypedTool[_PatchArguments]):
    name, takes = "ApplyPatch", _PatchArguments
    description = "Change several files at once, all or none, with a unified diff or a *** Begin Patch block."

    def plan(self, arguments: _PatchArguments, context: ToolContext) -> Intent:
        names = patchformats.file_names(arguments.patch)
        paths = tuple(dict.fromkeys(map(context.path, names)))
        summary = ", ".join(map(context.short, paths))
        return Intent(
            "edit", summary, paths, preview=lambda: _diff(*_worked_out(arguments, context)[:2], context)
        )

    def act(self, arguments: _PatchArguments, context: ToolContext) -> ToolOutput:
        before, after, modes = _worked_out(arguments, context)
        had, done = {path: _is_executable(path, context) for path in after if after[path] is None}, []
        try:
            for path in sorted(after, key=lambda path: after[path] is None):  # Removals last.
                done.append(path)
                _put(path, after[path], modes.get(path), context)
        except ToolError as error:
            for path in done:
                with suppress(ToolError):
                    _put(path, before[path], had.get(path), context)
            raise ToolError(f"{error}. Nothing was changed") from None
        names = tuple(map(context.short, after))
        return ToolOutput(f"patched {', '.join(names)}", changed=names, diff=_diff(before, after, context))


def _worked_out(
    arguments: _PatchArguments, context: ToolContext
) -> tuple[Contents, Contents, dict[str, bool]]:
    before: Contents = {}
    after: Contents = {}
    modes = {}
    for each in patchformats.parse(arguments.patch):
        old, new = (name and context.path(name) for name in (each.old, each.new))
        for path in {old, new} - set(after):
            if path:
                before[path] = after[path] = textfiles.load(path, context)
        try:
            if old and after[old] is None:
                raise ToolError("it does not exist")
            if new and new != old and after[new] is not None:
                raise ToolError(f"{context.short(new)} exists already")
            text = Text.of(after[old] or b"") if old and (new or any(h.lines for h in each.hunks)) else Text()
            content = text.saved(patchformats.applied(text.body, each.hunks))
        except ToolError as error:
            raise ToolError(f"nothing was changed. {each.old or each.new}: {error}") from None
        if old:
            after[old] = None
        if new:
            after[new] = content
            if each.executable is not None or (old and old != new):
                modes[new] = (
                    _is_executable(old or "", context) if each.executable is None else each.executable
                )
    return before, after, modes


def _is_executable(path: str, context: ToolContext) -> bool:
    return not context.env.run_uninterrupted(["test", "-x", context.env.to_guest_path(path)]).exit_code


def _put(path: str, content: bytes | None, executable: bool | None, context: ToolContext) -> None:
    if content is not None:
        textfiles.store(path, content, context)
    if content is None or executable is not None:
        command = ["rm", "-f"] if content is None else ["chmod", "+x" if executable else "a-x"]
        result = context.env.run_uninterrupted([*command, context.env.to_guest_path(path)])
        if result.exit_code:
            raise ToolError(result.stderr.decode(errors="replace").strip())


def _diff(before: Contents, after: Contents, context: ToolContext) -> str:
    return "".join(textfiles.diff(context.short(path), before[path], after[path]) for path in after)
