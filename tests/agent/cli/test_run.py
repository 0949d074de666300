import json

from support.scripted import ScriptedModel, call


def test_json_events_end_with_the_result(agent):
    events = list(map(json.loads, agent(call("Glob", pattern="*"), flags=["--json"]).stdout.splitlines()))
    kinds = "model_replied tool_started tool_finished text_delta model_replied result"
    assert [event["type"] for event in events] == kinds.split() and events[-1]["answer"] == "done"


def test_a_task_that_looks_like_a_command_is_still_carried_out(env):
    model = ScriptedModel(env, "done")
    result = env.cli("run", *model.flags, "--", "find", "bugs")
    assert (result.returncode, result.stdout) == (0, "done\n") and "find bugs" in str(model.requests)


def test_a_task_over_the_limit_is_refused_and_not_cut(env):
    model = ScriptedModel(env)
    result = model.run(task="-", input="é" * (3 << 20))
    assert result.returncode == 125 and "over the limit" in result.stderr and model.requests == []


def test_the_answer_is_escaped_on_a_terminal_and_exact_in_a_pipe(env, agent):
    answer = "before\x1b[2Jafter"
    assert agent(answer).stdout == f"{answer}\n"
    terminal = env.terminal("run", *ScriptedModel(env, answer).flags, "--in-place", "task")
    assert terminal.wait() == 0 and "before\\x1b[2Jafter" in terminal.screen


def test_a_rule_that_would_join_the_task_is_refused(agent):
    assert "is Edit a rule" in agent(flags=["--disallowedTools", "Bash", "Edit"], status=125).stderr
    assert "Edit is taken as" in agent(flags=["--disallowedTools", "Bash", "Edit", "in"]).stderr
    assert "Edit" not in agent(flags=["--disallowedTools", "Bash,Edit"]).tools()


def test_input_that_is_not_read_is_pointed_out(env):
    assert "not part of the task" in ScriptedModel(env).run(input="a diff").stderr
