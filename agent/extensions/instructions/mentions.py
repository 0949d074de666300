"""Attaches the files and folders that a text names as `@path`."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace

from sandbox.util import paths
from sandbox.util.text import listing

from ...core.tool import ToolOutput
from ...permissions.settings import Notify
from ...runner import Call, Runner
from . import markup
from .sources import Sources

MAX_ATTACHMENTS = 20
_MAX_REFERENCES = 500
_MAX_SCANNED = 200_000  # Characters. A longer task is data, such as a log.
_LINES = re.compile(r"(.+?)(?:(?:#L?|:)(\d{1,9})(?:-L?(\d{1,9}))?)?", re.DOTALL)


def call_tool(runner: Runner, tool: str, arguments: Mapping[str, object]) -> ToolOutput:
    """A call that the model did not make. Hooks, permissions and the audit log apply as if it had."""
    output = runner.call(Call(f"call_{os.urandom(8).hex()}", tool, arguments))
    runner.interrupt.check()
    return output


def attach(text: str, runner: Runner, sources: Sources, notify: Notify) -> list[ToolOutput]:
    """The output of Read or Glob for each `@path` that exists. Any other `@word` is only text."""
    env, references = sources.env, markup.references(text[:_MAX_SCANNED])
    if len(references) > _MAX_REFERENCES or re.search(r"\s@", text[_MAX_SCANNED:]):
        notify("the text is too long for each @path in it to be attached")
    parsed = [match for each in references[:_MAX_REFERENCES] if (match := _LINES.fullmatch(each))]
    names = [re.sub("^~(?=/)", lambda _: str(paths.home()), match[1]) for match in parsed]
    files = sources.probe([os.path.normpath(os.path.join(env.cwd, name)) for name in names])
    attached: list[ToolOutput] = []
    left_out: dict[str, list[str]] = {}
    remaining = env.policy.agent.context_window  # In characters, so about a quarter of it.
    for match, file in zip(parsed, files, strict=True):
        if file.kind == "missing":
            reason = "the sandbox has no such file" if markup.looks_like_path(match[1]) else ""
        elif len(attached) >= MAX_ATTACHMENTS or remaining <= 0:
            reason = "there is no room for more"
        else:
            if file.kind == "folder":
                output = call_tool(runner, "Glob", {"pattern": "**/*", "path": file.path})
            else:
                output = call_tool(runner, "Read", {"file_path": file.path} | _range(match[2], match[3]))
            reason = "" if output.ok else f"of this: {output.text[:300]}"
            attached.append(replace(output, text=f"@{match[0]}:\n{output.text}"))
            remaining -= len(output.text)
        if reason:
            left_out.setdefault(reason, []).append(f"@{match[0]}")
    for reason, mentions in left_out.items():
        notify(f"{listing(mentions, env.workspace)}: not attached, because {reason}")
    return attached


def _range(first: str | None, last: str | None) -> dict[str, object]:
    if not first:
        return {}
    start, end = sorted((max(1, int(first)), max(1, int(last or first))))
    return {"offset": start, "limit": end - start + 1}
