from contextlib import suppress

from support.env import ok

from sandbox import SandboxError
from sandbox.batch.cancellation import Cancellation
from sandbox.batch.planner import PlannedTask
from sandbox.batch.tasks import Task
from sandbox.batch.worker import run_task
from sandbox.policy.models import Policy
from sandbox.runtime.internal_api import InternalSandbox


def test_a_tasks_output_is_capped(env):
    task = Task(id=1, command=["sh", "-c", "yes | head -c 200000; echo short >&2"])
    result = run_task(PlannedTask(task, env.work, Policy()), Cancellation())
    assert 60_000 < len(result["stdout"]) < 70_000 and result["stderr"] == "short\n"


def test_a_result_names_a_limit_that_was_met(env):
    def run(count):
        task = Task(id=1, command=["sh", "-c", f"for _ in $(seq {count}); do sleep 60 >&- 2>&- & done"])
        return run_task(PlannedTask(task, env.work, Policy(limits={"pids": 20})), Cancellation())

    assert "limits_met" not in run(2) and "limit of 20 processes" in run(40)["limits_met"][0]


def test_a_task_that_is_stopped_keeps_its_run_and_its_held_changes(env):
    task = Task(id=1, command=["sh", "-c", "echo work > made; head -c 3000000 /dev/zero > /tmp/large"])
    policy = Policy(limits={"disk": "2M"}, filesystem={"review": True})
    result = run_task(PlannedTask(task, env.work, policy), Cancellation())
    assert "disk limit" in result["error"] and result["held"] and result["exit_code"] == 125
    assert "+work" in ok(env.cli("diff", result["run"]))


def test_a_task_whose_sandbox_fails_as_it_closes_has_an_error(env, monkeypatch):
    """A background process passes the disk limit after the command has ended."""

    def write_late(box, **_):
        with suppress(SandboxError):
            box.run(["sh", "-c", "head -c 3000000 /dev/zero > /tmp/large"])

    monkeypatch.setattr(InternalSandbox, "set_outcome", write_late)
    planned = PlannedTask(Task(id=1, command=["true"]), env.work, Policy(limits={"disk": "2M"}))
    assert "disk limit" in run_task(planned, Cancellation())["error"]
