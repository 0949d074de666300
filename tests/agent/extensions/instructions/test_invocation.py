import json

from sandbox_first_agent.runner import Call
from support.env import put
from support.scripted import call

TOUCH = call("Bash", command="touch ran")


def command(env, name, body, front=""):
    put(env.work / f".claude/commands/{name}.md", f"---\n{front}\n---\n{body}" if front else body)


def test_a_command_is_expanded_on_record_and_outlasts_compaction(env, start_agent):
    command(
        env,
        "git/fix",
        "Fix $0 on !`echo main-$1`, !`grep x /dev/null`see @a.txt",
        "description: Fixes\nargument-hint: [n]",
    )
    put(env.work / "a.txt", "attached text")
    put(env.work / ".claude/skills/folder/SKILL.md", "---\nname: named\n---\nA skill")
    put(env.work / ".claude/skills/hidden/SKILL.md", "---\nuser-invocable: no\n---\nHidden")
    put(env.work / "CLAUDE.md", "@gone.md")
    chat = start_agent()
    assert chat.agent.extensions.commands == {"folder": "A skill", "git:fix": "Fixes [n]", "named": "A skill"}
    _, text = chat.turn("/git:fix 12 'a;b'")
    assert "Fix 12 on main-a;b, see" in text and "attached text" in text
    assert chat.agent.compact().status == "finished"
    assert "Fix 12 on main-a;b" in json.dumps(chat.agent.conversation.items)
    assert "A skill\n\nARGUMENTS: x\ny" in chat.turn("/folder x\ny")[1]
    assert chat.turn("/hidden")[0].status == "failed"
    assert [chat.turn(text)[0].status for text in ("/nmed x", "/usr/bin is full")] == ["finished"] * 2
    assert len(chat.notices) == 2 and "did you mean /named?" in chat.notices[1]
    chat.agent.close()
    tools = [event["tool"] for event in env.events(chat.agent.run_id) if event["type"] == "tool"]
    assert tools == ["Bash", "Bash", "Read"]


def test_an_inline_command_is_bound_by_prompt_hooks_rules_and_tool_hooks(env, start_agent):
    for name in ("allowed", "unlisted", "hooked"):
        command(env, name, f"!`touch {name}`", "allowed-tools: Bash")
    command(env, "failing", "!`false`")
    hooks = {
        "UserPromptSubmit": [{"command": "! grep -q refuse-me || exit 2"}],
        "PreToolUse": [{"matcher": "Bash", "command": "! grep -q 'touch hooked' || exit 2"}],
    }
    allow = ["Bash(touch allowed)", "Bash(touch hooked)", "Bash(false)"]
    chat = start_agent(hooks=hooks, permissions={"mode": "ask", "allow": allow})
    for text in ("/allowed refuse-me", "/unlisted", "/hooked", "/failing"):
        assert chat.turn(text)[0].status == "failed"
    assert not chat.model.requests and not any(
        (env.work / name).exists() for name in ("allowed", "unlisted", "hooked")
    )
    assert chat.turn("/allowed")[0].status == "finished" and (env.work / "allowed").exists()


def test_the_skill_tool_takes_arguments_and_gives_a_subagent_no_tool_that_it_lacks(env, start_agent):
    command(env, "make", "Made !`touch $0`")
    command(env, "manual", "x", "disable-model-invocation: true")
    put(env.work / ".claude/skills/folder/SKILL.md", "---\nname: named\n---\nA skill")
    put(env.work / ".claude/agents/reader.md", "---\ndescription: d\ntools: Read, Skill\n---\n")
    chat = start_agent(permissions={"deny": ["Skill(folder)"]})
    steps = [
        call("Skill", skill="/make", args="one"),
        call("Skill", skill="named"),
        call("Skill", skill="manual"),
    ]
    chat.turn(
        "go",
        steps,
        call("Agent", subagent_type="reader", prompt="p"),
        call("Skill", skill="make", args="two"),
    )
    made, denied, manual, _ = chat.model.outputs
    assert made == "Made " and "Skill(folder)" in denied and "no such skill" in manual
    assert (env.work / "one").exists() and not (env.work / "two").exists()
    output = chat.agent.runner.call(Call("c", "Skill", {"skill": "make", "args": "one"}))
    assert output.response == {"success": True, "commandName": "make"}


def test_a_skills_restrictions_hold_for_its_turn(env, start_agent):
    command(env, "careful", "x", "disallowed-tools: Bash")
    command(env, "look", "Look at $ARGUMENTS", "context: fork\nagent: Explore")
    chat = start_agent()
    chat.turn("/careful", TOUCH, call("Agent", prompt="p"), TOUCH, "its answer")
    chat.turn("go", [call("Skill", skill="careful"), TOUCH])
    assert "the finding" in chat.turn("/look this", TOUCH, "the finding")[1]
    assert "Look at this" in json.dumps(chat.model.requests[-2]) and not (env.work / "ran").exists()
    chat.turn("go", TOUCH)
    assert (env.work / "ran").exists()


def test_a_restriction_ends_with_its_task_and_one_that_is_not_supported_stops_the_command(env, start_agent):
    command(env, "careful", "x", "disallowed-tools: Bash")
    command(env, "apart", "x", "isolation: worktree")
    chat = start_agent()
    chat.turn("/careful")
    assert chat.agent.run_for_user("true") and "isolation" in chat.agent.send("/apart").reason


def test_a_forked_command_has_its_files_and_counting_from_one_is_pointed_out(env, start_agent):
    put(env.work / "a.txt", "attached text")
    command(env, "look", "Look for $1 in @a.txt", "context: fork")
    chat = start_agent()
    chat.turn("/look word", "the finding")
    assert "attached text" in json.dumps(chat.model.requests[0]) and "/look has no $0" in str(chat.notices)
