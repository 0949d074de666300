import json
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from sandbox_first_agent.agent import Agent
from sandbox_first_agent.cli.tui.commands import ChatCommands, ShellLineFailed
from sandbox_first_agent.core.conversation import conversation_path
from support.env import put
from support.scripted import ScriptedModel, call

from sandbox import Policy
from sandbox.audit import runs
from sandbox.runtime.run_config import RunConfig
from sandbox.util.errors import SandboxError


@contextmanager
def chat(env, model, **tables):
    """Yields a function that runs a line. Its `asked` has the questions, each of which is answered with no."""

    def run(line):
        return commands.run(line)

    run.asked = []
    interface = SimpleNamespace(show=lambda _: None, ask=lambda question: run.asked.append(question) or "no")
    policy = Policy(agent={"base_url": model.url}, filesystem={"review": True}, **tables)
    with Agent(RunConfig(policy, env.work), interface) as run.agent:
        commands = ChatCommands(run.agent, lambda: None)
        yield run


@pytest.fixture
def commands(monkeypatch):
    monkeypatch.setattr("sandbox_first_agent.cli.tui.commands.Checkpoints", lambda _: None)
    own = {"fix-issue": "Fix an issue", "git:commit": "Commit", "clear": "Shadowed"}
    return ChatCommands(SimpleNamespace(env=None, extensions=SimpleNamespace(commands=own)), lambda: None)


@pytest.mark.parametrize(
    ("line", "built_in"),
    [
        ("/Clear", "clear"),
        ("/clear", "clear"),
        ("/exit", "quit"),
        ("/compact\nthe tests", "compact"),
        ("/fix-issue 12", None),
        ("/git:commit", None),
        ("/etc/hosts is wrong", None),
        ("/tmp is full", None),
        ("/index.html gives 404", None),
        ("// a comment", None),
        ("try /clear", None),
    ],
)
def test_a_line_is_a_built_in_command_or_goes_to_the_agent(commands, line, built_in):
    assert commands.check(line) == built_in


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("/fix-isue 12", "no command /fix-isue; did you mean /fix-issue?"),
        ("/git:comit", "did you mean /git:commit?"),
        ("/commit", "did you mean /git:commit?"),
        ("/undo2", "did you mean /undo?"),
        ("/help?", "did you mean /help?"),
        ("/zzz_9", "/help lists them"),
        ("/", "/help lists them"),
        ("/clear the cache", "takes no arguments"),
        ("!", "write a command"),
    ],
)
def test_a_mistaken_command_is_an_error(commands, line, error):
    with pytest.raises(SandboxError) as raised:
        commands.check(line)
    assert error in str(raised.value)


def test_help_lists_the_users_own_commands_unless_a_built_in_one_has_the_name(commands):
    text = commands.run("/help")
    assert "Fix an issue" in text and "/undo" in text and "Shadowed" not in text


def test_a_typed_command_needs_no_approval_but_denials_and_hooks_hold(env):
    asks = json.dumps({"hookSpecificOutput": {"permissionDecision": "ask"}})
    hook = f"case $(cat) in *blocked*) exit 2;; *doubtful*) echo '{asks}';; esac"
    permissions = {"mode": "ask", "ask": ["Bash(echo *)"], "deny": ["Bash(touch denied)"]}
    model = ScriptedModel(env, call("Bash", command="touch by-model"))
    with chat(env, model, permissions=permissions, hooks={"PreToolUse": [{"command": hook}]}) as run:
        run("!touch typed")
        run("! echo out$PPID-put")
        unreadable = "x=denied; eval touch $x"
        for command in ("touch denied", "touch blocked", "touch doubtful", unreadable):
            with pytest.raises(ShellLineFailed):
                run(f"!{command}")
        run("go")
        assert [each.summary for each in run.asked] == ["touch doubtful", unreadable, "touch by-model"]
        assert run.agent.env.sandbox.run(["ls"]).stdout == b"typed\n"
    told = json.dumps(model.requests[0]["input"])
    assert "The user ran: touch typed" in told and told.count("-put") == 2
    assert "the user typed it" in runs.log_path(run.agent.run_id).read_text()
    assert not (env.work / "typed").exists()


def test_clear_keeps_the_files_and_a_resumed_run_has_the_new_context_and_model(env, agent):
    put(env.work / "a", "old\n")
    edit = call("Write", file_path="a", content="new\n")
    first = [call("TaskCreate", subject="a task"), call("Read", file_path="a")]
    model = ScriptedModel(env, first, "done", edit)
    hooks = {
        "SessionEnd": [{"matcher": "clear", "command": "echo ended > /tmp/hook"}],
        "SessionStart": [{"matcher": "clear", "command": "sed s/ended/from-hooks/ /tmp/hook"}],
    }
    with chat(env, model, hooks=hooks) as run:
        run("forgotten")
        run("!echo forgotten > /tmp/scratch; echo held > b")
        run("/clear")
        assert run("/tasks") == "no tasks" and run("/model other") == "the model is now other"
        with pytest.raises(SandboxError, match="nothing to compact"):
            run("/compact")
        run("remembered")
        assert model.outputs[0].startswith("Error") and "+held" in run("/diff")
        run("!test -s /tmp/scratch")
    agent(model=model, flags=["--resume", run.agent.run_id])
    sent = json.dumps(model.requests[-1]["input"])
    assert "remembered" in sent and "forgotten" not in sent and "<permissions>" in sent
    assert "from-hooks" in sent
    assert [request["model"] for request in model.requests[2:]] == ["other"] * 3
    assert "forgotten" in conversation_path(run.agent.run_id).read_text()


def test_the_system_policy_binds_the_model(env, system_policy):
    system_policy('[agent]\nmodel = "approved"')
    with chat(env, ScriptedModel(env)) as run:
        for name, error in (("other", "exceeds the system policy"), ("two words", "one word")):
            with pytest.raises(SandboxError, match=error):
                run(f"/model {name}")
        assert run("/model") == "the model is approved" and "now" in run("/model approved")


def test_undo_takes_back_the_last_turn_and_nothing_from_before_an_apply(env):
    turns = [step for name in "abc" for step in (call("Bash", command=f"echo x > {name}"), "done")]
    model = ScriptedModel(env, *turns)
    with chat(env, model) as run:
        run("one")
        run("two")
        run("!echo x > mine")
        run("/undo")
        run("three")
        assert "The user ran /undo" in json.dumps(model.requests[-1]["input"])
        run("/apply")
        with pytest.raises(SandboxError):
            run("/undo")
    assert sorted(path.name for path in env.work.iterdir()) == ["a", "c", "mine"]
