"""Bash."""

import re
import time
from typing import Any, ClassVar

from pydantic import Field

from sandbox.runtime.process import Result

from ..core.tool import Arguments, Intent, ToolContext, ToolOutput, TypedTool, Unlisted
from .jobs import MAX_SECONDS, BackgroundJobs
from .results import describe, output_fields

_SHELL = 'exec "$(command -v bash || echo /bin/sh)" -c "$1"'
_MAX_COMMAND_LENGTH = 100_000
# A slow command that is repeated is a poll only if it waits on purpose. A failing build is not.
_WAITS, _MIN_WAIT_SECONDS = re.compile(r"\b(sleep|wait|tail\s+(-\w*[fF]|--pid|--follow))\b"), 0.5
_STAYS_INSIDE = "dangerouslyDisableSandbox is never honoured: the command ran in the sandbox"


def shell_argv(command: str) -> list[str]:
    return ["/bin/sh", "-c", _SHELL, "sh", command]


class _BashArguments(Arguments):
    timeout_units_per_second: ClassVar[int] = 1000

    command: str = Field(min_length=1, max_length=_MAX_COMMAND_LENGTH)
    timeout: float | None = Field(None, gt=0, description="Milliseconds, 120000 by default.")
    run_in_background: bool = False
    description: Unlisted[str] = ""
    disable_sandbox: Unlisted[bool] = Field(False, alias="dangerouslyDisableSandbox")

    def is_milliseconds(self, timeout: float) -> bool:
        """Claude Code's unit. Earlier releases took seconds, and those numbers make no sense as milliseconds."""
        return timeout >= 1000 and timeout not in (1200, 1800, 2400, 3600)

    @property
    def seconds(self) -> float:
        timeout = self.timeout or 120
        return timeout / 1000 if self.is_milliseconds(timeout) else timeout

    def for_hooks(self) -> dict[str, Any]:
        timeout = round(min(self.seconds, 1e9) * self.timeout_units_per_second, 3)
        given = {"timeout": int(timeout) if timeout == int(timeout) else timeout} if self.timeout else {}
        return super().for_hooks() | given


class _ClientArguments(_BashArguments):
    """A client of `sandbox mcp` may be a script that reads no schema, so its unit stays the second."""

    timeout_units_per_second = 1

    timeout: float | None = Field(None, gt=0, description="Seconds, 120 by default and 3600 at most.")

    def is_milliseconds(self, timeout: float) -> bool:
        return timeout > MAX_SECONDS


class Bash(TypedTool[_BashArguments]):
    name = "Bash"
    description = (
        "Run a shell command, such as tests, builds or git. Each call starts in the same folder. "
        "To find, read or change files use Glob, Grep, Read and Edit instead."
    )

    def __init__(self, jobs: BackgroundJobs, *, for_client: bool = False) -> None:
        self._jobs = jobs
        self.arguments_model = _ClientArguments if for_client else _BashArguments

    def plan(self, arguments: _BashArguments, context: ToolContext) -> Intent:
        return Intent("execute", arguments.command, command=arguments.command)

    def act(self, arguments: _BashArguments, context: ToolContext) -> ToolOutput:
        notes = [_STAYS_INSIDE] * arguments.disable_sandbox
        if arguments.run_in_background:
            return self._start_job(arguments, notes, context)
        timeout, started = min(arguments.seconds, MAX_SECONDS), time.monotonic()
        result = context.env.run(
            shell_argv(arguments.command), context.interrupt, show=context.show_output, timeout=timeout
        )
        waited = time.monotonic() - started >= _MIN_WAIT_SECONDS and bool(_WAITS.search(arguments.command))
        output = describe(result, context, notes + [f"the timeout was {timeout:g} s"] * result.timed_out)
        return ToolOutput(output.text, output.ok, response=_response(result, context), waited=waited)

    def _start_job(self, arguments: _BashArguments, notes: list[str], context: ToolContext) -> ToolOutput:
        """As in Claude Code, a timeout ends a job. One in seconds never has, and callers rely on that."""
        limit = None
        if arguments.timeout and arguments.is_milliseconds(arguments.timeout):
            notes.append(f"it will be stopped after {(limit := min(arguments.seconds, 1e6)):g} s")
        elif arguments.timeout:
            notes.append("a timeout in seconds does not apply to a background job")
        name = self._jobs.start(arguments.command, shell_argv(arguments.command), limit, context)
        lines = [f"started {name}; BashOutput reads it and KillShell stops it"]
        return ToolOutput(
            "\n".join(lines + [f"sandbox: {note}" for note in notes]),
            response=_response(Result(0, b"", b""), context) | {"backgroundTaskId": name},
        )


def _response(result: Result[bytes], context: ToolContext) -> dict[str, object]:
    fields = {"interrupted": result.timed_out, "isImage": False, "noOutputExpected": False}
    return output_fields(result, context) | fields
