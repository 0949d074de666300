"""A to-do list, kept with the conversation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from ..core.conversation import Conversation
from ..core.tool import Arguments, Intent, Tool, ToolContext, ToolError, ToolOutput, TypedTool


class _CreateArguments(Arguments):
    subject: str = Field(min_length=1, max_length=200)
    description: str = Field("", max_length=5000)


class _TaskArguments(Arguments):
    id: int


class _UpdateArguments(_TaskArguments):
    status: Literal["pending", "in_progress", "completed", "deleted"] | None = None
    subject: str | None = Field(None, max_length=200)
    description: str | None = Field(None, max_length=5000)


@dataclass
class _TaskTool[A: Arguments](TypedTool[A]):
    name: str
    description: str
    arguments_model: type[A]
    handler: Callable[[A], str]

    def plan(self, arguments: A, context: ToolContext) -> Intent:
        return Intent("internal", " ".join(str(value) for _, value in arguments if value)[:200])

    def act(self, arguments: A, context: ToolContext) -> ToolOutput:
        return ToolOutput(self.handler(arguments))


class TodoList:
    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation

    def tools(self) -> list[Tool]:
        return [
            _TaskTool(
                "TaskCreate",
                "Add to your to-do list, for work of several steps.",
                _CreateArguments,
                self._create,
            ),
            _TaskTool("TaskUpdate", "Change a task.", _UpdateArguments, self._update),
            _TaskTool("TaskList", "List the tasks.", Arguments, lambda _: self.listing()),
            _TaskTool("TaskGet", "Read one task.", _TaskArguments, self._get),
        ]

    def listing(self) -> str:
        kept = [(n, task) for n, task in enumerate(self._tasks, 1) if task["status"] != "deleted"]
        return "\n".join(_line(number, task) for number, task in kept) or "no tasks"

    @property
    def _tasks(self) -> list[dict[str, str]]:
        return list(self._conversation.state.get("tasks", ()))

    def _create(self, arguments: _CreateArguments) -> str:
        self._conversation.set_state("tasks", [*self._tasks, arguments.model_dump() | {"status": "pending"}])
        return _line(len(self._tasks), self._tasks[-1])

    def _update(self, arguments: _UpdateArguments) -> str:
        tasks = self._tasks
        tasks[arguments.id - 1] = task = self._task(arguments.id) | arguments.model_dump(
            exclude_none=True, exclude={"id"}
        )
        self._conversation.set_state("tasks", tasks)
        return _line(arguments.id, task)

    def _get(self, arguments: _TaskArguments) -> str:
        task = self._task(arguments.id)
        return f"{_line(arguments.id, task)}\n{task['description']}".strip()

    def _task(self, number: int) -> dict[str, str]:
        if not 0 < number <= len(self._tasks):
            raise ToolError(f"there is no task {number}")
        return self._tasks[number - 1]


def _line(number: int, task: dict[str, str]) -> str:
    return f"{number}. [{task['status']}] {task['subject']}"
