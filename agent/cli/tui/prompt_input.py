"""The input box, with its history and its list of completions."""

import re
from collections.abc import Callable, Sequence

from rich.text import Text
from textual import events
from textual.message import Message
from textual.widgets import OptionList, TextArea

from sandbox.util.text import printable

from .completion import Candidate, word_before_cursor
from .rendering import one_line, plain_text


class CompletionList(OptionList, can_focus=False):
    def __init__(self) -> None:
        super().__init__()
        self.candidates: Sequence[Candidate] = ()
        self.display = False

    def offer(self, candidates: Sequence[Candidate]) -> None:
        self.candidates, self.display = candidates, bool(candidates)
        width = min(28, max((len(candidate.text) for candidate in candidates), default=0))
        self.clear_options().add_options(
            Text.assemble(
                plain_text(each.text.ljust(width + 1)), plain_text(one_line(each.description), "dim")
            )
            for each in candidates
        )
        self.highlighted = 0 if candidates else None


class PromptInput(TextArea):
    class Submitted(Message):
        def __init__(self, text: str) -> None:
            super().__init__()
            self.text = text

    def __init__(
        self, complete: Callable[[str], Sequence[Candidate]], leave_upwards: Callable[[], bool]
    ) -> None:
        """`leave_upwards` is called for Up in an empty box, and says whether it has taken the key."""
        super().__init__(
            placeholder="Enter sends · @ names a file · ! runs a command · /help", highlight_cursor_line=False
        )
        self.completions = CompletionList()
        self._complete, self._leave_upwards = complete, leave_upwards
        self._history: list[str] = []
        self._history_index, self._draft, self._refused = 0, "", ""
        self._uncompleted: str | None = None  # A text for which no completions are wanted.
        self._has_chosen = False

    def remember(self, *texts: str) -> None:
        self._history += [text for text in texts if text.strip() and [text] != self._history[-1:]]
        self._history_index = len(self._history)

    def accept(self) -> None:
        """Empty the box. Up brings its text back."""
        self.remember(self.text)
        self.clear()

    def fill(self, text: str) -> None:
        self.text = self._uncompleted = _without_controls(text)
        self.move_cursor(self.document.end)

    def restore(self, text: str) -> None:
        """Put back a line that was refused. It is selected, so that a new message replaces it."""
        if not self.text:
            self.fill(text)
            self.select_all()
            self._refused = self.text

    @property
    def text_to_copy(self) -> str:
        """What the user has selected, as opposed to `restore`."""
        return "" if self.selected_text == self._refused else self.selected_text

    def refresh_completions(self) -> None:
        self.completions.offer(self._complete("" if self.text == self._uncompleted else self._word))
        self._has_chosen = False

    def take_completion(self, index: int) -> None:
        row, column = self.cursor_location
        text = printable(self.completions.candidates[index].text)
        self.replace(text, (row, column - len(self._word)), (row, column), maintain_selection_offset=False)
        self.refresh_completions()

    def on_text_area_selection_changed(self) -> None:
        self.refresh_completions()

    @property
    def _word(self) -> str:
        return word_before_cursor(self.get_text_range((0, 0), self.cursor_location))

    async def _on_paste(self, event: events.Paste) -> None:
        self.replace(_without_controls(event.text), *self.selection, maintain_selection_offset=False)
        event.prevent_default().stop()

    async def _on_key(self, event: events.Key) -> None:
        if event.key in ("tab", "enter") and not self._has_chosen:
            self.refresh_completions()  # Keys that come in a burst are ahead of the list.
        if (self.completions.candidates and self._completion_key(event.key)) or self._editing_key(event.key):
            event.prevent_default().stop()

    def _completion_key(self, key: str) -> bool:
        """Enter takes only a completion that the user moved to, so it never changes a message unasked."""
        if key in ("up", "down"):
            self.completions.action_cursor_up() if key == "up" else self.completions.action_cursor_down()
            self._has_chosen = True
        elif key == "tab" or (key == "enter" and self._has_chosen):
            self.take_completion(self.completions.highlighted or 0)
        elif key == "escape":
            self._uncompleted = self.text
            self.refresh_completions()
        else:
            return False
        return True

    def _editing_key(self, key: str) -> bool:
        row, column = location = self.cursor_location
        if key == "enter" and self.document[row][:column].endswith("\\") and self.cursor_at_end_of_text:
            self.replace("\n", (row, column - 1), location)
        elif key == "enter":
            self.post_message(self.Submitted(self.text.strip()))
            self.accept()  # At once, since the next line's keys may be waiting already.
        elif key in ("ctrl+j", "shift+enter", "alt+enter"):
            self.insert("\n")
        elif key == "up" and not self.text and self._leave_upwards():
            pass
        elif key == "up" and self.navigator.is_first_wrapped_line(location) and self._history_index:
            self._recall(-1)
        elif (
            key == "down"
            and self.navigator.is_last_wrapped_line(location)
            and self._history_index < len(self._history)
        ):
            self._recall(1)
        else:
            return key == "tab"
        return True

    def _recall(self, step: int) -> None:
        self._draft = self.text if self._history_index == len(self._history) else self._draft
        self._history_index += step
        self.fill([*self._history, self._draft][self._history_index])


def _without_controls(text: str) -> str:
    """The box draws its text as it is. Terminals end a pasted line with a carriage return."""
    text = re.sub(r"\r\n?", "\n", text)
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda control: printable(control[0]), text)
