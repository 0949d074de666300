import pytest
from sandbox_first_agent.core.tool import Intent
from sandbox_first_agent.extensions.hooks import matching

from sandbox import Policy
from sandbox.policy.extension_tables import Hook
from sandbox.util.errors import PolicyError


@pytest.mark.parametrize(
    ("matcher", "name", "runs", "approves"),
    [
        ("", "Bash", True, True),
        ("*", "Bash", True, True),
        ("Write, Bash", "Bash", True, True),
        ("Write,\N{NO-BREAK SPACE}Bash", "Bash", True, True),
        ("Write | Bash|", "Bash", True, True),
        ("Bash", "BashOutput", False, False),
        ("mcp__a-b", "mcp__a-b__get", False, False),
        ("mcp__a__.*", "mcp__a__get", True, True),
        ("(Bash)", "BashOutput", True, False),
        ("^Ba", "Bash", True, False),
        ("^(?<x>B)[^]sh$", "Bash", True, True),
        ("bash", "Bash", True, False),
        ("^Task$", "Agent", True, False),
        ("MultiEdit", "Edit", True, False),
        ("^(?!Edit$)", "Edit", False, False),
    ],
)
def test_a_matcher_refuses_broadly_and_approves_narrowly(matcher, name, runs, approves):
    assert matching.matches(matcher, name) == runs
    assert matching.matches_exactly(matcher, name, anchored=True) == approves


@pytest.mark.parametrize(
    ("condition", "tool", "subject", "runs", "approves"),
    [
        ("Bash(git *)", "Bash", "git push", True, True),
        ("Bash(git *)", "Bash", "FOO=bar git push", True, False),
        ("Bash(git:*)", "Bash", "npm test && git push", True, False),
        ("Bash(rm *)", "Bash", "echo $(rm -r x)", True, False),
        ("Bash(rm *)", "Bash", "echo $(date)", False, False),
        ("Bash(rm *)", "Bash", "f() { :; }; f", True, False),
        ("Bash(git push *)", "Bash", "git $verb", True, False),
        ("Bash(git push *)", "Bash", "git status", False, False),
        ("Edit(*.ts)", "Edit", "/work/src/a.ts", True, True),
        ("Edit(src/**)", "Edit", "/work/lib/src/a.ts", False, False),
        ("Edit(*.ts)", "Bash", "echo > a.ts", False, False),
    ],
)
def test_so_does_a_condition(condition, tool, subject, runs, approves):
    intent = Intent("execute", "", command=subject) if tool == "Bash" else Intent("edit", "", (subject,))
    arguments = Hook(command="true", **{"if": condition}), tool, intent, "/work", "/work"
    assert (matching.may_meet(*arguments), matching.meets_wholly(*arguments)) == (runs, approves)


def test_a_hook_that_can_never_run_is_named():
    def check(event="PreToolUse", **fields):
        notices = []
        matching.check(Policy(hooks={event: [{"command": "true", **fields}]}), notices.append)
        return "".join(notices)

    assert "put a rule" in check(matcher="Bash(git *)") and "Bsh" in check(**{"if": "Bsh(git *)"})
    assert check(matcher="Task|NotebookEdit") == check(matcher="mcp__a__b") == ""
    for event, condition in (("PreToolUse", "Bash("), ("Stop", "Bash")):
        with pytest.raises(PolicyError):
            check(event, **{"if": condition})


def test_a_matcher_is_checked_against_the_tools_of_the_servers():
    matchers = ("mcp__notes", "mcp__notes__.*", "mcp__notes__a_b", "Bsh.*")
    hooks = {"PreToolUse": [{"command": "true", "matcher": matcher} for matcher in matchers]}
    policy, notices = Policy(hooks=hooks, mcp={"notes": {"command": ["x"]}}), []
    matching.name_unmatched(policy, ["mcp__notes__a_b_0a1b2c"], notices.append)
    assert notices[0].endswith("run: mcp__notes; Bsh.*\nfor all of a server's tools, write mcp__SERVER__.*")
