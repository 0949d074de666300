"""The chat's screen. The agent works in a thread, and speaks to the screen only by messages."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.message import Message
from textual.widget import Widget
from textual.widgets import Markdown, Static

from sandbox.policy.hostnames import join_authority
from sandbox.util.errors import SandboxError
from sandbox.util.text import printable

from ...agent import Agent
from ...core import events
from ...core.conversation import text_of
from ...core.events import Answer, Event, Question
from ..console import progress, tokens
from . import commands
from .widgets import Asking, Hosts, Prompt, ToolCall, coloured, plain

_MOST_KEPT, _LONGEST_REPLY = 500, 200_000


class _Happened(Message):
    def __init__(self, what: Event | Text | None) -> None:
        """None means that the work in hand is over."""
        super().__init__()
        self.what = what


class Chat(App[None]):
    CSS_PATH = "chat.tcss"
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = "Prompt"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "interrupt"),
        Binding("pageup", "page(-1)", priority=True),
        Binding("pagedown", "page(1)", priority=True),
    ]
    agent: Agent  # Set before the app runs.

    def __init__(self) -> None:
        super().__init__()
        self.working: threading.Thread | None = None
        self._early: list[Event] | None = []
        self._asking, self._over = threading.Lock(), threading.Event()
        self._reply: Markdown | None = None
        self._calls: dict[str, ToolCall] = {}
        self._transcript, self._status, self._hosts = (
            VerticalScroll(id="transcript"),
            Static(id="status"),
            Hosts(),
        )

    def show(self, event: Event) -> None:
        self._early.append(event) if self._early is not None else self.post_message(_Happened(event))

    def ask(self, question: Question) -> Answer | None:
        words = f"{question.tool}: {question.summary}\n{question.reason}"
        return self._put(words, question.preview, question.choices)

    def ask_about_host(self, host: str, port: int) -> Answer:
        return self._put(
            f"A command wants to reach {join_authority(host, port)}", "", ("once", "run", "always", "no")
        )

    def stop_working(self) -> None:
        self._over.set()
        self.agent.interrupt.set()
        if self.working:
            self.working.join()

    def compose(self) -> ComposeResult:
        with Horizontal():
            yield self._transcript
            yield self._hosts
        yield Prompt(self.agent.conversation.state.get("prompts", ()))
        yield self._status

    async def on_mount(self) -> None:
        prompts = self.agent.conversation.state.get("prompts", ())
        for item in self.agent.conversation.items[-100:]:
            if item.get("role") == "assistant":
                await self._add(Markdown(printable(text_of(item), keep="\n\t"), open_links=False))
            elif item.get("role") == "user" and text_of(item) in prompts:
                await self._add(Static(plain(f"> {text_of(item)}"), classes="user"))
        early, self._early = self._early, None
        for event in early or ():
            self.show(event)
        self._transcript.anchor()
        self.set_interval(0.3, self._refresh_panels)
        self._refresh_panels()

    async def on_prompt_sent(self, message: Prompt.Sent) -> None:
        words = message.words
        if words.lower() in ("/quit", "/exit"):
            self.exit()
        elif self.working:
            self.notify("The agent is working. Esc interrupts it.")
        else:
            self.query_one(Prompt).accept()
            await self._add(Static(plain(f"> {words}"), classes="user"))
            self._transcript.anchor()
            is_command = words.startswith("/") and words.split()[0][1:].isalpha()
            self._start(
                lambda: commands.perform(self.agent, words) if is_command else self.agent.send(words).reason
            )

    def action_interrupt(self) -> None:
        if self.working:
            self.agent.interrupt.set()

    def action_page(self, pages: int) -> None:
        shown = self.screen.query_one(VerticalScroll)
        shown.scroll_page_up() if pages < 0 else shown.scroll_page_down()

    async def on__happened(self, message: _Happened) -> None:
        match event := message.what:
            case None:
                self.working, self._reply = None, None
            case Text():
                await self._add(Static(event))
            case events.TextDelta(agent=None):
                if not self._reply:
                    self._reply = Markdown(open_links=False)
                    await self._add(self._reply)
                await self._reply.append(printable(event.text, keep="\n\t"))
            case events.ModelReplied(agent=None):
                if not self._reply and event.text:  # A server that does not stream its text.
                    await self._add(Markdown(printable(event.text, keep="\n\t"), open_links=False))
                self._reply = None
            case events.ToolStarted():
                self._calls[event.call] = ToolCall(event)
                await self._add(self._calls[event.call])
            case events.ToolFinished() if event.call in self._calls:
                self._calls.pop(event.call).finish(event)
            case events.Notice():
                await self._add(Static(plain(event.text), classes="notice"))
            case events.Retrying() | events.Compacted():
                if self._reply and not event.agent:
                    await self._reply.remove()
                    self._reply = None
                await self._add(Static(plain(progress(event) or ""), classes="notice"))

    def _start(self, work: Callable[[], str]) -> None:
        def run() -> None:
            try:
                if said := work():
                    shown = said[:_LONGEST_REPLY] + "\n[cut]" * (len(said) > _LONGEST_REPLY)
                    self.post_message(_Happened(coloured(shown) if "\n@@ " in said else plain(shown)))
            except SandboxError as error:
                self.show(events.Notice(str(error)))
            except Exception as error:
                self.show(events.Notice(f"internal error; please report it: {error!r}"))
            finally:
                self.post_message(_Happened(None))

        self.agent.interrupt.clear()
        self.working = threading.Thread(target=run, daemon=True)
        self.working.start()

    def _put(self, words: str, preview: str, choices: Sequence[Answer]) -> Answer:
        answer: Future[Answer | None] = Future()
        with self._asking:
            self.call_later(lambda: self.push_screen(Asking(words, preview, choices), answer.set_result))
            while not (self._over.is_set() or self.agent.interrupt.is_set()):
                with suppress(TimeoutError):
                    return answer.result(0.1) or "no"
            self.call_later(lambda: isinstance(self.screen, Asking) and self.pop_screen())
        return "no"

    async def _add(self, widget: Widget) -> None:
        await self._transcript.mount(widget)
        if len(self._transcript.children) > _MOST_KEPT:
            await self._transcript.children[0].remove()

    def _refresh_panels(self) -> None:
        agent = self.agent
        self._hosts.follow(agent.env.audit_log.path)
        state = "working (Esc stops)" if self.working else agent.approver.settings.mode
        self._status.update(
            plain(f"{state} · {tokens(*vars(agent.budget.usage).values())} · {agent.model.name}")
        )
