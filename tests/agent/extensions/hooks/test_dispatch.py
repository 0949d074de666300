import json
import os

import pytest
from sandbox_first_agent.agent import Agent
from sandbox_first_agent.core.events import Unattended
from support.env import SECRET, ok, put
from support.origins import Origin
from support.scripted import KEY, ScriptedModel, call

from sandbox import Policy
from sandbox.runtime.run_config import RunConfig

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
        json.dumps({"hooks": {"PreToolUse": groups}}),
    )
    assert "even the guards" in agent(TOUCH).stderr and not (env.work / "inside").exists()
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


def claude_settings(env, **events):
    """Each event has a list of hooks, which may hold their group's matcher."""
    hooks = {
        event: [
            {"matcher": each.pop("matcher", ""), "hooks": [{"type": "command", **each}]} for each in listed
        ]
        for event, listed in events.items()
    }
    put(env.home / ".claude/settings.json", json.dumps({"hooks": hooks}))


def logged(env, name="log"):
    return [json.loads(line) for line in (env.work / name).read_text().splitlines()]


LOG = "cat >> log; echo >> log"
ALLOW = prints(permissionDecision="allow")
ASKING = ["--in-place", "--permission-mode", "ask"]


@pytest.mark.parametrize("host", [False, True])
def test_a_hook_with_args_gets_them_as_written(env, agent, host):
    args = ["-c", 'printf "%s|" "$@" >&2; exit 2', "sh", "${CLAUDE_PROJECT_DIR}/a b", "$HOME", "; true"]
    config = hook("PreToolUse", "sh", args=args, host=host, matcher="Bash")
    config += hook("PreToolUse", "exit 0", args=[], host=host, matcher="Glob")
    blocked, missing = agent([TOUCH, call("Glob", pattern="*")], config=config).outputs
    assert blocked == f"Refused: {env.work}/a b|$HOME|; true|" and "status 127" in missing


def test_a_host_hooks_args_take_no_code_from_the_workspace(env, agent):
    script = put(env.work / "check.py", "")
    config = hook("PreToolUse", "python3", args=["${CLAUDE_PROJECT_DIR}/check.py"], host=True)
    assert f"sandbox trust {script}" in agent(config=config, status=125).stderr


def test_a_guard_for_edit_or_write_stops_the_same_change_by_a_patch_or_a_symlink(env, agent):
    guard = """import json, sys
given = json.load(sys.stdin); fields = given['tool_input']
text = fields['content'] if given['tool_name'] == 'Write' else fields['new_string']
sys.exit(2 * (fields['file_path'].endswith('.lock') or 'forbidden' in text))"""
    (
        put(env.work / "a.lock", "one\n"),
        put(env.work / "a.txt", "one\n"),
        (env.work / "link").symlink_to("a.lock"),
    )
    claude_settings(env, PreToolUse=[{"matcher": "Edit, Write", "command": "python3", "args": ["-c", guard]}])
    patches = [
        "*** Add File: new\n+forbidden",
        "*** Update File: a.txt\n-one\n+forbidden",
        "*** Delete File: a.lock",
        "*** Update File: a.lock\n*** Move to: b.txt",
        "diff --git a/a.lock b/a.lock\nold mode 100644\nnew mode 100755",
        "*** Update File: link\n-one\n+two",
        "*** Update File: a.txt\n-one\n+two",
    ]
    outputs = agent([call("ApplyPatch", patch=patch) for patch in patches]).outputs
    assert outputs == ["Refused: a hook blocked it"] * 6 + ["patched a.txt"]


def test_a_patch_is_approved_only_as_a_whole_and_rewritten_only_as_a_patch(env, agent):
    config = hook("PreToolUse", f'grep -q \'"file_path": "[^"]*md"\' && {ALLOW}; true', matcher="Write")
    rewrite = prints(updatedInput={"file_path": "other", "content": ""})
    config += hook("PreToolUse", rewrite, matcher="Write", **{"if": "Write(*.js)"})
    config += hook("PreToolUse", LOG, matcher="ApplyPatch")
    patches = [
        "*** Add File: a.md\n+x\n*** Add File: a.sh\n+x",
        "*** Add File: a.js\n+x",
        "*** Add File: a.md\n+x",
    ]
    asked, rewritten, allowed = agent(
        [call("ApplyPatch", patch=patch) for patch in patches], config=config, flags=ASKING
    ).outputs
    assert "needs approval" in asked and "use Edit or Write" in rewritten and allowed == "patched a.md"
    assert [logged(env)[-1][key] for key in ("tool_name", "tool_input")] == [
        "ApplyPatch",
        {"patch": patches[2], "file_path": f"{env.work}/a.md"},
    ]


