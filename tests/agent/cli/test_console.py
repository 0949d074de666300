import json

from sandbox_first_agent.cli.console import Console
from sandbox_first_agent.core import events
from support.env import ok
from support.scripted import ScriptedModel, call


def test_on_a_terminal_the_user_is_asked_and_always_is_kept(env):
    model = ScriptedModel(env, call("Bash", command="touch a"), call("Bash", command="touch b"))
    terminal = env.terminal("run", *model.flags, "--in-place", "--permission-mode", "ask", "task")
    for name, answer in (("a", "a\n"), ("b", "\n")):
        terminal.expect(f"touch {name}")
        terminal.expect("allow it?")
        terminal.type(answer)
    assert terminal.wait() == 0 and [path.name for path in env.work.iterdir()] == ["a"]
    model.steps.append(call("Bash", command="touch a"))
    ok(model.run("--permission-mode", "ask"))
    assert model.outputs == ["exit code 0"]


def test_progress_and_notices_are_escaped(capsys):
    text, console = "a\x1b[2Jb", Console(as_json=False, quiet=False)
    console.show(events.Notice(text))
    console.show(events.ToolStarted("call", "Bash", text, {}, agent=text))
    console.show(events.ToolFinished("call", "Bash", False, text, "", 0))
    assert capsys.readouterr().err.count("a\\x1b[2Jb") == 4


def test_a_question_is_escaped_and_type_ahead_does_not_answer_it(env):
    def type_ahead(*_):
        terminal.type("yes\n")
        return call("Bash", command="touch a # \x1b[2J")

    model = ScriptedModel(env, type_ahead)
    terminal = env.terminal("run", *model.flags, "--in-place", "--permission-mode", "ask", "task")
    terminal.expect("allow it?")
    terminal.type("\n")
    assert terminal.wait() == 0 and model.outputs == ["Refused: the user said no"]
    assert "Bash: touch a # \\x1b[2J" in terminal.screen and "\x1b[2J" not in terminal.screen


def test_piped_input_does_not_answer_a_question(env):
    model = ScriptedModel(env, call("Bash", command="touch a"))
    ok(model.run("--permission-mode", "ask", input="yes\n"))
    assert "no terminal to ask on" in model.outputs[0]


def test_reasoning_and_live_output_are_events_of_their_own_and_no_progress_lines(capsys):
    for as_json in (False, True):
        console = Console(as_json=as_json, quiet=False)
        console.show(events.ReasoningDelta("why"))
        console.show(events.ToolOutputDelta("call", "\x1b[2J"))
    stdout, stderr = capsys.readouterr()
    assert stderr == "" and list(map(json.loads, stdout.splitlines())) == [
        {"v": 1, "type": "reasoning_delta", "text": "why", "agent": None},
        {"v": 1, "type": "tool_output_delta", "call": "call", "text": "\x1b[2J", "agent": None},
    ]
