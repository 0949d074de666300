"""A command's result, as the model and a hook are given it."""

from collections.abc import Sequence

from sandbox.egress import blocked
from sandbox.runtime.process import Result

from ..core.tool import ToolContext, ToolOutput, truncate


def describe(result: Result[bytes], context: ToolContext, more_notes: Sequence[str] = ()) -> ToolOutput:
    """Format a command's result. The exit status and blocked hosts come first, where truncation spares them."""
    stdout, stderr = _texts(result)
    notes = [*more_notes, *result.limits_met, *blocked.summary(result.blocked, context.env.name)]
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


def output_fields(result: Result[bytes], context: ToolContext) -> dict[str, object]:
    """Claude Code gives a hook both streams as `stdout`, so a hook that is written for it reads only that."""
    stdout, stderr = (truncate(text, context.max_output) for text in _texts(result))
    return {"stdout": "\n".join(filter(None, (stdout, stderr))), "stderr": stderr}


def _texts(result: Result[bytes]) -> list[str]:
    return [data.decode(errors="replace").rstrip("\n") for data in (result.stdout, result.stderr)]
