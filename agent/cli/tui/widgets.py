"""The panel of hosts, and the dialog that asks for approval."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import OptionList, Static

from sandbox.audit.reader import Reader, as_int, text
from sandbox.util.errors import SandboxError

from ...core.events import Answer
from .rendering import coloured_diff, plain_text

_LABELS: dict[Answer, str] = {
    "once": "Allow once",
    "run": "Allow for this run",
    "always": "Always allow",
    "no": "No",
}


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
            is_model_call = event.get("rule") is None and "outside" in (event.get("process") or ())
            if event["verdict"] != "allow" or not (event["protocol"] == "dns" or is_model_call):
                self._counts[event["verdict"], text(event["host"])] += as_int(event.get("count"), 1)
        if network_events and self._counts:
            self.display = True
            self.refresh(layout=True)

    def render(self) -> Text:
        """A column beside the transcript, or in a narrow terminal a line under it."""
        lines = []
        for verdict, title, style in (("deny", "blocked", "red"), ("allow", "allowed", "green")):
            rows = [f"{host} ×{count}" for (kind, host), count in self._counts.items() if kind == verdict]
            lines += [plain_text(title, f"bold {style}"), *map(plain_text, rows[:-9:-1])] if rows else []
        return Text("  " if self.screen.has_class("narrow") else "\n").join(lines)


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
