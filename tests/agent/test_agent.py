import json
import signal
import subprocess

import pytest
from support.env import COMMAND, ok, put, wait_for
from support.origins import Origin
from support.scripted import ScriptedModel, call


def test_a_task_is_carried_out_held_for_review_and_logged(backend_env):
    origin = Origin(backend_env)
    model = ScriptedModel(
        backend_env,
        call("Write", file_path="a", content="new"),
        call("Bash", command=f"cat a; curl -s {origin.url}"),
    )
    result = model.run(*origin.flags)
    assert (result.returncode, result.stdout) == (0, "done\n") and "64 cached" in result.stderr
    assert "newhello" in model.outputs[1] and not (backend_env.work / "a").exists()
    events = backend_env.events()
    [request] = [event for event in events if event.get("method") == "GET"]
    joined = [event["type"] for event in events if event.get("call") == request["call"]]
    assert joined == ["tool", "permission", "network", "tool_result"] and events[-1]["exit_code"] == 0
    ok(backend_env.cli("apply", "last"))
    assert (backend_env.work / "a").read_text() == "new"


def test_a_broken_backend_fails_before_the_first_model_call(env, agent):
    ok(env.cli("trust", put(env.home / ".local/bin/bwrap", "#!/bin/sh\nexit 1", 0o755)))
    assert agent(flags=["--backend", "bubblewrap"], status=125).requests == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_resumes_with_its_history_and_held_changes(env, number):
    origin = Origin(env)
    model = ScriptedModel(
        env,
        [call("Bash", command=f"echo held > a; curl {origin.url}; sleep 300"), call("Glob", pattern="*")],
    )
    argv = [COMMAND, "run", *model.flags, *map(str, origin.flags), "first task"]
    with subprocess.Popen(argv, env=env.environ, stdin=subprocess.DEVNULL) as process:
        wait_for(lambda: origin.requests)
        process.send_signal(number)
        assert process.wait(30) in (130, -9)
    model.steps.append(call("Read", file_path="a"))
    assert ok(model.run("--resume", "last", task="second task")) == "done\n"
    assert "first task" in json.dumps(model.requests[-1]) and model.outputs[-1] == "1\theld"
    assert len(model.outputs) == 3 and not (env.work / "a").exists()


def test_a_tool_is_removed_by_a_bare_denial_or_the_config(agent):
    jobs = {"Bash", "BashOutput", "KillShell"}
    everything = set(agent().tools())
    model = agent(call("Bash", command="ls"), flags=["--disallowedTools", "Bash,Write"])
    assert everything - set(model.tools()) == {*jobs, "Write", "ApplyPatch"} and "no tool" in model.outputs[0]
    assert everything - set(agent(config="agent.tools = {Glob = false, bash = false}").tools()) == {
        *jobs,
        "Glob",
    }


def test_a_rule_with_a_misspelt_tool_name_gets_a_warning(agent):
    stderr = agent(flags=["--disallowedTools", "Bassh,Grep"]).stderr
    assert "no tool Bassh" in stderr and "did you mean Bash?" in stderr and "Grep" not in stderr


def test_no_config_leaves_out_claude_codes_settings(env, agent):
    put(env.home / ".claude/settings.json", '{"permissions": {"allow": ["Bash"]}}')
    step, flags = call("Bash", command="true"), ["--permission-mode", "ask"]
    assert agent(step, flags=flags).outputs == ["exit code 0"]
    assert "needs approval" in agent(step, flags=[*flags, "--no-config"]).outputs[0]
