"""The scrolling record of a chat. Any thread may add to it, and it draws what has gathered a few times a second."""

import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from rich.text import Text
from textual.containers import VerticalScroll
from textual.widget import Widget
from textual.widgets import Markdown, Static

from sandbox.util.text import pluralize, printable

from ...core import events
from ...core.conversation import Conversation, text_of
from ...core.tool import ToolError
from ...runner import parse_arguments
from ..console import progress_line
from .folds import MAX_TAIL_LENGTH, Fold, ReasoningView, ToolCallView
from .rendering import plain_text

MAX_WIDGETS = 1500  # Layout takes time for each one, on every change.
_MAX_REPLAYED_ITEMS, _MAX_PROMPT_LINES = 60, 10
_REDRAW_SECONDS = 0.08
_FAILED_OUTPUT = re.compile(r"Error: |Refused: |Interrupted |exit code [^0]")
_DELTAS = (events.TextDelta, events.ReasoningDelta, events.ToolOutputDelta)


@dataclass(frozen=True)
class UserLine:
    text: str


@dataclass(frozen=True)
class AddedContext:
    """A message of a stored conversation that the user did not type, such as a summary."""

    text: str


Entry = events.Event | UserLine | AddedContext | Text | Literal["turn ended", "cleared"]


class Transcript(VerticalScroll, can_focus=False):
    def __init__(self) -> None:
        super().__init__()
        self._pending: list[Entry] = []
        self._pending_lock = threading.Lock()
        self._streamed: list[Markdown | ReasoningView] = []  # By the model call that is going on.
        self._calls: dict[str, ToolCallView] = {}
        self._after_shell_line = self._unfolded = False

    def add(self, entry: Entry) -> None:
        """Pieces of one stream are joined, so that a flood of output costs neither memory nor redraws."""
        with self._pending_lock:
            last = self._pending[-1] if self._pending else None
            if (
                isinstance(entry, _DELTAS)
                and isinstance(last, _DELTAS)
                and replace(last, text=entry.text) == entry
            ):
                text = last.text + entry.text
                is_output = isinstance(entry, events.ToolOutputDelta)
                self._pending[-1] = replace(entry, text=text[-MAX_TAIL_LENGTH:] if is_output else text)
            else:
                self._pending.append(entry)

    def replay(self, conversation: Conversation) -> None:
        with self._pending_lock:
            self._pending[:0] = history(conversation)

    def toggle_all(self) -> None:
        self._unfolded = not self._unfolded
        for fold in self.query(Fold):
            fold.collapsed = not self._unfolded

    def on_mount(self) -> None:
        self.anchor()
        self.set_interval(_REDRAW_SECONDS, self._draw_pending)

    async def _draw_pending(self) -> None:
        with self._pending_lock:
            entries, self._pending = self._pending, []
        for entry in entries:
            if self.is_attached:
                await self._draw(entry)

    async def _draw(self, entry: Entry) -> None:
        match entry:
            case "cleared":
                await self.remove_children()
            case "turn ended":
                self._end_stream()
                await self._drop_oldest()
            case UserLine(text):
                self._after_shell_line = text.startswith("!")
                await self.mount(_user_line(text))
            case AddedContext(text):
                await self.mount(Fold(text, text, "context"))
            case Text():
                await self.mount(Static(entry))
            case events.TextDelta(agent=None):
                await self._stream_text(entry.text)
            case events.ReasoningDelta(agent=None):
                await self._stream_reasoning(entry.text)
            case events.ModelReplied(agent=None):
                if entry.text and not any(isinstance(each, Markdown) for each in self._streamed):
                    await self._stream_text(entry.text)  # A server that does not stream its text.
                self._end_stream()
            case events.ToolStarted():
                await self._drop_oldest()
                view = self._calls[entry.call] = ToolCallView(entry, typed=self._after_shell_line)
                self._after_shell_line = False
                await self._mount_fold(view)
            case events.ToolOutputDelta() if entry.call in self._calls:
                self._calls[entry.call].append(entry.text)
            case events.ToolFinished() if entry.call in self._calls:
                self._calls.pop(entry.call).finish(entry)
            case events.Notice():
                await self.mount(Static(plain_text(entry.text), classes="notice"))
            case events.Retrying() | events.Compacted():
                if not entry.agent:
                    await self.remove_children(self._streamed)
                    self._streamed = []
                await self.mount(Static(plain_text(progress_line(entry) or ""), classes="notice"))

    async def _stream_text(self, text: str) -> None:
        reply = self._streamed[-1] if self._streamed else None
        if not isinstance(reply, Markdown):
            if not text.strip():
                return
            if reply:
                reply.finish()
            self._streamed.append(reply := Markdown(open_links=False))
            await self.mount(reply)
        if reply.is_attached:  # Nothing is mounted while the chat closes.
            await reply.append(printable(text.replace("\r", ""), keep="\n\t"))

    async def _stream_reasoning(self, text: str) -> None:
        # There is one view for each model call, so that reasoning amid the text does not split a code block.
        view = next((each for each in self._streamed if isinstance(each, ReasoningView)), None)
        if view is None:
            if not text.strip():
                return
            self._streamed.insert(0, view := ReasoningView())
            await self._mount_fold(view)
        view.append(text, self.size.width - 4)

    async def _mount_fold(self, fold: Fold) -> None:
        fold.collapsed = not self._unfolded
        await self.mount(fold)

    def _end_stream(self) -> None:
        for each in self._streamed:
            if isinstance(each, ReasoningView):
                each.finish()
        self._streamed = []

    async def _drop_oldest(self) -> None:
        """Dropping entries moves the rest, so more are kept while the user has scrolled up."""
        room = MAX_WIDGETS * (1 if self.is_vertical_scroll_end else 3)
        oldest = []
        for age, child in enumerate(reversed(self.children)):
            room -= len(child.walk_children(with_self=True))
            if room < 0 and age > 3 and not child.has_class("running"):
                oldest.append(child)
        if oldest:
            await self.remove_children(oldest)
            await self.mount(Static("Earlier entries are no longer shown.", classes="context"), before=0)