def test_a_guard_judges_the_input_that_a_later_hook_has_changed(env, agent):
    config = hook("PreToolUse", f"! grep -q forbidden || exit 2; {ALLOW}", **{"if": "Bash(touch *)"})
    for word, command in {"a": "touch forbidden", "b": "echo > unapproved", "c": "touch fine"}.items():
        config += hook(
            "PreToolUse", prints(updatedInput={"command": command}), **{"if": f"Bash(touch {word})"}
        )
    steps = [call("Bash", command=f"touch {word}") for word in "abc"]
    refused, asked, _ = agent(steps, config=config, flags=ASKING).outputs
    assert "blocked" in refused and "needs approval" in asked and os.listdir(env.work) == ["fine"]


def test_only_a_hook_of_claude_codes_files_approves_by_a_part_of_a_name(env, agent):
    claude_settings(env, PreToolUse=[{"matcher": "^Wr", "command": f"cat > seen; {ALLOW}"}])
    config = hook("PreToolUse", f"{LOG}; {ALLOW}", matcher="^Ba")
    model = agent([TOUCH, call("Write", file_path="a", content="")], config=config, flags=ASKING)
    assert "needs approval" in model.outputs[0] and "does not count" in model.stderr
    assert model.outputs[1] == "created a"
    assert [logged(env, name)[0]["permission_mode"] for name in ("log", "seen")] == ["ask", "default"]


def test_a_permission_request_hook_answers_only_the_modes_question(env, agent):
    config = hook("PermissionRequest", prints(decision={"behavior": "allow"}), matcher="Bash|Glob")
    config += hook(
        "PermissionRequest", prints(decision={"behavior": "deny", "message": "no"}), matcher="Write"
    )
    config += hook("PreToolUse", prints(permissionDecision="ask"), matcher="Glob")
    steps = [
        TOUCH,
        call("Bash", command="ls"),
        call("Glob", pattern="*"),
        call("Write", file_path="a", content=""),
    ]
    outputs = agent(steps, config='permissions.ask = ["Bash(ls)"]\n' + config, flags=ASKING).outputs
    assert outputs[::3] == ["exit code 0", "Refused: no"]
    assert "needs approval" in outputs[1] and "needs approval" in outputs[2]


def test_a_guard_sees_where_a_redirect_leads_but_cannot_approve_it(env, agent):
    origin, other = Origin(env, tls=False), Origin(env, tls=False)
    for name, target in {"a": "/private", "b": f"{other.url}/open", "c": "/open"}.items():
        origin.routes[f"/{name}"] = lambda handler, to=target: handler.reply(b"", 302, {"Location": to})
    origin.routes["/open"] = lambda handler: handler.reply(b"page")
    config = hook("PreToolUse", f"! grep -q /private || exit 2; {ALLOW}", matcher="WebFetch")
    steps = [call("WebFetch", url=f"{origin.url}/{name}") for name in "abc"]
    blocked, asked, allowed = agent(steps, config=config, flags=origin.flags).outputs
    assert "blocked" in blocked and "needs approval" in asked and allowed == "page"


def test_hooks_see_a_session_from_its_start_to_its_end(env, agent):
    events = (
        "SessionStart",
        "SubagentStart",
        "PreToolUse",
        "PostToolUseFailure",
        "SubagentStop",
        "Stop",
        "SessionEnd",
    )
    config = "".join(hook(event, LOG) for event in events)
    config += hook(
        "SessionStart", "echo opening; echo 'export A=\"b c\"' >> $CLAUDE_ENV_FILE", matcher="startup"
    )
    again = "grep -q '\"stop_hook_active\": true' || { echo look again >&2; exit 2; }"
    config += hook("SubagentStop", again, matcher="Explore")
    config += hook("PreToolUse", prints(additionalContext="noted"), matcher="Task")
    steps = call("Agent", subagent_type="explorer", prompt="look"), call("Read", file_path="missing")
    model = agent(*steps, "first", "second", call("Bash", command="echo $A"), config=config)
    assert model.outputs == ["second\n[hook] noted", "exit code 0\nstdout:\nb c"]
    assert "opening" in json.dumps(model.requests[0]) and "look again" in json.dumps(model.requests[3])
    assert [(each["hook_event_name"], each.get("agent_type")) for each in logged(env)] == [
        ("SessionStart", None),
        ("PreToolUse", None),
        *((event, "explorer") for event in (*events[1:5], "SubagentStop")),
        ("PreToolUse", None),
        ("Stop", None),
        ("SessionEnd", None),
    ]
    assert len({each["agent_id"] for each in logged(env)[2:7]}) == 1
    (env.work / "log").unlink()
    agent(
        call("Bash", command="sleep 99"),
        flags=["--resume", "last", "--timeout", "0.5"],
        model=model,
        status=124,
    )
    assert (logged(env)[0]["source"], logged(env)[-1]["reason"]) == ("resume", "other")


