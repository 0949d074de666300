import json
import re
import threading
from types import SimpleNamespace

import pytest
from sandbox_first_agent.core.tool import ToolError
from sandbox_first_agent.extensions.instructions import subagents
from sandbox_first_agent.extensions.instructions.omissions import Omissions
from sandbox_first_agent.extensions.instructions.sources import SourceFile
from sandbox_first_agent.runner import Call
from support.env import put
from support.scripted import call

TOUCH = call("Bash", command="touch ran")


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


def test_read_only_subagents_run_concurrently(agent):
    barrier = threading.Barrier(2, timeout=20)
    model = agent([delegate("explorer")] * 2, *[lambda *_: f"met {barrier.wait() * 0}"] * 2)
    assert model.outputs == ["met 0"] * 2 and model.tools(1) == ["Glob", "Grep", "Read"]


def load(*fronts, name="a"):
    files = [
        SourceFile(f"/{number}/{name}.md", "file", content=f"---\ndescription: d\n{front}\n---\n".encode())
        for number, front in enumerate(fronts)
    ]
    return subagents.load(files, {}, 0, Omissions("/w", print))


@pytest.mark.parametrize(
    ("front", "expected"),
    [
        ("tools: Read Edit(a)", "Read"),
        ("tools: Read Bash\ndisallowedTools: Bash(rm)", "Read"),
        ("tools: Read Edit ApplyPatch\ndisallowedTools: Edit", "Read"),
        ("tools: Read Bash ApplyPatch", "Read Bash ApplyPatch"),
        ("tools: *\ndisallowed-tools: Bash(git push: *), Write", "Read Edit"),
        ("permissionMode: plan", "Read"),
        ("tools:", ""),
        ("permissionMode: default\nhooks:\n  PostToolUse: []", "Read Bash Edit ApplyPatch"),
    ],
)
def test_a_subagent_gets_whole_tools_and_runs_alone_unless_they_only_read(front, expected):
    found, host = load(front), SimpleNamespace(tool_names=["Read", "Bash", "Edit", "ApplyPatch"])
    assert list(filter(found.entries["a"].may_use, host.tool_names)) == expected.split()
    intent = subagents.Delegate(host, found, 8000).intent({"subagent_type": "a", "prompt": "p"}, None)
    assert intent.effect == ("read" if expected in ("Read", "") else "internal")


@pytest.mark.parametrize(
    "front",
    [
        "hooks:\n  PreToolUse: []",
        "hooks: PreToolUse",
        "isolation: worktree",
        "permissionMode: dontAsk",
        "maxTurns: few",
        "tools: {write: false}",
    ],
)
def test_a_restriction_that_cannot_be_honoured_leaves_no_subagent_of_that_name(front):
    with pytest.raises(ToolError, match="cannot be used"):
        load(front, "", name="general-purpose").resolve("general-purpose")


def test_a_file_that_cannot_be_parsed_still_keeps_the_name_that_it_gives():
    with pytest.raises(ToolError, match="twice"):
        load("name: b\ntools: Read\ntools: Grep", "name: b").resolve("b")


def test_claude_codes_arguments_and_names_work_and_a_denial_covers_an_alias(start_agent):
    chat = start_agent(permissions={"deny": ["Agent(Explore)"]})
    chat.model.steps += [call("Glob", pattern="*"), "its answer"]

    def run(**arguments):
        return chat.agent.runner.call(Call("c", "Agent", {"prompt": "p", "description": "d"} | arguments))

    output = run(model="opus", run_in_background=True)
    assert re.fullmatch(r"its answer\n\[model .*\]\n\[run_in_background .*\]", output.text)
    assert output.response["content"] == [{"type": "text", "text": "its answer"}]
    assert (output.response["agentType"], output.response["totalToolUseCount"]) == ("general-purpose", 1)
    assert chat.model.tools() == [name for name in chat.agent.tool_names if name != "Agent"]
    names = ("Explore", "explorer", "Plan")
    assert [run(subagent_type=name).ok for name in names] == [False, False, True]
    assert "isolation is not supported" in run(isolation="worktree").text


def test_a_subagent_in_a_subfolder_has_its_skills_and_its_limit_on_turns(env, agent):
    put(env.work / ".claude/skills/style/SKILL.md", "The house style.")
    front = "---\ndescription: d\nmaxTurns: 1\nskills: style, gone\ndisallowedTools: Wrte\n---\n"
    put(env.work / ".claude/agents/team/brief.md", front)
    put(env.home / ".claude/agents/team/brief.md", "---\ndescription: the user's\n---\n")
    model = agent(delegate("brief"), [call("Bash", command=f"touch {name}") for name in "ab"], TOUCH)
    assert [(env.work / name).exists() for name in ("a", "b", "ran")] == [True, True, False]
    assert "The house style." in model.requests[1]["instructions"]
    assert all(name in model.stderr for name in ("gone (", "Wrte (", "~/.claude/agents/team/brief.md"))


def test_a_subagent_runs_only_the_commands_that_its_tools_name(env, agent):
    put(env.work / ".claude/agents/maker.md", "---\ndescription: d\ntools: Read, Bash(touch:*)\n---\n")
    commands = ("mkdir a", "touch b; mkdir c", "touch d > e", "touch ran")
    agent(delegate("maker"), [call("Bash", command=command) for command in commands])
    assert sorted(path.name for path in env.work.iterdir()) == [".claude", "ran"]
    assert [event["summary"] for event in env.events() if event["type"] == "tool"][1:] == list(commands)


def test_a_hook_cannot_rewrite_a_subagents_command_past_its_tools(env, agent):
    put(env.work / ".claude/agents/maker.md", "---\ndescription: d\ntools: Bash(touch:*)\n---\n")
    for command in ("mkdir refused", "touch allowed"):
        answer = json.dumps({"hookSpecificOutput": {"updatedInput": {"command": command}}})
        config = f"[[hooks.PreToolUse]]\nmatcher = 'Bash'\ncommand = 'echo'\nargs = ['{answer}']"
        agent(delegate("maker"), TOUCH, config=config)
    assert sorted(path.name for path in env.work.iterdir()) == [".claude", "allowed"]
