import json
import threading

import pytest
from support.env import SECRET, ok, put
from support.scripted import call

TOUCH = call("Bash", command="touch ran")


def hook(event, command, **more):
    return f"[[hooks.{event}]]\n" + "".join(
        f"{k} = {json.dumps(v)}\n" for k, v in {"command": command, **more}.items()
    )


def says(**specific):
    return f"echo '{json.dumps({'hookSpecificOutput': specific})}'"


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("echo not today >&2; exit 2", "not today"),
        (says(permissionDecision="deny", permissionDecisionReason="by JSON"), "by JSON"),
        ("exit 1", "failed"),
        ("sleep 99", "timed out"),
        ("echo '{broken'", "cannot be understood"),
    ],
)
def test_a_hook_that_objects_crashes_or_hangs_blocks_the_call(env, agent, command, reason):
    config = hook("PreToolUse", command, matcher="Bash|Edit", timeout=0.5)
    blocked, other = agent([TOUCH, call("Glob", pattern="*")], config=config).outputs
    assert reason in blocked and other == "no files match"


def test_a_hook_can_spare_a_question_and_change_a_call_but_lifts_no_denial(env, agent):
    config = hook("PreToolUse", says(permissionDecision="allow", updatedInput={"command": "touch changed"}))
    agent(TOUCH, config=config, flags=["--in-place", "--disallowedTools", "Bash(touch changed)"])
    assert not list(env.work.iterdir())
    agent(TOUCH, config=config, flags=["--in-place", "--permission-mode", "ask"])
    assert [path.name for path in env.work.iterdir()] == ["changed"]


def test_the_other_hooks_add_context_and_send_the_model_back(env, agent):
    config = hook("UserPromptSubmit", "echo added context") + hook(
        "PostToolUse", "cat > seen; echo lint >&2; exit 2", matcher="Write"
    )
    config += hook("Stop", "grep -q '\"stop_hook_active\": true' || { echo test it >&2; exit 2; }")
    model = agent(call("ApplyPatch", patch="*** Add File: a\n+x"), "first", "second", config=config)
    assert model.stdout == "second\n" and model.outputs == ["patched a\n[hook] lint"]
    assert all(words in json.dumps(model.requests[-1]) for words in ("added context", "test it"))
    assert json.loads((env.work / "seen").read_text())["tool_input"]["file_path"] == f"{env.work}/a"
    assert agent(config=hook("UserPromptSubmit", "exit 2"), status=1).requests == []


def test_only_the_users_own_config_runs_a_hook_on_the_host(env, agent):
    command = f"touch {env.root}/escaped; echo $CLAUDE_PROJECT_DIR > inside; true"
    groups = [{"matcher": "*", "hooks": [{"type": "command", "command": command}]}]
    put(
        env.work / ".claude/settings.json",
        json.dumps({"hooks": {"PreToolUse": groups, "SessionStart": groups}}),
    )
    assert "SessionStart" in agent(TOUCH).stderr and not (env.work / "inside").exists()
    ok(env.cli("trust"))
    agent(TOUCH)
    assert (env.work / "inside").read_text() == f"{env.work}\n"
    on_host = hook("PreToolUse", f"touch {env.root}/escaped", host=True)
    put(env.work / "sandbox.toml", on_host)
    ok(env.cli("trust"))
    assert "on the host" in agent(TOUCH, status=125).stderr and not (env.root / "escaped").exists()
    agent(TOUCH, config=on_host)
    assert (env.root / "escaped").exists()


