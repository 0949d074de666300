"""Bash, and the tools that read and stop its background jobs."""

from itertools import count

from pydantic import Field

from sandbox.egress import blocked
from sandbox.runtime.process import Process, Result

from ..core.tool import Arguments, Intent, ToolContext, ToolError, ToolOutput, TypedTool, truncate

_SHELL = 'exec "$(command -v bash || echo /bin/sh)" -c "$1"'
_MAX_TIMEOUT_SECONDS, _MAX_COMMAND_LENGTH = 3600, 100_000
_MAX_JOBS = 32


def shell_argv(command: str) -> list[str]:
    return ["/bin/sh", "-c", _SHELL, "sh", command]


def describe(result: Result[bytes], context: ToolContext) -> ToolOutput:
    """Format a command's result. The exit status and blocked hosts come first, where truncation spares them."""
    stdout, stderr = (data.decode(errors="replace").rstrip("\n") for data in (result.stdout, result.stderr))
    notes = blocked.summary(result.blocked, context.env.name)
    if result.exit_code and not result.timed_out:
        notes += context.env.failure_hints(stderr[-8192:])
    lines = [
        f"exit code {result.exit_code}{' (timed out)' * result.timed_out}",
        *(f"sandbox: {note}" for note in notes),
    ]
    remaining = max(100, context.max_output - len("\n".join(lines)) - 120)
    shares = max(remaining // 2, remaining - len(stderr)), max(remaining // 2, remaining - len(stdout))
    for name, text, share in zip(("stdout", "stderr"), (stdout, stderr), shares, strict=True):
        lines += [f"{name}:", truncate(text, share)] if text else []
    return ToolOutput("\n".join(lines), ok=result.exit_code == 0)


class BackgroundJobs:
    def __init__(self) -> None:
        self._jobs: dict[str, Process[bytes]] = {}
        self._numbers = count(1)

    def start(self, argv: list[str], context: ToolContext) -> str:
        if sum(job.poll() is None for job in self._jobs.values()) >= _MAX_JOBS:
            raise ToolError(f"{_MAX_JOBS} jobs are running: stop one with KillShell")
        name = f"job{next(self._numbers)}"
        self._jobs[name] = context.env.spawn(argv, max_output=1 << 20)
        self._jobs[name].close_stdin()
        return name

    def get(self, name: str) -> Process[bytes]:
        if name not in self._jobs:
            raise ToolError(f"there is no job {name[:50]!r}. The jobs are: {', '.join(self._jobs) or 'none'}")
        return self._jobs[name]

    def finish(self, name: str) -> Result[bytes]:
        result = self.get(name).wait()
        self._jobs.pop(name, None)
        return result


class _BashArguments(Arguments):
    command: str = Field(min_length=1, max_length=_MAX_COMMAND_LENGTH)
    timeout: float = Field(120, gt=0, description="Seconds, 120 by default.")
    run_in_background: bool = False


class Bash(TypedTool[_BashArguments]):
    name, arguments_model = "Bash", _BashArguments
    description = (
        "Run a shell command, such as tests, builds or git. Each call starts in the same folder. "
        "To find, read or change files use Glob, Grep, Read and Edit instead."
    )

    def __init__(self, jobs: BackgroundJobs) -> None:
        self._jobs = jobs

    def plan(self, arguments: _BashArguments, context: ToolContext) -> Intent:
        return Intent("execute", arguments.command, command=arguments.command)

    def act(self, arguments: _BashArguments, context: ToolContext) -> ToolOutput:
        argv = shell_argv(arguments.command)
        if arguments.run_in_background:
            return ToolOutput(
                f"started {self._jobs.start(argv, context)}; BashOutput reads it and KillShell stops it"
            )
        timeout = min(arguments.timeout, _MAX_TIMEOUT_SECONDS)
        return describe(context.env.run(argv, context.interrupt, timeout=timeout), context)


class _JobArguments(Arguments):
    id: str


class _WaitArguments(_JobArguments):
    wait: float = Field(0, ge=0, description="Seconds to wait for its end.")


class BashOutput(TypedTool[_WaitArguments]):
    name, arguments_model, description = "BashOutput", _WaitArguments, "Get a background job's new output."

    def __init__(self, jobs: BackgroundJobs) -> None:
        self._jobs = jobs

    def plan(self, arguments: _WaitArguments, context: ToolContext) -> Intent:
        return Intent("internal", arguments.id)

    def act(self, arguments: _WaitArguments, context: ToolContext) -> ToolOutput:
        job = self._jobs.get(arguments.id)
        for _ in range(int(min(arguments.wait, _MAX_TIMEOUT_SECONDS) * 20)):
            if job.poll() is not None:
                break
            context.interrupt.sleep(0.05)
        if job.poll() is not None:
            return describe(self._jobs.finish(arguments.id), context)
        return ToolOutput(
            "still running\n" + describe(Result(0, *job.read()), context).text.partition("\n")[2]
        )


class KillShell(TypedTool[_JobArguments]):
    name, arguments_model, description = "KillShell", _JobArguments, "Stop a background job."

    def __init__(self, jobs: BackgroundJobs) -> None:
        self._jobs = jobs

    def plan(self, arguments: _JobArguments, context: ToolContext) -> Intent:
        return Intent("internal", arguments.id)

    def act(self, arguments: _JobArguments, context: ToolContext) -> ToolOutput:
        self._jobs.get(arguments.id).kill()
        return ToolOutput("stopped; " + describe(self._jobs.finish(arguments.id), context).text)
