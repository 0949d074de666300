"""Run one task in its own sandbox. The local executor and a cluster's nodes both use this."""

from dataclasses import asdict
from importlib import import_module

from sandbox.batch.cancellation import Cancellation
from sandbox.batch.planner import PlannedTask, Planner
from sandbox.batch.progress import Progress, TaskResult
from sandbox.batch.tasks import Task
from sandbox.policy.system_policy import CeilingError
from sandbox.review.store import ChangeStore
from sandbox.runtime import refusals
from sandbox.runtime.internal_api import InternalSandbox
from sandbox.util.errors import FAILED, SandboxError
from sandbox.util.paths import AGENT_PACKAGE
from sandbox.util.text import say

_LOST = "this attempt was lost on a cluster, and may have run in part or in full"
_MAX_OUTPUT_BYTES = 64 << 10


def run_task(planned: PlannedTask, cancellation: Cancellation) -> TaskResult:
    """Return the task's result. If it has an `error`, or this raises, the task counts as not done."""
    task = planned.task
    if task.command:
        with (
            InternalSandbox(planned.run_config) as box,
            cancellation.calling(lambda: box.abort(str(cancellation.reason))),
        ):
            fields = _run_command(box, task, cancellation)
    else:
        # The agent is a higher layer, so it is loaded by name, as the CLI loads its commands.
        box, fields = import_module(f"{AGENT_PACKAGE}.agent").unattended(
            planned.run_config, planned.provenance, task.task, cancellation.calling
        )
    blocked = [asdict(request) for request in box.blocked()]
    return {
        "v": 1,
        "id": task.id,
        "run": box.id,
        **fields,
        "blocked": blocked,
        "held": ChangeStore(box.id).exists(),
        "error": cancellation.reason or fields.get("error") or box.failure,
    }


def _run_command(box: InternalSandbox, task: Task, cancellation: Cancellation) -> TaskResult:
    """A run that is stopped, as at the disk limit, still has a record and may have held changes."""
    try:
        result = box.run(task.command or (), text=True, max_output=_MAX_OUTPUT_BYTES)
        if not cancellation.is_set:
            box.set_outcome(exit_code=result.exit_code, timed_out=result.timed_out)
    except SandboxError as error:
        return error_result(task, error) | {"run": box.id}
    fields = {name: getattr(result, name) for name in ("exit_code", "timed_out", "stdout", "stderr")}
    return fields | ({"limits_met": result.limits_met} if result.limits_met else {})


def error_result(task: Task, error: Exception) -> TaskResult:
    """If the system policy refused the task, `refusal` is the reason. The batch takes that out, and records it."""
    refusal = {"refusal": error.reason} if isinstance(error, CeilingError) else {}
    empty = {"timed_out": False, "stdout": "", "stderr": "", "blocked": [], "held": False}
    return {
        "v": 1,
        "id": task.id,
        "run": None,
        "exit_code": FAILED,
        **empty,
        "error": str(error) or repr(error),
        **refusal,
    }


def record_loss(
    task: Task, planner: Planner, progress: Progress, reason: str, run: str | None = None
) -> None:
    """Account for an attempt on a cluster that gave no result. Unless its `run` came back, seal a record for it."""
    if not run:
        policy = task.narrow_policy(planner.root, planner.policy)
        planned = PlannedTask(task, planner.root / task.workspace, policy)
        run = refusals.record_error(planned.run_config, f"{_LOST}: {reason}")
    progress.end_attempt(task, lost_run=run)
    say(f"task {task.id}: an attempt was lost (run {run}): {reason}")
