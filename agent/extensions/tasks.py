"""A to-do list, kept with the conversation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from ..core.conversation import Conversation
from ..core.tool import Arguments, Intent, Tool, ToolContext, ToolError, ToolOutput, TypedTool


class _New(Arguments):
    subject: str = Field(min_length=1, max_length=200)
    description: str = Field("", max_length=5000)


class _Which(Arguments):
    id: int


class _Change(_Which):
    status: Literal["pending", "in_progress", "completed", "deleted"] | None = None
    subject: str | None = Field(None, max_length=200)
    description: str | None = Field(None, max_length=5000)


@dataclass
class _TaskTool[A: Arguments](TypedTool[A]):
    name: str
    description: str
    takes: type[A]
    does: Callable[[A], str]

    def plan(self, arguments: A, context: ToolContext) -> Intent:
        return Intent("internal", " ".join(str(value) for _, value in arguments if value)[:200])

    def act(self, arguments: A, context: ToolContext) -> ToolOutput:
        return ToolOutput(self.does(arguments))


class Tasks:
    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation

    def tools(self) -> list[Tool]:
        return [
            _TaskTool("TaskCreate", "Add to your to-do list, for work of several steps.", _New, self._create),
            _TaskTool("TaskUpdate", "Change a task.", _Change, self._update),
            _TaskTool("TaskList", "List the tasks.", Arguments, lambda _: self.listing()),
            _TaskTool("TaskGet", "Read one task.", _Which, self._get),
        ]

    def listing(self) -> str:
        kept = [(n, task) for n, task in enumerate(self._all, 1) if task["status"] != "deleted"]
        return "\n".join(_line(number, task) for number, task in kept) or "no tasks"

    @property
    def _all(self) -> list[dict[str, str]]:
        return list(self._conversation.state.get("tasks", ()))

    def _create(self, arguments: _New) -> str:
        self._conversation.remember("tasks", [*self._all, arguments.model_dump() | {"status": "pending"}])
        return _line(len(self._all), self._all[-1])

    def _update(self, arguments: _Change) -> str:
        tasks = self._all
        tasks[arguments.id - 1] = task = self._one(arguments.id) | arguments.model_dump(
            exclude_none=True, exclude={"id"}
        )
        self._conversation.remember("tasks", tasks)
        return _line(arguments.id, task)

    def _get(self, arguments: _Which) -> str:
        task = self._one(arguments.id)
        return f"{_line(arguments.id, task)}\n{task['description']}".strip()

    def _one(self, number: int) -> dict[str, str]:
        if not 0 < number <= len(self._all):
            raise ToolError(f"there is no task {number}")
        return self._all[number - 1]


def _line(number: int, task: dict[str, str]) -> str:
    return f"{number}. [{task['status']}] {task['subject']}"
