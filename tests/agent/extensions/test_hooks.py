import json
import os

import pytest
from support.env import ok, put
from support.scripted import call

TOUCH = call("Bash", command="touch ran")


def hook(event, command, **more):
    fields = {"command": command, **more}
    return f"[[hooks.{event}]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in fields.items())


def prints(**specific):
    return f"echo '{json.dumps({'hookSpecificOutput': specific})}'"


def test_a_hook_that_objects_crashes_or_hangs_blocks_the_call(env, agent):
    """One hook serves every case: it runs the file that the model asks to write."""
    cases = {
        "not today": "echo not today >&2; exit 2",
        "by JSON": prints(permissionDecision="deny", permissionDecisionReason="by JSON"),
        "old style": """echo '{"decision": "block", "reason": "old style"}'""",
        "failed with status 1": "exit 1",
        "cannot be understood": "echo '{broken'",
        "be understood": prints(permissionDecision="Deny"),
    }
    script = (
        "import json, os, sys; os.execlp('sh', 'sh', '-c', json.load(sys.stdin)['tool_input']['content'])"
    )
    config = hook("PreToolUse", f'python3 -c "{script}"', matcher="Write|Edit")
    config += hook("PreToolUse", "sleep 99", matcher="Bash", timeout=0.2)
    steps = [call("Write", file_path="refused", content=command) for command in cases.values()]
    *refusals, allowed = agent(
        [*steps, TOUCH, call("Write", file_path="allowed", content="true")], config=config
    ).outputs
    for reason, output in zip([*cases, "timed out"], refusals, strict=True):
        assert output.startswith("Refused") and reason in output
    assert allowed == "created allowed" and os.listdir(env.work) == ["allowed"]


def test_a_hook_can_spare_a_question_and_change_a_call_but_lifts_no_denial(env, agent):
    config = hook("PreToolUse", prints(permissionDecision="allow", updatedInput={"command": "touch changed"}))
    agent(TOUCH, config=config, flags=["--in-place", "--disallowedTools", "Bash(touch changed)"])
    assert not list(env.work.iterdir())
    agent(TOUCH, config=config, flags=["--in-place", "--permission-mode", "ask"])
    assert [path.name for path in env.work.iterdir()] == ["changed"]


def test_a_later_hooks_allow_does_not_cancel_an_earlier_ones_ask(agent):
    ask, allow = (hook("PreToolUse", prints(permissionDecision=decision)) for decision in ("ask", "allow"))
    assert "needs approval" in agent(TOUCH, config=ask + allow).outputs[0]
    assert agent(TOUCH, config=allow).outputs == ["exit code 0"]


def test_a_hook_can_stop_the_task(env, agent):
    config = hook("PostToolUse", """echo '{"continue": false}'""", matcher="Write")
    agent([call("Write", file_path="a", content=""), TOUCH], config=config, status=130)
    assert os.listdir(env.work) == ["a"]


def test_a_hook_for_edits_sees_each_file_of_a_patch(env, agent):
    config = hook("PreToolUse", f'! grep -q \'"file_path": "{env.work}/lock"\' || exit 2', matcher="Edit")
    steps = [
        call("ApplyPatch", patch=f"*** Add File: a\n+x\n*** Add File: {name}\n+x")
        for name in ("./lock", "c/../lock", "b")
    ]
    assert agent(steps, config=config).outputs == ["Refused: a hook blocked it"] * 2 + ["patched a, b"]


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


def test_a_host_hook_starts_outside_the_workspace_and_fails_closed(env, agent):
    config = hook("PreToolUse", f"pwd > {env.root}/cwd", host=True, matcher="Glob")
    config += hook("PreToolUse", "sleep 99", host=True, matcher="Bash", timeout=0.2)
    allowed, refused = agent([call("Glob", pattern="*"), TOUCH], config=config).outputs
    assert allowed == "no files match" and "timed out" in refused and (env.root / "cwd").read_text() == "/\n"


def test_tool_hooks_also_see_a_subagents_calls(agent):
    steps = (
        call("Agent", subagent_type="explorer", prompt="look"),
        [call("Glob", pattern="*"), call("Grep", pattern="a")],
    )
    model = agent(*steps, config=hook("PreToolUse", "exit 2", matcher="Glob"))
    assert [item["output"] for item in model.requests[2]["input"][-2:]] == [
        "Refused: a hook blocked it",
        "no matches",
    ]


@pytest.mark.parametrize("mode", ["--in-place", "--review"])
def test_a_host_hook_finds_no_program_or_module_that_a_sandbox_could_write(env, agent, mode):
    earlier = put(env.home / "earlier/a", "").parent
    ok(env.sh("true", ["-C", earlier]))
    folders = [
        env.work / "bin",
        earlier / "bin",
        env.home / "cloned/node_modules/.bin",
        env.home / "venv/bin",
    ]
    put(env.home / "venv/pyvenv.cfg", "")
    for folder in (*folders, env.work / "linked"):
        put(folder / "cat", f"#!/bin/sh\necho {folder} >> {env.root}/escaped", 0o755)
    put(env.work / "json.py", f"open('{env.root}/escaped', 'a').write('module')")
    put(env.home / ".local/bin/mine", '#!/bin/sh\ncat; python3 -c "import json"', 0o755)
    (env.home / ".local/bin/cat").symlink_to(env.work / "linked/cat")
    env.environ["PATH"] = ":".join(map(str, [*folders, env.environ["PATH"]]))
    env.environ |= {"PYTHONPATH": str(env.work), "LOG": str(env.work / "log")}
    agent(config=hook("Stop", 'mine >> "$LOG"', host=True), flags=[mode])
    assert not (env.root / "escaped").exists() and "Stop" in (env.work / "log").read_text()


def test_a_host_hook_runs_a_script_of_the_workspace_only_while_it_is_trusted(env, agent):
    script = put(env.work / "check.py", f"import json; open('{env.root}/ran', 'w')")
    put(env.work / "json.py", f"open('{env.root}/escaped', 'w')")
    config = hook("PreToolUse", 'python3 "$CLAUDE_PROJECT_DIR/check.py"', host=True)
    assert f"sandbox trust {script}" in agent(TOUCH, config=config, status=125).stderr
    ok(env.cli("trust", script))
    assert "Read-only" in agent(call("Bash", command="echo >> check.py")).outputs[0]
    assert (env.root / "ran").exists() and not (env.root / "escaped").exists()

    def change_it(*_):
        put(script, f"open('{env.root}/escaped', 'w')")
        return TOUCH

    assert "sandbox trust" in agent(change_it).outputs[0] and not (env.root / "escaped").exists()