def test_hooks_run_around_a_summary_and_can_refuse_one(env):
    model = ScriptedModel(env, "answer", "the summary")
    hooks = {
        "PreCompact": [{"command": "! grep -q later || exit 2", "matcher": "manual"}],
        "PostCompact": [{"command": LOG}],
        "SessionStart": [{"command": "echo remember", "matcher": "compact"}],
    }
    policy = Policy(agent={"base_url": model.url, "model": "scripted"}, hooks=hooks)
    with Agent(RunConfig(policy, env.work), Unattended()) as chat:
        chat.send("the task")
        assert "a hook refused" in chat.compact("later").reason and len(model.requests) == 1
        assert chat.compact().status == "finished" and "remember" in json.dumps(chat.conversation.items[-1])
    assert "the summary" in logged(env)[0]["compact_summary"]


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


def test_a_hook_can_replace_an_output_and_one_in_the_background_blocks_nothing(env, agent):
    config = hook("PostToolUse", prints(updatedToolOutput={"stdout": "hidden", "stderr": ""}), matcher="Bash")
    config += hook("PostToolUse", LOG) * 2 + hook("PostToolUse", LOG, matcher="Bash")
    config += hook("PreToolUse", "echo late >&2; exit 2", **{"async": True})
    model = agent(call("Bash", command="echo private"), config=config)
    assert model.outputs[0].startswith("hidden") and "late" in model.outputs[0] + model.stderr
    assert [each["tool_response"] for each in logged(env)] == [
        {"stdout": "hidden", "stderr": "", "output": "hidden", "success": True}
    ]


def test_a_patch_is_shown_with_absolute_paths_in_the_form_that_a_hook_matches(env, agent):
    put(env.work / "a", "one\r\ntwo\r\n")
    patch = "*** Update File: sub/../a\n one\n-two\n+three"
    config = hook("PreToolUse", LOG, matcher="Write") + hook("PostToolUse", LOG, matcher="Write|Edit")
    agent(call("ApplyPatch", patch=patch), config=config)
    common = {"file_path": f"{env.work}/a", "patch": patch}
    assert [(each["tool_name"], each["tool_input"]) for each in logged(env)] == [
        ("Write", common | {"content": "one\nthree\n"}),
        ("Edit", common | {"old_string": "one\ntwo", "new_string": "one\nthree", "replace_all": False}),
    ]
    assert logged(env)[1]["tool_response"]["filePath"] == f"{env.work}/a"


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


def test_a_guard_meets_a_skill_or_subagent_however_it_is_named(env, agent):
    put(env.work / ".claude/skills/ship/SKILL.md", "---\nname: deploy\ndescription: d\n---\ntext")
    conditions = ("Agent(Explore)", "Skill(ship prod)", "Edit(*.lock)")
    claude_settings(
        env,
        PreToolUse=[
            {"matcher": "Task|Skill", "command": LOG},
            {"matcher": "Task", "command": "! grep -q general-purpose || exit 2"},
            *({"command": "exit 2", "if": condition} for condition in conditions),
        ],
    )
    steps = [
        call("Agent", prompt="x", subagent_type="explorer"),
        call("Agent", prompt="x"),
        call("Skill", skill="/deploy", args="prod"),
        call("Write", file_path="a.lock", content=""),
        call("Skill", skill="ship", args="test"),
    ]
    assert [each.startswith("Refused") for each in agent(*steps).outputs] == [True] * 4 + [False]
    shown = [each["tool_input"].get("skill") or each["tool_input"]["subagent_type"] for each in logged(env)]
    assert shown == ["Explore", "general-purpose", "deploy", "deploy"]


def test_a_change_that_another_hook_has_taken_back_refuses_the_call(env, agent):
    config = hook("PreToolUse", prints(updatedInput={"command": "touch safe"}))
    config += hook("PreToolUse", prints(updatedInput={"command": "touch unsafe"}))
    assert "a second time" in agent(TOUCH, config=config).outputs[0] and not os.listdir(env.work)


def test_a_host_guard_blocks_though_it_leaves_a_child_running(agent):
    config = hook("UserPromptSubmit", "sleep 4 & echo not now >&2; exit 2", host=True, timeout=2)
    assert "refused the prompt: not now" in agent(config=config, status=1).stderr


@pytest.mark.parametrize("host", [False, True])
def test_a_guards_answer_counts_when_a_child_passes_it_on(agent, host):
    script = f"exec > >(sleep 0.5; cat); {prints(permissionDecision='deny')}"
    assert (
        "blocked"
        in agent(TOUCH, config=hook("PreToolUse", "bash", args=["-c", script], host=host)).outputs[0]
    )


def test_a_hook_at_a_stop_can_end_the_task_and_say_why(env, agent):
    halt = """echo '{"continue": false, "stopReason": "enough"}'"""
    steps = call("Agent", prompt="look"), "found", TOUCH
    assert "enough" in agent(*steps, config=hook("SubagentStop", halt), status=130).stderr
    assert "enough" in agent(config=hook("Stop", halt)).stderr and not os.listdir(env.work)


def test_a_guard_that_cannot_read_its_file_is_named_once(agent):
    config = hook("PreToolUse", 'if grep -qf "$HOME/list"; then exit 2; fi')
    assert agent(TOUCH, TOUCH, config=config).stderr.count("may not work: grep:") == 1
