"""A to-do list, kept with the conversation."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, WithJsonSchema

from ..core.conversation import Conversation
from ..core.tool import Arguments, Intent, Tool, ToolContext, ToolError, ToolOutput, TypedTool, Unlisted

Task = dict[str, Any]  # It has `subject`, `description` and `status`, and other keys once they are set.


class _CreateArguments(Arguments):
    subject: str = Field(min_length=1, max_length=200)
    description: str = Field("", max_length=5000)
    active_form: Unlisted[str | None] = Field(None, alias="activeForm", max_length=200)
    metadata: Unlisted[dict[str, Any] | None] = None


class _TaskArguments(Arguments):
    synonyms = (("taskId", "id"),)

    number: Annotated[int, WithJsonSchema({"type": "string"})] = Field(alias="taskId")

    def for_hooks(self) -> dict[str, Any]:
        given = super().for_hooks()
        lists = {key: list(map(str, given[key])) for key in ("addBlocks", "addBlockedBy") if key in given}
        return given | lists | {"taskId": str(self.number)}


class _UpdateArguments(_TaskArguments):
    status: Literal["pending", "in_progress", "completed", "deleted"] | None = None
    subject: str | None = Field(None, max_length=200)
    description: str | None = Field(None, max_length=5000)
    active_form: Unlisted[str | None] = Field(None, alias="activeForm", max_length=200)
    owner: Unlisted[str | None] = Field(None, max_length=200)
    metadata: Unlisted[dict[str, Any] | None] = None
    blocks: Unlisted[list[int]] = Field([], alias="addBlocks")
    blocked_by: Unlisted[list[int]] = Field([], alias="addBlockedBy")


@dataclass
class _TaskTool[A: Arguments](TypedTool[A]):
    name: str
    description: str
    arguments_model: type[A]
    handler: Callable[[A], ToolOutput]

    def plan(self, arguments: A, context: ToolContext) -> Intent:
        return Intent("internal", " ".join(str(value) for _, value in arguments if value)[:200])

    def act(self, arguments: A, context: ToolContext) -> ToolOutput:
        return self.handler(arguments)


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
            _TaskTool("TaskList", "List the tasks.", Arguments, self._list),
            _TaskTool("TaskGet", "Read one task.", _TaskArguments, self._get),
        ]

    def listing(self) -> str:
        return "\n".join(map(self._line, self._kept())) or "no tasks"

    @property
    def _tasks(self) -> list[Task]:
        return list(self._conversation.state.get("tasks", ()))

    def _create(self, arguments: _CreateArguments) -> ToolOutput:
        task = arguments.model_dump(by_alias=True, exclude_none=True) | {"status": "pending"}
        self._conversation.set_state("tasks", [*self._tasks, task])
        number = len(self._tasks)
        return ToolOutput(self._line(number), response={"task": self._fields(number, "description")})

    def _update(self, arguments: _UpdateArguments) -> ToolOutput:
        number, tasks = arguments.number, self._tasks
        old = self._task(number)
        new = arguments.model_dump(
            by_alias=True, exclude_none=True, exclude={"number", "blocks", "blocked_by"}
        )
        if "metadata" in new:
            merged = old.get("metadata", {}) | arguments.metadata
            new["metadata"] = {key: value for key, value in merged.items() if value is not None}
        tasks[number - 1] = old | new
        pairs = [(number, n) for n in arguments.blocks] + [(n, number) for n in arguments.blocked_by]
        for first, second in pairs:
            if self._task(first) is self._task(second):
                raise ToolError("a task cannot block itself")
            task = tasks[second - 1]
            tasks[second - 1] = task | {"blockedBy": sorted({*task.get("blockedBy", ()), first})}
        self._conversation.set_state("tasks", tasks)
        updated = [key for key, value in new.items() if value != old.get(key)]
        response: dict[str, object] = {"success": True, "taskId": str(number)}
        if "status" in updated:
            response["statusChange"] = {"from": old["status"], "to": new["status"]}
        updated += ["blocks"] * bool(arguments.blocks) + ["blockedBy"] * bool(arguments.blocked_by)
        response["updatedFields"] = ["deleted"] if arguments.status == "deleted" else updated
        return ToolOutput(self._line(number), response=response)

    def _list(self, _: Arguments) -> ToolOutput:
        tasks = [self._fields(n, "status", "owner") | {"blockedBy": self._waits_for(n)} for n in self._kept()]
        return ToolOutput(self.listing(), response={"tasks": tasks})

    def _get(self, arguments: _TaskArguments) -> ToolOutput:
        task, kept = self._task(number := arguments.number), self._kept()
        fields = self._fields(number, "description", "status") | {
            "blocks": [str(n) for n in kept if number in self._task(n).get("blockedBy", ())],
            "blockedBy": [str(n) for n in task.get("blockedBy", ()) if n in kept],
        }
        metadata = f"metadata: {json.dumps(task['metadata'])}" if task.get("metadata") else ""
        text = "\n".join(filter(None, (self._line(number), task["description"], metadata)))
        return ToolOutput(text, response={"task": fields if number in kept else None})

    def _task(self, number: int) -> Task:
        if not 0 < number <= len(self._tasks):
            raise ToolError(f"there is no task {number}")
        return self._tasks[number - 1]

    def _kept(self) -> list[int]:
        return [number for number, task in enumerate(self._tasks, 1) if task["status"] != "deleted"]

    def _waits_for(self, number: int) -> list[str]:
        blockers = self._task(number).get("blockedBy", ())
        return [str(n) for n in blockers if self._task(n)["status"] in ("pending", "in_progress")]

    def _fields(self, number: int, *keys: str) -> dict[str, object]:
        task = self._task(number)
        return {"id": str(number)} | {key: task[key] for key in ("subject", *keys) if key in task}

    def _line(self, number: int) -> str:
        task, blockers = self._task(number), ", ".join(self._waits_for(number))
        owner = f" ({task['owner']})" if task.get("owner") else ""
        return f"{number}. [{task['status']}] {task['subject']}{owner}" + f" [blocked by {blockers}]" * bool(
            blockers
        )
