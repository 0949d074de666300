"""The messages that were typed while the agent worked."""

from dataclasses import dataclass
from typing import ClassVar

from textual.binding import BindingType
from textual.widgets import OptionList

from .rendering import one_line, plain_text


@dataclass(eq=False)
class QueuedMessage:
    text: str
    paused: bool = False  # What came before it did not finish, so it waits for the user's word.


class MessageQueue(OptionList):
    BINDINGS: ClassVar[list[BindingType]] = [("delete,backspace", "remove"), ("escape", "app.focus_input")]

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[QueuedMessage] = []
        self.editing: QueuedMessage | None = None
        self.display = False

    def put(self, text: str, *, paused: bool = False) -> None:
        self.messages.append(QueuedMessage(text, paused))
        self._redraw()

    def take(self) -> str | None:
        """The next message to send. There is none while the user is in the list or edits one of them."""
        ready = next((message for message in self.messages if not message.paused), None)
        if not ready or self.editing or self.has_focus:
            return None
        self.messages.remove(ready)
        self._redraw()
        return ready.text

    def set_paused(self, paused: bool) -> None:
        for message in self.messages:
            message.paused = paused
        self._redraw()

    def enter(self) -> bool:
        """Move the focus to the last message, if there is one."""
        if not self.messages or self.editing:
            return False
        self.focus().highlighted = len(self.messages) - 1
        return True

    def begin_edit(self, index: int) -> str:
        self.editing = self.messages[index]
        self._redraw()
        return self.editing.text

    def end_edit(self, text: str | None) -> None:
        """The message keeps its place. An empty text removes it, and None leaves it as it was."""
        if self.editing and text:
            self.editing.text = text
        elif self.editing and text is not None:
            self.messages.remove(self.editing)
        self.editing = None
        self._redraw()

    def action_remove(self) -> None:
        if self.highlighted is not None and self.messages.pop(self.highlighted) is self.editing:
            self.editing = None
        self._redraw()

    def action_cursor_down(self) -> None:
        if self.highlighted == len(self.messages) - 1:
            self.screen.focus_next()
        else:
            super().action_cursor_down()

    def on_focus(self) -> None:
        self.call_later(self._redraw)

    def on_blur(self) -> None:
        self.call_later(self._redraw)

    def _redraw(self) -> None:
        index = min(self.highlighted or 0, len(self.messages) - 1)
        self.clear_options().add_options(
            plain_text(
                f"{'✎' if each is self.editing else '‖' if each.paused else '›'} {one_line(each.text)}"
            )
            for each in self.messages
        )
        self.highlighted = index if self.has_focus and self.messages else None
        if self.has_focus and not self.messages:
            self.screen.focus_next()
        self.display = bool(self.messages)
        if self.editing:
            title = "editing · Enter saves · Esc cancels"
        elif self.has_focus:
            title = "Enter edits · Delete removes · Esc goes back"
        elif any(message.paused for message in self.messages):
            title = "paused · Enter in the empty box sends · Up edits"
        else:
            title = "queued · Up edits"
        self.border_title = f" {title} "
