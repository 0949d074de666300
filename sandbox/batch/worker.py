"""One task, in its own sandbox. This is the same on this machine and on a cluster's node."""

from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from sandbox.batch.progress import Outcome
from sandbox.batch.tasks import Task
from sandbox.policy.models import Policy
from sandbox.review.store import ChangeStore
from sandbox.runtime.api import InternalSandbox
from sandbox.runtime.session import RunConfig
from sandbox.util.errors import FAILED, SandboxError
from sandbox.util.paths import AGENT_PACKAGE

_MOST_OUTPUT = 64 << 10


def carry_out(task: Task, policy: Policy, folder: Path) -> Outcome:
    """`error` is set if the sandbox failed, and then the task has not been done."""
    try:
        if task.command:
            with InternalSandbox(RunConfig(policy, folder, task.command)) as box:
                result = box.run(task.command, text=True, max_output=_MOST_OUTPUT)
                box.set_outcome(exit_code=result.exit_code, timed_out=result.timed_out)
            fields = {name: getattr(result, name) for name in ("exit_code", "timed_out", "stdout", "stderr")}
        else:  # Named and not imported, as the command line names the agent's commands.
            box, fields = import_module(f"{AGENT_PACKAGE}.agent").unattended(
                RunConfig(policy, folder, ("run", task.task[:2000])), task.task
            )
        blocked = [asdict(each) for each in box.session.blocked]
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
        return failure(task, str(error))


def failure(task: Task, error: str) -> Outcome:
    empty = {"timed_out": False, "stdout": "", "stderr": "", "blocked": [], "held": False}
    return {"v": 1, "id": task.id, "run": None, "exit_code": FAILED, **empty, "error": error}
