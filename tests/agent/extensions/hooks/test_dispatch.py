import json
import os

from sandbox_first_agent.agent import Agent
from sandbox_first_agent.core.events import Unattended
from support.env import put
from support.hooks import ALLOW, ASKING, LOG, TOUCH, claude_settings, hook, logged, prints
from support.origins import Origin
from support.scripted import ScriptedModel, call

from sandbox import Policy
from sandbox.runtime.run_config import RunConfig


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


def test_a_hook_can_replace_an_output_and_one_in_the_background_blocks_nothing(env, agent):
    config = hook("PostToolUse", prints(updatedToolOutput={"stdout": "hidden", "stderr": ""}), matcher="Bash")
    config += hook("PostToolUse", LOG) * 2 + hook("PostToolUse", LOG, matcher="Bash")
    config += hook("PreToolUse", "echo late >&2; exit 2", **{"async": True})
    model = agent(call("Bash", command="echo private"), config=config)
    assert model.outputs[0].startswith("hidden") and "late" in model.outputs[0] + model.stderr
    assert [each["tool_response"] for each in logged(env)] == [
        {"stdout": "hidden", "stderr": "", "output": "hidden", "success": True}
    ]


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


def test_a_hook_at_a_stop_can_end_the_task_and_say_why(env, agent):
    halt = """echo '{"continue": false, "stopReason": "enough"}'"""
    steps = call("Agent", prompt="look"), "found", TOUCH
    assert "enough" in agent(*steps, config=hook("SubagentStop", halt), status=130).stderr
    assert "enough" in agent(config=hook("Stop", halt)).stderr and not os.listdir(env.work)
