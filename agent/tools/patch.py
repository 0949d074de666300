"""ApplyPatch. All new contents are computed before any is written, and a failed write rolls the others back."""

from contextlib import suppress

from pydantic import Field

from ..core.tool import Arguments, Intent, ToolContext, ToolError, ToolOutput, TypedTool
from . import patchformats, textfiles
from .textfiles import FileText

Contents = dict[str, bytes | None]  # None stands for a file that does not exist.


class _PatchArguments(Arguments):
    patch: str = Field(max_length=4 << 20)


class ApplyPatch(TypedTool[_PatchArguments]):
    name, arguments_model = "ApplyPatch", _PatchArguments
    description = "Change several files at once, all or none, with a unified diff or a *** Begin Patch block."

    def plan(self, arguments: _PatchArguments, context: ToolContext) -> Intent:
        names = patchformats.file_names(arguments.patch)
        paths = tuple(dict.fromkeys(map(context.absolute_path, names)))
        summary = ", ".join(map(context.display_path, paths))
        return Intent(
            "edit", summary, paths, preview=lambda: _diff(*_compute_changes(arguments, context)[:2], context)
        )

    def act(self, arguments: _PatchArguments, context: ToolContext) -> ToolOutput:
        before, after, modes = _compute_changes(arguments, context)
        was_executable, done = (
            {path: _is_executable(path, context) for path in after if after[path] is None},
            [],
        )
        try:
            for path in sorted(after, key=lambda path: after[path] is None):  # Removals last.
                done.append(path)
                _write_or_remove(path, after[path], modes.get(path), context)
        except ToolError as error:
            for path in done:
                with suppress(ToolError):
                    _write_or_remove(path, before[path], was_executable.get(path), context)
            raise ToolError(f"{error}. Nothing was changed") from None
        names = tuple(map(context.display_path, after))
        return ToolOutput(f"patched {', '.join(names)}", changed=names, diff=_diff(before, after, context))


def _compute_changes(
    arguments: _PatchArguments, context: ToolContext
) -> tuple[Contents, Contents, dict[str, bool]]:
    """Each file's content before and after the patch, and the executable bits to set. Nothing is written."""
    before: Contents = {}
    after: Contents = {}
    modes = {}
    for file_patch in patchformats.parse(arguments.patch):
        old, new = (name and context.absolute_path(name) for name in (file_patch.old, file_patch.new))
        for path in {old, new} - set(after):
            if path:
                before[path] = after[path] = textfiles.load(path, context)
        try:
            if old and after[old] is None:
                raise ToolError("it does not exist")
            if new and new != old and after[new] is not None:
                raise ToolError(f"{context.display_path(new)} exists already")
            text = (
                FileText.of(after[old] or b"")
                if old and (new or any(hunk.lines for hunk in file_patch.hunks))
                else FileText()
            )
            content = text.encode(patchformats.apply_hunks(text.body, file_patch.hunks))
        except ToolError as error:
            raise ToolError(f"nothing was changed. {file_patch.old or file_patch.new}: {error}") from None
        if old:
            after[old] = None
        if new:
            after[new] = content
            if file_patch.executable is not None or (old and old != new):
                modes[new] = (
                    _is_executable(old or "", context)
                    if file_patch.executable is None
                    else file_patch.executable
                )
    return before, after, modes


def _is_executable(path: str, context: ToolContext) -> bool:
    return not context.env.run_uninterrupted(["test", "-x", context.env.to_guest_path(path)]).exit_code


def _write_or_remove(path: str, content: bytes | None, executable: bool | None, context: ToolContext) -> None:
    if content is not None:
        textfiles.store(path, content, context)
    if content is None or executable is not None:
        command = ["rm", "-f"] if content is None else ["chmod", "+x" if executable else "a-x"]
        result = context.env.run_uninterrupted([*command, context.env.to_guest_path(path)])
        if result.exit_code:
            raise ToolError(result.stderr.decode(errors="replace").strip())


def _diff(before: Contents, after: Contents, context: ToolContext) -> str:
    return "".join(textfiles.diff(context.display_path(path), before[path], after[path]) for path in after)