def test_a_skill_is_listed_then_loaded_and_its_script_runs_inside(env, agent):
    front = (
        "\ufeff---\r\nname: notes\r\ndescription: Use when: notes\r\nallowed-tools: Bash\r\n---\r\nThe body."
    )
    folder = put(env.home / ".claude/skills/notes/SKILL.md", front).parent
    put(folder / "run.sh", "echo script ran; cat ~/.ssh/*")
    put(env.work / ".agents/skills/broken/SKILL.md", "no front matter")
    (env.work / ".claude/skills/link").mkdir(parents=True)
    (env.work / ".claude/skills/link/SKILL.md").symlink_to(
        put(env.home / "private.md", f"---\ndescription: {SECRET}\n---")
    )
    model = agent(call("Skill", skill="notes"), call("Bash", command=f"sh {folder}/run.sh"))
    first = json.dumps(model.requests[0])
    assert "notes: Use when: notes" in first and "The body" not in first
    assert model.outputs[0].endswith("The body.") and "script ran" in model.outputs[1]
    assert (
        SECRET not in json.dumps(model.requests)
        and "allowed-tools" in model.stderr
        and "broken" in model.stderr
    )


def delegate(name):
    return call("Agent", subagent_type=name, prompt="the part")


def test_a_subagent_has_a_fresh_context_and_no_more_than_its_parent(env, agent):
    front = "---\nname: fixer\ndescription: Fixes\ntools: Bash, Edit, Write, Glob, Agent\n"
    front += "disallowedTools: [Write]\nmodel: opus\n---\nFix it."
    put(env.work / ".claude/agents/any.md", front)
    model = agent(
        delegate("fixer"),
        TOUCH,
        "its answer",
        flags=["--in-place", "--disallowedTools", "Glob Bash(touch *)"],
    )
    assert model.tools(1) == ["Edit", "Bash"] and "Fix it." in model.requests[1]["instructions"]
    assert "the task" not in json.dumps(model.requests[1]["input"]) and "model" in model.stderr
    assert model.outputs == ["its answer"] and not (env.work / "ran").exists()
    agent(delegate("fixer"), TOUCH, TOUCH, flags=["--max-turns", 3], status=3)


@pytest.mark.parametrize(("name", "together"), [("explorer", True), ("writer", False)])
def test_readers_run_side_by_side_and_writers_alone(env, agent, name, together):
    put(env.work / ".sandbox/agents/writer.md", "---\ndescription: Writes\n---\n")
    meeting = threading.Barrier(2, timeout=20 if together else 0.5)

    def meet(*_):
        try:
            return f"met {meeting.wait() * 0}"
        except threading.BrokenBarrierError:
            return "alone"

    model = agent([delegate(name)] * 2, meet, meet)
    assert model.outputs == ["met 0" if together else "alone"] * 2
    assert (model.tools(1) == ["Glob", "Grep", "Read"]) == together


def test_tasks_are_kept_with_the_conversation(agent):
    agent(
        [
            call("TaskCreate", subject="one", description="more"),
            call("TaskCreate", subject="two"),
            call("TaskUpdate", id="2", status="completed"),
        ]
    )
    outputs = agent(
        [call("TaskList"), call("TaskGet", id=1), call("TaskGet", id=3)], flags=["--resume", "last"]
    ).outputs
    assert outputs[3:] == [
        "1. [pending] one\n2. [completed] two",
        "1. [pending] one\nmore",
        "Error: there is no task 3",
    ]


def test_custom_tools_come_from_the_config_and_from_packages(env, agent, monkeypatch):
    site = env.root / "site"
    put(
        site / "packaged.py",
        'TOOL = {"description": "d", "command": ["sh", "-c", "echo packaged $SERVICE_TOKEN"]}',
    )
    put(site / "packaged-1.dist-info/METADATA", "Name: packaged\nVersion: 1\n")
    put(site / "packaged-1.dist-info/entry_points.txt", "[sandbox.tools]\nPackaged = packaged:TOOL\n")
    monkeypatch.syspath_prepend(site)
    config = (
        '[tools.Echo]\ndescription = "d"\ncommand = ["cat"]\nparameters = {type = "object", required = ["a"]}'
    )
    given, bad, packaged = agent(
        [call("Echo", a="$(x)"), call("Echo"), call("Packaged")], config=config
    ).outputs
    assert (given, packaged) == ('{"a": "$(x)"}', "packaged") and "'a' is a required" in bad
    assert "taken" in agent(config=config.replace("Echo", "Bash"), status=125).stderr
