import json
import threading
from types import SimpleNamespace

import pytest
from sandbox_first_agent.extensions import subagents
from sandbox_first_agent.permissions.rules import PermissionRule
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


@pytest.mark.parametrize(
    ("tools", "disallowed", "expected"),
    [
        ("Read Bash(ls)", "", "Read"),
        ("Read Bash", "Bash(rm)", "Read"),
        ("Read Edit ApplyPatch", "Edit", "Read"),
        ("Read Bash ApplyPatch", "", "Read Bash ApplyPatch"),
    ],
)
def test_a_subagent_gets_whole_tools_and_runs_alone_unless_they_only_read(tools, disallowed, expected):
    allow, deny = (
        tuple(PermissionRule.parse(rule, "/") for rule in text.split()) for text in (tools, disallowed)
    )
    subagent, host = (
        subagents.Subagent("", "", allow, deny),
        SimpleNamespace(tool_names=["Read", "Bash", "Edit", "ApplyPatch"]),
    )
    assert list(filter(subagent.may_use, host.tool_names)) == expected.split()
    intent = subagents.Delegate(host, {"a": subagent}).intent({"subagent_type": "a", "prompt": "p"}, None)
    assert intent.effect == ("read" if expected == "Read" else "internal")
