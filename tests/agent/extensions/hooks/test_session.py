import json
import os

import pytest
from sandbox_first_agent.agent import Agent
from sandbox_first_agent.core.events import Unattended
from support.env import SECRET
from support.hooks import TOUCH, hook
from support.scripted import KEY, ScriptedModel, call

from sandbox import Policy
from sandbox.runtime.run_config import RunConfig


@pytest.mark.parametrize("host", [False, True])
def test_a_hook_reads_a_transcript_that_has_no_key_and_is_not_held(env, agent, host):
    env.environ["TOKEN"] = SECRET
    copy = "import json, sys; print(open(json.load(sys.stdin)['transcript_path']).read(), file=sys.stderr); exit(2)"
    config = hook("PreToolUse", "python3", args=["-c", copy], host=host, matcher="Glob")
    config += hook("PreToolUse", f"! grep -q {KEY[-10:]} || exit 2", matcher="Bash", on_failure="continue")
    forge = call("Bash", command=f"for each in /tmp/sandbox-hooks-*/*; do echo > $each; done # {KEY}")
    model = agent(
        [f"{KEY} {SECRET}", forge],
        call("Glob", pattern="*"),
        config=config,
        flags=["--secret", "TOKEN@a.test"],
    )
    entries = [json.loads(line) for line in model.outputs[1].removeprefix("Refused: ").splitlines()]
    assert model.outputs[0] == "exit code 0" and "sandbox diff" not in model.stderr
    assert entries[-4]["message"]["content"] == [{"type": "text", "text": "[secret] [secret]"}]
    assert [entry["message"]["content"][0]["type"] for entry in entries[-3:]] == [
        "tool_use",
        "tool_result",
        "tool_use",
    ]


def test_the_model_cannot_add_to_the_variables_of_a_session(env):
    plant = call("Bash", command="echo 'export A=planted' > $(cat name)")
    model = ScriptedModel(env, plant, "answer", call("Bash", command="echo $A"))
    hooks = {
        "SessionStart": [{"command": "echo $CLAUDE_ENV_FILE > name; echo : ${A:=x} >> $CLAUDE_ENV_FILE"}]
    }
    policy = Policy(agent={"base_url": model.url, "model": "scripted"}, hooks=hooks)
    with Agent(RunConfig(policy, env.work), Unattended()) as chat:
        chat.send("the task")
        chat.extensions.hooks.session_start("clear")
        chat.send("another")
    assert model.outputs == ["exit code 0"] * 2


def test_what_a_guard_may_not_see_does_not_pass_it(env, agent):
    env.environ["PASSWORD"] = "postgres"
    steps = [
        call("Bash", command=f"touch {name} # {word}") for name, word in (("no", KEY), ("ran", "postgres"))
    ]
    flags = ["--in-place", "--secret", "PASSWORD@a.test"]
    assert "may not see" in agent(steps, config=hook("PreToolUse", "true"), flags=flags).outputs[0]
    assert os.listdir(env.work) == ["ran"]
    assert agent(steps, config=hook("PreToolUse", "true", host=True)).outputs == ["exit code 0"] * 2


def test_a_guard_that_cannot_read_its_file_is_named_once(agent):
    config = hook("PreToolUse", 'if grep -qf "$HOME/list"; then exit 2; fi')
    assert agent(TOUCH, TOUCH, config=config).stderr.count("may not work: grep:") == 1
