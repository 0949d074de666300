"""The transcript's entries that fold: tool calls, reasoning and long texts."""

import re
import textwrap
from typing import Any

from rich.text import Text
from textual.app import ComposeResult
from textual.content import Content
from textual.widgets import Collapsible, Static

from sandbox.util.text import printable

from ...core.events import ToolFinished, ToolStarted
from .rendering import coloured_diff, one_line, plain_text, readable

MAX_TAIL_LENGTH = 32_000
_RUNNING_LINES, _FINISHED_LINES, _TYPED_LINES, _REASONING_LINES, _DIFF_LINES = 8, 3, 200, 4, 40
_SHELL_TOOLS = ("Bash", "BashOutput", "KillShell")


class Fold(Collapsible):
    """A title, with a short preview under it while it is folded, and the whole text otherwise."""

    def __init__(self, title: str, body: str = "", classes: str = "") -> None:
        self._body, self._preview = Static(plain_text(body)), Static(classes="preview")
        self._preview.display = False
        super().__init__(self._body, classes=classes)
        self.set_title(title)

    def compose(self) -> ComposeResult:
        yield from super().compose()
        yield self._preview

    def set_title(self, title: str) -> None:
        # A string would be parsed as markup, and Textual's escaping misses tags such as `[A]`.
        self._title.label = Content(printable(one_line(title)))

    def set_preview(self, *parts: Text) -> None:
        self._preview.update(Text("\n").join(filter(None, parts)))
        self._preview.styles.display = None if any(parts) else "none"

    def scroll_visible(self, *arguments: Any, **options: Any) -> None:
        """A call that unfolds by itself must not take the view from a user who has scrolled up."""
        if self.has_focus_within:
            super().scroll_visible(*arguments, **options)


class ReasoningView(Fold):
    def __init__(self) -> None:
        super().__init__("Thinking")
        self._text = ""

    def append(self, text: str, width: int) -> None:
        self._text += text
        self._body.update(plain_text(self._text.strip()))
        last = [line for line in self._text.split("\n") if line.strip()][-_REASONING_LINES:]
        lines = [part for line in last for part in textwrap.wrap(line, max(10, width))]
        self.set_preview(plain_text("\n".join(lines[-_REASONING_LINES:])))

    def finish(self) -> None:
        self.set_title("Thought: " + self._text.strip().partition("\n")[0].strip("*# "))
        self.set_preview()


class ToolCallView(Fold):
    """Folded, it shows the end of a command's output. Unfolded, it shows what the model was given."""

    def __init__(self, started: ToolStarted, *, typed: bool = False) -> None:
        """`typed` says that the user ran it, and so wants to read its output."""
        summary = started.summary
        # The title has room for only a part of a long command.
        self._heading = f"{summary}\n\n" if "\n" in summary or len(summary) > 60 else ""
        self._tail, self._typed = "", typed
        title = f"{started.agent}: " * bool(started.agent) + f"{started.tool} {summary}"
        super().__init__(title, self._heading + "running", "running" + " typed" * typed)

    def append(self, output: str) -> None:
        self._tail = (self._tail + output)[-MAX_TAIL_LENGTH:]
        self.set_preview(self._last_lines(_RUNNING_LINES))
        self._body.update(plain_text(self._heading) + self._last_lines(_TYPED_LINES))

    def finish(self, finished: ToolFinished) -> None:
        ran_command = finished.tool in _SHELL_TOOLS and not finished.refused
        output = readable(finished.output) if ran_command else finished.output
        self.remove_class("running").set_class(not finished.ok, "failed")
        if finished.diff:
            self._body.update(coloured_diff(finished.diff))
            self.collapsed &= finished.diff.count("\n") > _DIFF_LINES
            return
        # The exit status and the sandbox's notes come before the output.
        status = re.split(r"\nstd(?:out|err):\n", output, maxsplit=1)[0]
        # An interrupted command's result has none of its output.
        unreported = f"{readable(self._tail).rstrip()}\n" if self._tail and status == output else ""
        self._body.update(plain_text(self._heading + unreported + output))
        notes = status.removeprefix("exit code 0").strip() if ran_command or not finished.ok else ""
        self.set_preview(
            self._last_lines(_FINISHED_LINES),
            plain_text("\n".join(line[:500] for line in notes.split("\n")[:6]), "italic"),
        )
        self._tail = ""

    def _last_lines(self, count: int) -> Text:
        lines = readable(self._tail).rstrip().split("\n")
        count = _TYPED_LINES if self._typed else count
        width = MAX_TAIL_LENGTH if self._typed else max(10, self.app.size.width - 8)
        shown = [plain_text(line) for line in ["…"] * (len(lines) > count == _TYPED_LINES) + lines[-count:]]
        for line in shown:
            line.truncate(width, overflow="ellipsis")
        return Text("\n").join(shown)
