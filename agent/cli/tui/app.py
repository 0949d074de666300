"""The chat's screen and keys. Each line that the user sends runs in a worker thread, one at a time."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property
from typing import ClassVar

from textual import events
from textual.actions import SkipAction
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, VerticalScroll
from textual.widgets import OptionList, Static
from textual.widgets.text_area import Selection

from sandbox.audit import runs
from sandbox.policy.hostnames import join_authority
from sandbox.util.errors import SandboxError

from ... import compaction
from ...agent import Agent
from ...core.events import Answer, Event, Notice, Question
from ...core.interrupt import Interrupted
from ..console import format_tokens
from . import completion
from .commands import IMMEDIATE, ChatCommands, ShellLineFailed
from .message_queue import MessageQueue
from .prompt_input import PromptInput
from .rendering import coloured_diff, plain_text
from .transcript import Transcript, UserLine
from .widgets import ApprovalScreen, HostsPanel

TYPING_PAUSE_SECONDS, _HINT_SECONDS = 1.0, 3.0
_MAX_REPLY_LENGTH = 200_000


class ChatApp(App[None]):
    CSS_PATH = "chat.tcss"
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = "PromptInput"
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (110, "wide")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "escape"),
        Binding("ctrl+c", "cancel", priority=True),
        Binding("ctrl+d", "end_of_input", priority=True),
        Binding("ctrl+o", "toggle_folds"),
        Binding("pageup", "page(-1)", priority=True),
        Binding("pagedown", "page(1)", priority=True),
    ]
    agent: Agent  # Set before the app runs.

    def __init__(self) -> None:
        super().__init__()
        self.worker: threading.Thread | None = None
        self._prompt_lock, self._stopping = threading.Lock(), threading.Event()
        self._transcript, self._queue, self._hosts = Transcript(), MessageQueue(), HostsPanel()
        self._input, self._status = PromptInput(self._complete, self._queue.enter), Static(id="status")
        self._interrupted, self._work_began, self._last_typed = False, 0.0, 0.0
        self._hint, self._hint_ends = "", 0.0
        self._paths: list[str] = []
        self._paths_are_fresh = self._leaving = False

    @cached_property
    def _commands(self) -> ChatCommands:
        return ChatCommands(self.agent, lambda: self._transcript.add("cleared"))

    def show(self, event: Event) -> None:
        self._transcript.add(event)

    def ask(self, question: Question) -> Answer | None:
        asker = f"{question.agent}: " * bool(question.agent)
        text = f"{asker}{question.tool}: {question.summary}\n{question.reason}"
        return self._prompt(text, question.preview, question.choices)

    def ask_about_host(self, host: str, port: int) -> Answer:
        return self._prompt(
            f"A command wants to reach {join_authority(host, port)}", "", ("once", "run", "always", "no")
        )

    def leave(self) -> None:
        """The app exits at its next tick, so a signal handler may call this."""
        self._leaving = True

    def stop_worker(self) -> None:
        """Call this when the screen has closed. It saves the queue, for a resumed chat."""
        self._stopping.set()
        if self.worker:
            self.agent.interrupt.set()
            self.worker.join()
            self.agent.interrupt.clear()
        unsent = [message.text for message in self._queue.messages]
        if unsent != self.agent.conversation.state.get("unsent", []):
            self.agent.conversation.set_state("unsent", unsent)

    def compose(self) -> ComposeResult:
        yield Container(self._transcript, self._hosts, id="main")
        yield from (self._queue, self._input, self._input.completions, self._status)

    def on_mount(self) -> None:
        conversation = self.agent.conversation
        self._transcript.replay(conversation)
        self._input.remember(*conversation.state.get("prompts", ()))
        for text in conversation.state.get("unsent", ()):
            self._queue.put(text, paused=True)
        self.set_interval(0.25, self._tick)
        self._tick()

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key | events.Paste) and not isinstance(self.screen, ApprovalScreen):
            self._last_typed = time.monotonic()
            is_text = isinstance(event, events.Paste) or event.is_printable
            if is_text and not event.is_forwarded:
                self.screen.set_focus(self._input)
                self._hint = ""
        await super().on_event(event)

    def on_prompt_input_submitted(self, message: PromptInput.Submitted) -> None:
        text = message.text
        self._transcript.anchor()
        try:
            command = self._commands.check(text) if text else None
        except SandboxError as error:
            self.show(Notice(str(error)))
            self._input.restore(text)
            return
        if command == "quit":
            self.leave()
        elif self._queue.editing:
            self._queue.end_edit(text)
        elif not text:
            self._queue.set_paused(False)
        elif command in IMMEDIATE:
            self._run(text)
        else:
            self._queue.put(text)
        self._tick()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        if event.option_list is self._queue:
            self._input.accept()
            self._input.fill(self._queue.begin_edit(event.option_index))
            self._input.focus()
        elif event.option_list is self._input.completions:
            self._input.take_completion(event.option_index)

    def action_focus_input(self) -> None:
        self._input.focus()

    def action_escape(self) -> None:
        if self._queue.editing:
            self._input.accept()
            self._queue.end_edit(None)
        elif self._input.has_focus:
            self._interrupt()
        self._input.focus()

    def action_cancel(self) -> None:
        """Copy a selection, or else stop what is going on, or else empty the box."""
        if selected := self.screen.get_selected_text() or self._input.text_to_copy:
            self.copy_to_clipboard(selected)
            self.screen.clear_selection()
            self._input.selection = Selection.cursor(self._input.cursor_location)
            self._show_hint("copied")
        elif isinstance(self.screen, ApprovalScreen):
            self._interrupt()
            self.screen.dismiss("no")
        elif self.worker:
            self._interrupt()
        elif self._queue.editing:
            self.action_escape()
        else:
            if self._input.text:
                self._input.accept()
                self._hint = ""
            self._quit_if_repeated("Ctrl+C")

    def action_end_of_input(self) -> None:
        if self._input.text or isinstance(self.screen, ApprovalScreen):
            raise SkipAction
        self._quit_if_repeated("Ctrl+D") if self.worker else self.leave()

    def action_toggle_folds(self) -> None:
        self._transcript.toggle_all()

    def action_page(self, pages: int) -> None:
        shown = self.screen.query_one(VerticalScroll)
        shown.scroll_relative(y=pages * max(1, shown.size.height - 2), animate=False, immediate=True)

    def _interrupt(self) -> None:
        if self.worker:
            self._interrupted = True
            self._queue.set_paused(True)
            self.agent.interrupt.set()

    def _quit_if_repeated(self, key: str) -> None:
        hint = f"press {key} again to leave"
        if self._hint == hint and time.monotonic() < self._hint_ends:
            self.leave()
        self._show_hint(hint)

    def _show_hint(self, hint: str) -> None:
        self._hint, self._hint_ends = hint, time.monotonic() + _HINT_SECONDS
        self._tick()

    def _tick(self) -> None:
        if self._leaving:
            self.exit()
        elif not self.worker and (line := self._queue.take()):
            self._interrupted, self._work_began = False, time.monotonic()
            self.worker = threading.Thread(
                target=lambda: self.call_later(self._work_ended, self._run(line)), daemon=True
            )
            self.worker.start()
        self._hosts.follow(runs.log_path(self.agent.run_id))
        if (status := plain_text(self._status_line())) != self._status.content:
            self._status.update(status, layout=False)

    def _run(self, line: str) -> bool:
        """Returns whether the line was carried out."""
        self._transcript.add(UserLine(line))
        try:
            if output := self._commands.run(line):
                shown = output[:_MAX_REPLY_LENGTH] + "\n[cut]" * (len(output) > _MAX_REPLY_LENGTH)
                self._transcript.add(coloured_diff(shown) if "\n@@ " in output else plain_text(shown))
            return True
        except ShellLineFailed:
            pass
        except Interrupted:
            self.show(Notice("interrupted"))
        except SandboxError as error:
            self.show(Notice(str(error)))
        except Exception as error:
            self.show(Notice(f"internal error; please report it: {error!r}"))
        return False

    def _work_ended(self, succeeded: bool) -> None:
        self.worker, self._paths_are_fresh = None, False
        self.agent.interrupt.clear()
        self._transcript.add("turn ended")
        # What was typed since an interrupt is meant to follow it.
        if not succeeded and not self._interrupted:
            self._queue.set_paused(True)
        self._tick()

    def _status_line(self) -> str:
        agent, usage, now = self.agent, self.agent.budget.usage, time.monotonic()
        if self._hint and now < self._hint_ends:
            return self._hint
        working = (
            "stopping" if self._interrupted else f"working {now - self._work_began:.0f} s (Ctrl+C stops)"
        )
        used = compaction.estimate_tokens(agent.conversation) / agent.model.context_window
        parts = [working] * bool(self.worker) + [
            agent.permission_mode,
            agent.model.name,
            f"context {used:.0%}",
        ]
        tokens = format_tokens(usage.input_tokens, usage.cached_tokens, usage.output_tokens)
        whole = " · ".join([*parts, tokens])
        return whole if len(whole) <= self.size.width - 2 else " · ".join(parts)

    def _complete(self, word: str) -> list[completion.Candidate]:
        if word.startswith("@") and not self._paths_are_fresh:
            self._paths_are_fresh = True
            threading.Thread(target=self._list_paths, daemon=True).start()
        return completion.candidates(word, self._commands.descriptions, self._paths)

    def _list_paths(self) -> None:
        with suppress(SandboxError):  # The sandbox may be restarting.
            self._paths = completion.workspace_paths(self.agent)
            self.call_later(self._input.refresh_completions)

    def _prompt(self, text: str, preview: str, choices: Sequence[Answer]) -> Answer:
        answer: Future[Answer | None] = Future()
        screen: list[ApprovalScreen] = []

        def open_dialog() -> None:
            # Keys that were meant for the input box, such as Up and Enter, must not answer the question.
            if not screen and time.monotonic() - self._last_typed >= TYPING_PAUSE_SECONDS:
                screen.append(ApprovalScreen(text, preview, choices))
                self.push_screen(screen[0], answer.set_result)

        with self._prompt_lock:
            while not (self._stopping.is_set() or self.agent.interrupt.is_set()):
                self.call_later(open_dialog)
                with suppress(TimeoutError):
                    return answer.result(0.1) or "no"
            self.call_later(lambda: self.screen in screen and self.pop_screen())
        return "no"
