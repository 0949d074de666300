"""Read, Write and Edit."""

import re

from pydantic import Field

from ..core.images import image_of
from ..core.tool import Arguments, Intent, ToolContext, ToolError, ToolOutput, TypedTool, Unlisted
from . import textfiles
from .textfiles import FileText

_MAX_LINE_LENGTH = 2000


class _FileArguments(Arguments):
    file_path: str


class _ReadArguments(_FileArguments):
    offset: int = Field(1, ge=0, description="The first line.")
    limit: int = Field(2000, gt=0, description="How many lines.")
    pages: Unlisted[str] = ""  # Only for a PDF, which is refused.
    allow_large: Unlisted[bool] = False


class Read(TypedTool[_ReadArguments]):
    name, arguments_model, description = (
        "Read",
        _ReadArguments,
        "Read a text file, with line numbers, or an image.",
    )

    def plan(self, arguments: _ReadArguments, context: ToolContext) -> Intent:
        path = context.absolute_path(arguments.file_path)
        return Intent("read", context.display_path(path), (path,))

    def act(self, arguments: _ReadArguments, context: ToolContext) -> ToolOutput:
        path = context.absolute_path(arguments.file_path)
        if (content := textfiles.load(path, context)) is None:
            raise ToolError(f"{context.display_path(path)} does not exist, or is outside the sandbox")
        if content.startswith(b"%PDF-"):
            raise ToolError("Read cannot show a PDF: convert it with Bash, as by pdftotext or pdftoppm")
        if output := _image_output(context.display_path(path), content):
            return output
        body, first = FileText.of(content).body, max(arguments.offset, 1)
        lines = textfiles.lines_of(body)
        textfiles.record_read(path, content, context)
        shown, remaining = list[str](), context.max_output - 120
        for number, line in enumerate(lines[first - 1 : first - 1 + arguments.limit], first):
            line = line.rstrip("\r\n").encode(errors="surrogateescape").decode(errors="replace")
            row = f"{number}\t{line[:_MAX_LINE_LENGTH]}{' [line cut]' * (len(line) > _MAX_LINE_LENGTH)}"
            if (remaining := remaining - len(row) - 1) < 0 and shown:
                break
            shown.append(row)
        next_line = first + len(shown)
        # Claude Code counts the empty text after the last line feed as a line.
        parts = body.encode(errors="surrogateescape").decode(errors="replace").split("\n")
        read = parts[first - 1 : next_line - 1 if next_line <= len(lines) else first - 1 + arguments.limit]
        file = {"filePath": path, "content": "\n".join(read), "numLines": len(read), "startLine": first}
        if not shown:
            shown.append(f"(the file has {len(lines)} lines)" if lines else "(the file is empty)")
        elif next_line <= len(lines):
            no_more = "allow_large cannot lift the limit; " * (arguments.allow_large and remaining < 0)
            shown.append(f"[{len(lines)} lines in all; {no_more}go on with offset={next_line}]")
        return ToolOutput(
            "\n".join(shown), response={"type": "text", "file": file | {"totalLines": len(parts)}}
        )


def _image_output(name: str, content: bytes) -> ToolOutput | None:
    try:
        if not (image := image_of(content)):
            return None
    except ValueError as error:
        raise ToolError(f"cannot show {name}: {error}") from None
    width, height = image.size
    sizes = {"originalWidth": width, "originalHeight": height, "displayWidth": width, "displayHeight": height}
    file = {
        "base64": image.base64,
        "type": image.media_type,
        "originalSize": len(content),
        "dimensions": sizes,
    }
    text = f"{name}: {image.media_type}, {width}x{height}"
    return ToolOutput(text, images=(image,), response={"type": "image", "file": file})


class _FileWriter[A: _FileArguments](TypedTool[A]):
    """The base of Write and Edit. A file with content must have been read since it last changed."""

    def new_content(self, arguments: A, before: bytes | None) -> bytes:
        raise NotImplementedError

    def response_fields(self, arguments: A, before: bytes | None) -> dict[str, object]:
        raise NotImplementedError

    def plan(self, arguments: A, context: ToolContext) -> Intent:
        path = context.absolute_path(arguments.file_path)
        name = context.display_path(path)
        return Intent(
            "edit",
            name,
            (path,),
            preview=lambda: textfiles.diff(name, *self._before_and_after(arguments, context)),
        )

    def act(self, arguments: A, context: ToolContext) -> ToolOutput:
        path = context.absolute_path(arguments.file_path)
        name, (before, after) = context.display_path(path), self._before_and_after(arguments, context)
        textfiles.store(path, after, context)
        verb = "created" if before is None else "changed"
        response = {
            "filePath": path,
            "originalFile": (before or b"").decode("utf-8-sig", "replace"),
            "structuredPatch": textfiles.hunks(before, after),
            "userModified": False,
        } | self.response_fields(arguments, before)
        diff = textfiles.diff(name, before, after)
        return ToolOutput(f"{verb} {name}", changed=(name,), diff=diff, response=response)

    def _before_and_after(self, arguments: A, context: ToolContext) -> tuple[bytes | None, bytes]:
        path = context.absolute_path(arguments.file_path)
        if before := textfiles.load(path, context):
            textfiles.require_fresh_read(path, before, context)
        return before, self.new_content(arguments, before)


class _WriteArguments(_FileArguments):
    content: str


class Write(_FileWriter[_WriteArguments]):
    name, arguments_model = "Write", _WriteArguments
    description = "Create a file, or replace one that you have read. For a small change use Edit."

    def new_content(self, arguments: _WriteArguments, before: bytes | None) -> bytes:
        return FileText.of(before or b"").encode(arguments.content)

    def response_fields(self, arguments: _WriteArguments, before: bytes | None) -> dict[str, object]:
        if before is None:
            return {
                "type": "create",
                "content": arguments.content,
                "originalFile": None,
                "structuredPatch": [],
            }
        return {"type": "update", "content": arguments.content}


class _EditArguments(_FileArguments):
    old_string: str
    new_string: str
    replace_all: bool = False


class Edit(_FileWriter[_EditArguments]):
    name, arguments_model = "Edit", _EditArguments
    description = (
        "Replace exact text in a file that you have read. old_string must be unique, unless replace_all."
    )

    def new_content(self, arguments: _EditArguments, before: bytes | None) -> bytes:
        if not arguments.old_string:
            if before:
                raise ToolError("old_string is empty, which only creates a file, and this one has content")
            return FileText().encode(arguments.new_string)
        if before is None:
            raise ToolError("the file does not exist: create it with Write")
        if arguments.old_string == arguments.new_string:
            raise ToolError("old_string and new_string are the same")
        text = FileText.of(before)
        old, new = (string.replace("\r\n", "\n") for string in (arguments.old_string, arguments.new_string))
        pattern = re.compile(r"\r?\n".join(map(re.escape, old.split("\n"))))  # A file may mix its line ends.
        found = len(pattern.findall(text.body))
        if not found:
            raise ToolError("old_string is not in the file: copy it exactly, without the line numbers")
        if found > 1 and not arguments.replace_all:
            raise ToolError(f"old_string is there {found} times: add lines around it, or set replace_all")
        return text.encode(
            pattern.sub(lambda m: new.replace("\n", "\r\n") if "\r\n" in m[0] else new, text.body)
        )

    def response_fields(self, arguments: _EditArguments, before: bytes | None) -> dict[str, object]:
        return {
            "oldString": arguments.old_string,
            "newString": arguments.new_string,
            "replaceAll": arguments.replace_all,
        }
