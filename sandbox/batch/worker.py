"""Run one task in its own sandbox. The local executor and a cluster's nodes both use this."""

from dataclasses import asdict
from importlib import import_module

from sandbox.batch.planner import PlannedTask
from sandbox.batch.progress import TaskResult
from sandbox.batch.tasks import Task
from sandbox.review.store import ChangeStore
from sandbox.runtime.internal_api import InternalSandbox
from sandbox.runtime.run_config import RunConfig
from sandbox.util.errors import FAILED, SandboxError
from sandbox.util.paths import AGENT_PACKAGE

_MAX_OUTPUT_BYTES = 64 << 10


def run_task(planned: PlannedTask) -> TaskResult:
    """Return the task's result. Its `error` is set if the sandbox failed, and the task then counts as not done."""
    task, policy, folder = planned.task, planned.policy, planned.folder
    cwd = folder / planned.start
    try:
        if task.command:
            with InternalSandbox(RunConfig(policy, folder, task.command, cwd=cwd)) as box:
                result = box.run(task.command, text=True, max_output=_MAX_OUTPUT_BYTES)
                box.set_outcome(exit_code=result.exit_code, timed_out=result.timed_out)
            fields = {name: getattr(result, name) for name in ("exit_code", "timed_out", "stdout", "stderr")}
        else:
            # The agent is a higher layer, so it is loaded by name, as the CLI loads its commands.
            box, fields = import_module(f"{AGENT_PACKAGE}.agent").unattended(
                RunConfig(policy, folder, ("run", task.task[:2000]), cwd=cwd), planned.provenance, task.task
            )
        blocked = [asdict(request) for request in box.blocked()]
        return {
            "v": 1,
            "id": task.id,
            "run": box.id,
            **fields,
            "blocked": blocked,
            "held": ChangeStore(box.id).exists(),
            "error": None,
        }
    except (SandboxError, OSError) as error:
        return error_result(task, str(error))


def error_result(task: Task, error: str) -> TaskResult:
    empty = {"timed_out": False, "stdout": "", "stderr": "", "blocked": [], "held": False}
    return {"v": 1, "id": task.id, "run": None, "exit_code": FAILED, **empty, "error": error}
