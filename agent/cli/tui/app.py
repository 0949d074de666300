"""The chat's screen. The agent runs in a worker thread, which updates the screen only by posting messages."""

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

from sandbox.audit import runs
from sandbox.policy.hostnames import join_authority
from sandbox.util.errors import SandboxError
from sandbox.util.text import printable

from ...agent import Agent
from ...core import events
from ...core.conversation import text_of
from ...core.events import Answer, Event, Question
from ..console import format_tokens, progress_line
from . import commands
from .widgets import ApprovalScreen, HostsPanel, PromptInput, ToolCallView, coloured_diff, plain_text

_MAX_WIDGETS, _MAX_REPLY_LENGTH = 500, 200_000


class _AgentUpdate(Message):
    def __init__(self, content: Event | Text | None) -> None:
        """None means that the worker thread has finished."""
        super().__init__()
        self.content = content


class ChatApp(App[None]):
    CSS_PATH = "chat.tcss"
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = "PromptInput"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "interrupt"),
        Binding("pageup", "page(-1)", priority=True),
        Binding("pagedown", "page(1)", priority=True),
    ]
    agent: Agent  # Set before the app runs.

    def __init__(self) -> None:
        super().__init__()
        self.worker: threading.Thread | None = None
        self._events_before_mount: list[Event] | None = []
        self._prompt_lock, self._stopping = threading.Lock(), threading.Event()
        self._reply: Markdown | None = None
        self._calls: dict[str, ToolCallView] = {}
        self._transcript = VerticalScroll(id="transcript")
        self._status, self._hosts = Static(id="status"), HostsPanel()

    def show(self, event: Event) -> None:
        if self._events_before_mount is None:
            self.post_message(_AgentUpdate(event))
        else:
            self._events_before_mount.append(event)

    def ask(self, question: Question) -> Answer | None:
        text = f"{question.tool}: {question.summary}\n{question.reason}"
        return self._prompt(text, question.preview, question.choices)

    def ask_about_host(self, host: str, port: int) -> Answer:
        return self._prompt(
            f"A command wants to reach {join_authority(host, port)}", "", ("once", "run", "always", "no")
        )

    def stop_worker(self) -> None:
        self._stopping.set()
        self.agent.interrupt.set()
        if self.worker:
            self.worker.join()

    def compose(self) -> ComposeResult:
        with Horizontal():
            yield self._transcript
            yield self._hosts
        yield PromptInput(self.agent.conversation.state.get("prompts", ()))
        yield self._status

    async def on_mount(self) -> None:
        prompts = self.agent.conversation.state.get("prompts", ())
        for item in self.agent.conversation.items[-100:]:
            if item.get("role") == "assistant":
                await self._add(Markdown(printable(text_of(item), keep="\n\t"), open_links=False))
            elif item.get("role") == "user" and text_of(item) in prompts:
                await self._add(Static(plain_text(f"> {text_of(item)}"), classes="user"))
        early, self._events_before_mount = self._events_before_mount, None
        for event in early or ():
            self.show(event)
        self._transcript.anchor()
        self.set_interval(0.3, self._refresh_panels)
        self._refresh_panels()

    async def on_prompt_input_submitted(self, message: PromptInput.Submitted) -> None:
        text = message.text
        if text.lower() in ("/quit", "/exit"):
            self.exit()
        elif self.worker:
            self.notify("The agent is working. Esc interrupts it.")
        else:
            self.query_one(PromptInput).accept()
            await self._add(Static(plain_text(f"> {text}"), classes="user"))
            self._transcript.anchor()
            is_command = text.startswith("/") and text.split()[0][1:].isalpha()
            self._start(
                lambda: commands.run_command(self.agent, text) if is_command else self.agent.send(text).reason
            )

    def action_interrupt(self) -> None:
        if self.worker:
            self.agent.interrupt.set()

    def action_page(self, pages: int) -> None:
        shown = self.screen.query_one(VerticalScroll)
        shown.scroll_page_up() if pages < 0 else shown.scroll_page_down()

    async def on__agent_update(self, message: _AgentUpdate) -> None:
        match event := message.content:
            case None:
                self.worker, self._reply = None, None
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
                self._calls[event.call] = ToolCallView(event)
                await self._add(self._calls[event.call])
            case events.ToolFinished() if event.call in self._calls:
                self._calls.pop(event.call).finish(event)
            case events.Notice():
                await self._add(Static(plain_text(event.text), classes="notice"))
            case events.Retrying() | events.Compacted():
                if self._reply and not event.agent:
                    await self._reply.remove()
                    self._reply = None
                await self._add(Static(plain_text(progress_line(event) or ""), classes="notice"))

    def _start(self, work: Callable[[], str]) -> None:
        def run() -> None:
            try:
                if output := work():
                    shown = output[:_MAX_REPLY_LENGTH] + "\n[cut]" * (len(output) > _MAX_REPLY_LENGTH)
                    self.post_message(
                        _AgentUpdate(coloured_diff(shown) if "\n@@ " in output else plain_text(shown))
                    )
            except SandboxError as error:
                self.show(events.Notice(str(error)))
            except Exception as error:
                self.show(events.Notice(f"internal error; please report it: {error!r}"))
            finally:
                self.post_message(_AgentUpdate(None))

        self.agent.interrupt.clear()
        self.worker = threading.Thread(target=run, daemon=True)
        self.worker.start()

    def _prompt(self, text: str, preview: str, choices: Sequence[Answer]) -> Answer:
        answer: Future[Answer | None] = Future()
        with self._prompt_lock:
            self.call_later(
                lambda: self.push_screen(ApprovalScreen(text, preview, choices), answer.set_result)
            )
            while not (self._stopping.is_set() or self.agent.interrupt.is_set()):
                with suppress(TimeoutError):
                    return answer.result(0.1) or "no"
            self.call_later(lambda: isinstance(self.screen, ApprovalScreen) and self.pop_screen())
        return "no"

    async def _add(self, widget: Widget) -> None:
        await self._transcript.mount(widget)
        if len(self._transcript.children) > _MAX_WIDGETS:
            await self._transcript.children[0].remove()

    def _refresh_panels(self) -> None:
        agent = self.agent
        self._hosts.follow(runs.log_path(agent.run_id))
        state = "working (Esc stops)" if self.worker else agent.approver.settings.mode
        self._status.update(
            plain_text(f"{state} · {format_tokens(*vars(agent.budget.usage).values())} · {agent.model.name}")
        )
