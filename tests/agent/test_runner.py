import threading
from contextlib import closing

import pytest
from sandbox_first_agent.approvals import Approver
from sandbox_first_agent.core.events import Unattended
from sandbox_first_agent.core.hooks import HookDecision
from sandbox_first_agent.core.interrupt import Interrupt
from sandbox_first_agent.core.tool import Intent, ToolOutput
from sandbox_first_agent.environment import SandboxEnvironment
from sandbox_first_agent.runner import Call, Runner
from support.origins import Origin
from support.scripted import call

from sandbox import Policy
from sandbox.runtime.run_config import RunConfig
from sandbox.util.errors import AuditLogError


def test_bad_calls_go_back_to_the_model(env, agent):
    broken = {"type": "function_call", "name": "Read", "arguments": '{"file_path": '}
    model = agent([broken, call("Nope"), call("Read"), call("Bash", command="pwd", cwd="/")])
    words = ["not valid JSON", "no tool", "file_path", "cwd"]
    assert [word in output for word, output in zip(words, model.outputs, strict=True)] == [True] * 4


def test_reads_run_concurrently(env, agent):
    origin, barrier = Origin(env), threading.Barrier(2, timeout=20)
    origin.routes["/meet"] = lambda handler: handler.reply(b"met %d" % (barrier.wait() * 0))
    assert (
        agent([call("WebFetch", url=f"{origin.url}/meet")] * 2, flags=origin.flags).outputs == ["met 0"] * 2
    )


class RecordingTool:
    name = "Probe"

    def __init__(self):
        self.threads = []

    def intent(self, arguments, context):
        return Intent(arguments.get("effect", "read"), "")

    def run(self, arguments, context):
        self.threads.append(threading.current_thread())
        return ToolOutput("x" * arguments.get("size", 1))


@pytest.fixture
def runner(env):
    with closing(
        SandboxEnvironment(RunConfig(Policy(permissions={"allow": ["Probe"]}), env.work))
    ) as environment:
        yield Runner(
            [RecordingTool()], environment, Approver(environment, Unattended()), Unattended(), Interrupt()
        )


def test_calls_that_change_something_run_one_at_a_time(runner):
    for effect in ("internal", "edit", "execute", "external", "read"):
        list(runner.run([Call(name, "Probe", {"effect": effect}) for name in "ab"]))
    in_callers_thread = [thread is threading.current_thread() for thread in runner.tools["Probe"].threads]
    assert in_callers_thread == [True] * 8 + [False] * 2


def test_any_tools_output_is_truncated(runner):
    short, long = (runner.call(Call("a", "Probe", {"size": size})).text for size in (30_000, 1_000_000))
    assert short == "x" * 30_000 and len(long) < 30_100


def test_a_hook_that_raises_refuses_the_call(runner):
    assert runner.call(Call("a", "Probe", {})).ok
    runner.hooks.pre_tool_use = lambda *_: 1 / 0
    assert runner.call(Call("b", "Probe", {})).text.startswith("Refused: a hook failed")
    assert len(runner.tools["Probe"].threads) == 1


def test_a_call_that_is_interrupted_while_it_is_authorised_does_not_run(runner):
    runner.hooks.pre_tool_use = lambda *_: runner.interrupt.set() or HookDecision()
    assert runner.call(Call("a", "Probe", {})).text.startswith("Interrupted")
    assert runner.tools["Probe"].threads == []


def test_a_decision_that_cannot_be_logged_stops_the_run(runner, monkeypatch):
    def write(kind, **_):
        if kind == "permission":
            raise AuditLogError("the disk is full")

    monkeypatch.setattr(runner.env, "log", write)
    with pytest.raises(AuditLogError):
        runner.call(Call("a", "Probe", {}))
    assert runner.tools["Probe"].threads == []
