"""How a tool call is shown to hooks. Each way to make a change must look like the call that a guard expects."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

from ...core.tool import Intent, Refused, Tool, ToolContext, ToolError, ToolOutput
from ...tools import patchformats, textfiles
from ...tools.patchformats import FilePatch, Hunk

_RESPONSE_KEYS = {
    "file_path": "filePath",
    "content": "content",
    "old_string": "oldString",
    "new_string": "newString",
}


@dataclass(frozen=True)
class CallView:
    """The `tool_name` and `tool_input` for one run of a hook."""

    name: str
    input: Mapping[str, Any]
    intent: Intent
    # `call` is the call itself, `patch` a part of a patch as another tool, and `target` what a symlink leads to.
    kind: Literal["call", "patch", "target"] = "call"

    @property
    def path(self) -> str | None:
        return self.input.get("file_path") if self.intent.paths else None

    def at(self, path: str) -> "CallView":
        intent = replace(self.intent, paths=(path,))
        return replace(self, input={**self.input, "file_path": path}, intent=intent, kind="target")


# The forms of one change. A hook is shown each view of the first form that it matches.
Forms = list[list[CallView]]


def before(tool: Tool, arguments: Mapping[str, Any], context: ToolContext) -> list[Forms]:
    """A guard for a path must also see a call that reaches that path through a symlink."""
    changes, resolve = _changes(tool, arguments, context, done=False), cache(context.env.resolve_symlinks)
    return changes + [
        [[view.at(real) for view in form] for form in forms]
        for forms in changes
        if (path := forms[0][0].path) and (real := resolve(path)) != path
    ]


def after(tool: Tool, arguments: Mapping[str, Any], context: ToolContext) -> list[Forms]:
    return _changes(tool, arguments, context, done=True)


def response(view: CallView, output: ToolOutput) -> object:
    """The `tool_response`. An object also has `output` and `success`, for every tool."""
    given = output.response
    if view.kind == "patch":
        given = {_RESPONSE_KEYS[key]: value for key, value in view.input.items() if key in _RESPONSE_KEYS}
    if given is None or isinstance(given, Mapping):
        return {**(given or {}), "output": output.text, "success": output.ok}
    return given


def changed_input(view: CallView, updated: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """The call's new arguments, if a hook's `updatedInput` changes any. Raises Refused if it cannot be applied."""
    if updated is None or view.kind == "target":
        return None
    differing = {key for key, value in updated.items() if view.input.get(key) != value}
    if view.name != "ApplyPatch" and view.kind != "patch":
        return None if updated == view.input else updated
    if differing - {"patch"}:
        raise Refused("a hook would change this edit, and cannot do so in a patch: use Edit or Write")
    return {"patch": updated["patch"]} if differing else None


def _changes(tool: Tool, arguments: Mapping[str, Any], context: ToolContext, *, done: bool) -> list[Forms]:
    intent = tool.intent(arguments, context)
    arguments = intent.arguments or arguments
    if tool.name not in ("Read", "Write", "Edit", "ApplyPatch"):
        return [[[CallView(tool.name, arguments, intent)]]]
    changes = [
        [[CallView(tool.name, {**arguments, "file_path": path}, replace(intent, paths=(path,)))]]
        for path in intent.paths
    ]
    return changes + (
        list(_patch_changes(arguments["patch"], context, done)) if tool.name == "ApplyPatch" else []
    )


def _patch_changes(patch: str, context: ToolContext, done: bool) -> Iterator[Forms]:
    def view(name: str, path: str, **fields: object) -> CallView:
        intent = Intent("edit", path, (path,))
        return CallView(name, {"file_path": path, **fields, "patch": patch}, intent, "patch")

    def edit(path: str, old: str, new: str) -> CallView:
        return view("Edit", path, old_string=old, new_string=new, replace_all=False)

    texts: dict[str, str] = {}  # A patch may name a file twice.
    for part in patchformats.parse(patch):
        old, new = (name and context.absolute_path(name) for name in (part.old, part.new))
        previous = (texts[old] if old in texts else _load(old, context)) if old else ""
        if old and old != new:  # A deletion, or the first half of a rename.
            yield [[view("Write", old, content="")], [edit(old, previous, "")]]
        if not new:
            continue
        texts[new] = text = _load(new, context) if done else _patched(previous, part)
        write = [view("Write", new, content=text)]
        edits = [edit(new, _side(hunk, "-"), _side(hunk, "+")) for hunk in part.hunks if hunk.lines]
        if old == new and edits:
            yield [edits, write]
        else:  # A new file, the second half of a rename, or only a change of mode.
            yield [write, [edit(new, previous if old == new else "", text)]]


def _side(hunk: Hunk, sign: str) -> str:
    return "\n".join(line[1:] for line in hunk.lines if line[0] in (" ", sign))


def _load(path: str, context: ToolContext) -> str:
    """A file that cannot be read cannot be patched either, and the tool says why."""
    try:
        content = textfiles.load(path, context) or b""
    except ToolError:
        return ""
    return content.decode("utf-8-sig", "replace").replace("\r\n", "\n")


def _patched(text: str, part: FilePatch) -> str:
    try:
        return patchformats.apply_hunks(text, part.hunks)
    except ToolError:  # The tool reports that, once the call is permitted.
        return "\n".join(_side(hunk, "+") for hunk in part.hunks)
