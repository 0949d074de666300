"""The chat's widgets.

Text from the model or the sandbox is escaped and never read as markup, against terminal escape injection.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Vertical, VerticalScroll
from textual.content import Content
from textual.message import Message
from textual.screen import ModalScreen
from textual.widgets import Collapsible, OptionList, Static, TextArea

from sandbox.audit.reader import Reader, as_int, text
from sandbox.util.errors import SandboxError
from sandbox.util.text import printable

from ...core.events import Answer, ToolFinished, ToolStarted

_LABELS: dict[Answer, str] = {
    "once": "Allow once",
    "run": "Allow for this run",
    "always": "Always allow",
    "no": "No",
}
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def plain_text(untrusted: str, style: str = "") -> Text:
    return Text(printable(untrusted, keep="\n\t"), style)


def coloured_diff(diff: str) -> Text:
    return Text("\n").join(
        plain_text(line, _DIFF_STYLES.get(line[:1], "")) for line in diff.rstrip("\n").split("\n")
    )


class PromptInput(TextArea):
    """The input box, with a history of earlier prompts."""

    class Submitted(Message):
        def __init__(self, text: str) -> None:
            super().__init__()
            self.text = text

    def __init__(self, history: Sequence[str]) -> None:
        super().__init__(
            placeholder="Enter sends, Ctrl+J adds a line, /help lists commands", highlight_cursor_line=False
        )
        self._history, self._history_index, self._draft = list(history), len(history), ""

    def accept(self) -> None:
        self._history.append(self.text)
        self._history_index = len(self._history)
        self.clear()

    async def _on_key(self, event: events.Key) -> None:
        if event.key == "enter":
            if self.text.strip():
                self.post_message(self.Submitted(self.text.strip()))
        elif event.key in ("ctrl+j", "shift+enter"):
            self.insert("\n")
        elif event.key == "up" and self.cursor_at_first_line and self._history_index:
            self._recall(-1)
        elif event.key == "down" and self.cursor_at_last_line and self._history_index < len(self._history):
            self._recall(1)
        else:
            return
        event.prevent_default()
        event.stop()

    def _recall(self, step: int) -> None:
        self._draft = self.text if self._history_index == len(self._history) else self._draft
        self._history_index += step
        self.text = [*self._history, self._draft][self._history_index]
        self.move_cursor(self.document.end)


class ToolCallView(Collapsible):
    """A tool call. It is collapsed unless it was refused or has a short diff to show."""

    def __init__(self, started: ToolStarted) -> None:
        self._body = Static("running")
        summary = " ".join(started.summary[:200].split())
        label = printable(f"{started.agent}: " * bool(started.agent) + f"{started.tool} {summary}")
        # A string would be parsed as markup, and Textual's escaping misses tags such as `[A]`.
        super().__init__(self._body, title=Content(label))  # type: ignore[arg-type]

    def finish(self, finished: ToolFinished) -> None:
        self._body.update(coloured_diff(finished.diff) if finished.diff else plain_text(finished.output))
        self.set_class(not finished.ok, "failed")
        self.collapsed = not (finished.diff or finished.refused) or finished.diff.count("\n") > 40


class HostsPanel(Static):
    """Allowed and blocked hosts, read from the audit log as it grows."""

    def __init__(self) -> None:
        super().__init__()
        self._reader: Reader | None = None
        self._counts: Counter[tuple[str, str]] = Counter()

    def follow(self, audit_log: Path) -> None:
        if not self._reader or self._reader.path != audit_log:
            self._reader = Reader(audit_log)
        try:
            network_events = [
                event for event, _ in self._reader.events(growing=True) if event["type"] == "network"
            ]
        except SandboxError:
            return
        for event in network_events:
            if (event["verdict"], event["protocol"]) != ("allow", "dns"):
                self._counts[event["verdict"], text(event["host"])] += as_int(event.get("count"), 1)
        if network_events and self._counts:
            lines = []
            for verdict, title, style in (("deny", "blocked", "red"), ("allow", "allowed", "green")):
                rows = [f"{host} ×{count}" for (kind, host), count in self._counts.items() if kind == verdict]
                lines += [plain_text(title, f"bold {style}"), *map(plain_text, rows[-8:])] if rows else []
            self.update(Text("\n").join(lines))
            self.display = True


class ApprovalScreen(ModalScreen[Answer]):
    """Opens on "No" and has no letter shortcuts, so that text that the user was typing cannot approve a call."""

    BINDINGS: ClassVar[list[BindingType]] = [("escape", "dismiss('no')", "No")]
    AUTO_FOCUS = "OptionList"

    def __init__(self, question: str, preview: str, choices: Sequence[Answer]) -> None:
        super().__init__()
        self._question, self._preview, self._choices = question, preview, choices

    def compose(self) -> ComposeResult:
        with Vertical():
            with VerticalScroll():
                yield Static(plain_text(self._question, "bold"))
                yield from [Static(coloured_diff(self._preview))] if self._preview else []
            yield OptionList(*(_LABELS[choice] for choice in self._choices))

    def on_mount(self) -> None:
        self.query_one(OptionList).highlighted = len(self._choices) - 1

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(self._choices[event.option_index])
