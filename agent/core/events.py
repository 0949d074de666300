"""The events that the agent sends to a user interface, and the questions that it asks through one.

The events' class names and fields are also the output of `sandbox run --json`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

# Any text here may come from the model or the sandbox, so an interface must show it as plain text.
# `agent` is the name of the subagent that caused an event, and None for the main conversation.

Answer = Literal["once", "run", "always", "no"]
Status = Literal["finished", "out_of_budget", "timed_out", "interrupted", "failed"]


@dataclass(frozen=True)
class TextDelta:
    """A piece of the model's text, as it is streamed."""

    text: str
    agent: str | None = None


@dataclass(frozen=True)
class ReasoningDelta:
    """A piece of the model's reasoning, or of the provider's summary of it, as it is streamed."""

    text: str
    agent: str | None = None


@dataclass(frozen=True)
class ModelReplied:
    """One model call has ended. `text` is all that it streamed, and `calls` is how many tools it asks for."""

    turn: int
    text: str
    calls: int
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    duration: float
    agent: str | None = None


@dataclass(frozen=True)
class Retrying:
    """A model call failed and will be retried. Discard the text that it had streamed."""

    reason: str
    attempt: int
    delay: float
    agent: str | None = None


@dataclass(frozen=True)
class ToolStarted:
    call: str
    tool: str
    summary: str
    arguments: Mapping[str, Any]
    agent: str | None = None


@dataclass(frozen=True)
class ToolOutputDelta:
    """A piece of a running command's stdout or stderr."""

    call: str
    text: str
    agent: str | None = None


@dataclass(frozen=True)
class ToolFinished:
    """One follows each ToolStarted. `refused` means that the tool did not run."""

    call: str
    tool: str
    ok: bool
    output: str
    diff: str
    duration: float
    refused: bool = False
    agent: str | None = None


@dataclass(frozen=True)
class Compacted:
    """The history was replaced by a summary. The sizes are estimates, in tokens."""

    before: int
    after: int
    agent: str | None = None


@dataclass(frozen=True)
class Notice:
    text: str


Event = (
    TextDelta
    | ReasoningDelta
    | ModelReplied
    | Retrying
    | ToolStarted
    | ToolOutputDelta
    | ToolFinished
    | Compacted
    | Notice
)


@dataclass(frozen=True)
class Question:
    """Asks whether a tool call may run. The answers `run` and `always` add `rules` to the allow rules."""

    call: str
    tool: str
    summary: str
    reason: str
    rules: tuple[str, ...]
    choices: tuple[Answer, ...]
    preview: str = ""  # A diff of what an edit would do.
    agent: str | None = None


@dataclass(frozen=True)
class TaskOutcome:
    """How one task, or one turn of a chat, ended."""

    status: Status
    answer: str = ""
    reason: str = ""

    @property
    def exit_fields(self) -> dict[str, object]:
        """The fields that the audit log, a status file and a batch's result have for this outcome."""
        return {"exit_code": self.exit_code, "timed_out": self.status == "timed_out"}

    @property
    def exit_code(self) -> int:
        return {"finished": 0, "failed": 1, "out_of_budget": 3, "timed_out": 124, "interrupted": 130}[
            self.status
        ]


class Interface(Protocol):
    """Both methods are called from the agent's threads. Only one question is open at a time."""

    def show(self, event: Event) -> None: ...

    def ask(self, question: Question) -> Answer | None:
        """Block until the user answers, or return "no" on an interrupt. None means that nobody can be asked."""


class Unattended:
    """An interface with no user: it passes on only notices, and cannot ask."""

    def __init__(self, notify: Callable[[str], None] = lambda _: None) -> None:
        self._notify = notify

    def show(self, event: Event) -> None:
        if isinstance(event, Notice):
            self._notify(event.text)

    def ask(self, question: Question) -> Answer | None:
        return None
