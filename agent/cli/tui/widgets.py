"""The parts of the screen. Text from the model or the sandbox enters only through `plain`, never as markup."""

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

from sandbox.audit.reader import Reader, text, whole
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


def plain(words: str, style: str = "") -> Text:
    return Text(printable(words, keep="\n\t"), style)


def coloured(diff: str) -> Text:
    return Text("\n").join(
        plain(line, _DIFF_STYLES.get(line[:1], "")) for line in diff.rstrip("\n").split("\n")
    )


class Prompt(TextArea):
    class Sent(Message):
        def __init__(self, words: str) -> None:
            super().__init__()
            self.words = words

    def __init__(self, earlier: Sequence[str]) -> None:
        super().__init__(
            placeholder="Enter sends, Ctrl+J adds a line, /help lists commands", highlight_cursor_line=False
        )
        self._earlier, self._at, self._draft = list(earlier), len(earlier), ""

    def accept(self) -> None:
        self._earlier.append(self.text)
        self._at = len(self._earlier)
        self.clear()

    async def _on_key(self, event: events.Key) -> None:
        if event.key == "enter":
            if self.text.strip():
                self.post_message(self.Sent(self.text.strip()))
        elif event.key in ("ctrl+j", "shift+enter"):
            self.insert("\n")
        elif event.key == "up" and self.cursor_at_first_line and self._at:
            self._recall(-1)
        elif event.key == "down" and self.cursor_at_last_line and self._at < len(self._earlier):
            self._recall(1)
        else:
            return
        event.prevent_default()
        event.stop()

    def _recall(self, step: int) -> None:
        self._draft = self.text if self._at == len(self._earlier) else self._draft
        self._at += step
        self.text = [*self._earlier, self._draft][self._at]
        self.move_cursor(self.document.end)


class ToolCall(Collapsible):
    """Folded, unless it has a diff to show."""

    def __init__(self, started: ToolStarted) -> None:
        self._body = Static("running")
        summary = " ".join(started.summary[:200].split())
        label = printable(f"{started.agent}: " * bool(started.agent) + f"{started.tool} {summary}")
        super().__init__(self._body, title=Content(label).markup)

    def finish(self, finished: ToolFinished) -> None:
        self._body.update(coloured(finished.diff) if finished.diff else plain(finished.output))
        self.set_class(not finished.ok, "failed")
        self.collapsed = not (finished.diff or finished.refused) or finished.diff.count("\n") > 40


class Hosts(Static):
    """Allowed and blocked hosts, from the record as it grows."""

    def __init__(self) -> None:
        super().__init__()
        self._reader: Reader | None = None
        self._counts: Counter[tuple[str, str]] = Counter()

    def follow(self, record: Path) -> None:
        if not self._reader or self._reader.path != record:
            self._reader = Reader(record)
        try:
            news = [event for event, _ in self._reader.events(growing=True) if event["type"] == "network"]
        except SandboxError:
            return
        for event in news:
            if (event["verdict"], event["protocol"]) != ("allow", "dns"):
                self._counts[event["verdict"], text(event["host"])] += whole(event.get("count"), 1)
        if news and self._counts:
            lines = []
            for verdict, title, style in (("deny", "blocked", "red"), ("allow", "allowed", "green")):
                rows = [f"{host} ×{count}" for (kind, host), count in self._counts.items() if kind == verdict]
                lines += [plain(title, f"bold {style}"), *map(plain, rows[-8:])] if rows else []
            self.update(Text("\n").join(lines))
            self.display = True


class Asking(ModalScreen[Answer]):
    """It opens on "No" and has no letter keys, so that what was being typed allows nothing."""

    BINDINGS: ClassVar[list[BindingType]] = [("escape", "dismiss('no')", "No")]
    AUTO_FOCUS = "OptionList"

    def __init__(self, question: str, preview: str, choices: Sequence[Answer]) -> None:
        super().__init__()
        self._question, self._preview, self._choices = question, preview, choices

    def compose(self) -> ComposeResult:
        with Vertical():
            with VerticalScroll():
                yield Static(plain(self._question, "bold"))
                yield from [Static(coloured(self._preview))] if self._preview else []
            yield OptionList(*(_LABELS[choice] for choice in self._choices))

    def on_mount(self) -> None:
        self.query_one(OptionList).highlighted = len(self._choices) - 1

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(self._choices[event.option_index])