def _user_line(text: str) -> Widget:
    if (count := text.count("\n") + 1) <= _MAX_PROMPT_LINES and len(text) <= 200 * _MAX_PROMPT_LINES:
        return Static(plain_text("> " + text.replace("\n", "\n  ")), classes="user")
    return Fold(f"({pluralize(count, 'line')}) {text}", text, "user")


def history(conversation: Conversation) -> Iterator[Entry]:
    """The end of a stored conversation, as the entries that it first caused."""
    items, prompts = conversation.items[-_MAX_REPLAYED_ITEMS:], conversation.state.get("prompts", ())
    if len(items) < len(conversation.items):
        yield Text("Earlier entries are not shown.", "dim")
    tools: dict[str, str] = {}
    for item in items:
        if item["type"] == "function_call":
            values = {}
            with suppress(ToolError):
                values = dict(parse_arguments(item["arguments"]))
            summary = values.get("command") or values.get("file_path") or next(iter(values.values()), "")
            tools[item["call_id"]] = item["name"]
            yield events.ToolStarted(item["call_id"], item["name"], str(summary), values)
        elif item["type"] == "function_call_output" and (tool := tools.pop(item["call_id"], None)):
            output = text_of(item)
            yield events.ToolFinished(item["call_id"], tool, not _FAILED_OUTPUT.match(output), output, "", 0)
        elif item.get("role") == "assistant":
            yield from (events.TextDelta(text_of(item)), "turn ended")
        elif item.get("role") == "user":
            if (text := text_of(item)) in prompts:
                yield UserLine(text)
            elif not text.startswith("<"):  # The prompt's sections are in tags.
                yield AddedContext(text)
    for call, tool in tools.items():
        yield events.ToolFinished(call, tool, False, "The run ended before this call did.", "", 0)
