"""Bash's background jobs, and the tools that read and stop them."""

import time
from dataclasses import dataclass, replace
from itertools import count

from pydantic import Field

from sandbox.runtime.process import Process, Result

from ..core.tool import Arguments, Intent, ToolContext, ToolError, ToolOutput, TypedTool, Unlisted
from .results import describe, output_fields
from .search import ripgrep

MAX_SECONDS = 3600
_MAX_JOBS = 32
# Each poll that does not wait comes this much later after the last one, up to the maximum.
_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.25, 15


@dataclass
class _Job:
    process: Process[bytes]
    command: str
    polls: int = 0
    polled_at: float = 0

    def backoff(self) -> float:
        """How long a poll must wait, so that a model cannot spend all its turns on polls in seconds."""
        self.polls += 1
        interval = min(_BACKOFF_SECONDS * (self.polls - 1), _MAX_BACKOFF_SECONDS)
        return self.polled_at + interval - time.monotonic()


class BackgroundJobs:
    def __init__(self) -> None:
        self._jobs: dict[str, _Job] = {}
        self._numbers = count(1)

    def start(self, command: str, argv: list[str], timeout: float | None, context: ToolContext) -> str:
        if sum(job.process.poll() is None for job in self._jobs.values()) >= _MAX_JOBS:
            raise ToolError(f"{_MAX_JOBS} jobs are running: stop one with KillShell")
        name, process = (
            f"job{next(self._numbers)}",
            context.env.spawn(argv, max_output=1 << 20, timeout=timeout),
        )
        self._jobs[name] = _Job(process, command)
        process.close_stdin()
        return name

    def get(self, name: str) -> _Job:
        if name not in self._jobs:
            raise ToolError(f"there is no job {name[:50]!r}. The jobs are: {', '.join(self._jobs) or 'none'}")
        return self._jobs[name]

    def finish(self, name: str) -> Result[bytes]:
        result = self.get(name).process.wait()
        self._jobs.pop(name, None)
        return result


class _OutputArguments(Arguments):
    synonyms = (("bash_id", "id", "shell_id", "task_id"),)

    bash_id: str
    wait: float | None = Field(None, ge=0, description="Seconds to wait for its end.")
    filter: Unlisted[str] = Field("", max_length=10_000)
    block: Unlisted[bool | None] = None
    timeout: Unlisted[float | None] = Field(None, ge=0)  # Milliseconds.

    @property
    def seconds(self) -> float:
        if self.wait is not None or self.block is False:
            return self.wait or 0
        return 30 * bool(self.block) if self.timeout is None else self.timeout / 1000


class BashOutput(TypedTool[_OutputArguments]):
    name, arguments_model, description = "BashOutput", _OutputArguments, "Get a background job's new output."

    def __init__(self, jobs: BackgroundJobs) -> None:
        self._jobs = jobs

    def plan(self, arguments: _OutputArguments, context: ToolContext) -> Intent:
        if arguments.wait is not None and (arguments.block is not None or arguments.timeout is not None):
            raise ToolError("give either wait, in seconds, or block and timeout, in milliseconds")
        return Intent("internal", arguments.bash_id)

    def act(self, arguments: _OutputArguments, context: ToolContext) -> ToolOutput:
        job, seconds = self._jobs.get(arguments.bash_id), min(arguments.seconds, MAX_SECONDS)
        _matching_lines(b"", arguments.filter, context)  # A bad pattern must not cost the job's output.
        if seconds < 1 and context.turn:  # A client of `sandbox mcp` has no turns to run out of.
            seconds = max(seconds, job.backoff())
        deadline = time.monotonic() + seconds
        while (running := job.process.poll() is None) and time.monotonic() < deadline:
            context.interrupt.sleep(0.05)
        job.polled_at = time.monotonic()
        result = Result(0, *job.process.read()) if running else self._jobs.finish(arguments.bash_id)
        stdout, stderr = (
            _matching_lines(d, arguments.filter, context) for d in (result.stdout, result.stderr)
        )
        result = replace(result, stdout=stdout, stderr=stderr)
        output = describe(result, context)
        text = "still running\n" + output.text.partition("\n")[2] if running else output.text
        response = output_fields(result, context) | {
            "output": text,
            "shellId": arguments.bash_id,
            "command": job.command,
            "status": "running" if running else "completed" if output.ok else "failed",
            "exitCode": None if running else result.exit_code,
        }
        return ToolOutput(text, output.ok, response=response, waited=running)


def _matching_lines(data: bytes, pattern: str, context: ToolContext) -> bytes:
    """The model's pattern is matched in the sandbox, since on the host it could hang the agent (ReDoS)."""
    if not pattern:
        return data
    result = ripgrep(["--text", "--regexp", pattern, "-"], context, data)
    if result.exit_code > 1:
        raise ToolError(f"bad filter: {result.stderr.decode(errors='replace').strip()}")
    return result.stdout


class _KillArguments(Arguments):
    synonyms = (("shell_id", "id", "bash_id", "task_id"),)

    shell_id: str


class KillShell(TypedTool[_KillArguments]):
    name, arguments_model, description = "KillShell", _KillArguments, "Stop a background job."

    def __init__(self, jobs: BackgroundJobs) -> None:
        self._jobs = jobs

    def plan(self, arguments: _KillArguments, context: ToolContext) -> Intent:
        return Intent("internal", arguments.shell_id)

    def act(self, arguments: _KillArguments, context: ToolContext) -> ToolOutput:
        job = self._jobs.get(name := arguments.shell_id)
        job.process.kill()
        response = {
            "message": f"Successfully stopped task: {name} ({job.command})",
            "task_id": name,
            "shell_id": name,
            "task_type": "local_bash",
            "command": job.command,
        }
        return ToolOutput("stopped; " + describe(self._jobs.finish(name), context).text, response=response)
