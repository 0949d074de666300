"""One task, in its own sandbox. This is the same on this machine and on a cluster's node."""

from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from sandbox.batch.progress import Outcome
from sandbox.batch.tasks import Task
from sandbox.errors import FAILED, SandboxError
from sandbox.policy.models import Policy
from sandbox.review.store import Shelf
from sandbox.run.library import Live
from sandbox.run.session import Setup

_MOST_OUTPUT = 64 << 10


def carry_out(task: Task, policy: Policy, folder: Path) -> Outcome:
    """`error` is set if the sandbox failed, and then the task has not been done."""
    try:
        if task.command:
            with Live(Setup(policy, folder, task.command)) as box:
                result = box.run(task.command, text=True, max_output=_MOST_OUTPUT)
                box.ending(exit_code=result.exit_code, timed_out=result.timed_out)
            fields = {name: getattr(result, name) for name in ("exit_code", "timed_out", "stdout", "stderr")}
        else:  # Named and not imported, as the command line names the agent's commands.
            box, fields = import_module("agent.assembly").unattended(
                Setup(policy, folder, ("run", task.task[:2000])), task.task
            )
        blocked = [asdict(each) for each in box.session.blocked]
        return {
            "v": 1,
            "id": task.id,
            "run": box.id,
            **fields,
            "blocked": blocked,
            "held": Shelf(box.id).exists(),
            "error": None,
        }
    except (SandboxError, OSError) as error:
        return failure(task, str(error))


def failure(task: Task, error: str) -> Outcome:
    empty = {"timed_out": False, "stdout": "", "stderr": "", "blocked": [], "held": False}
    return {"v": 1, "id": task.id, "run": None, "exit_code": FAILED, **empty, "error": error}
