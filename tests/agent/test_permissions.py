import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sandbox_first_agent.core.tool import Intent
from sandbox_first_agent.permissions.evaluate import Permissions
from sandbox_first_agent.permissions.rules import PermissionRule
from support.env import SECRET, ok, put
from support.scripted import Model, call

from sandbox import Policy, PolicyError


def decision(tool, intent, **settings):
    return Permissions.of(Policy(permissions=settings).permissions, "/w").evaluate(tool, intent).decision


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        *(
            (c, "allow")
            for c in ("npm run a", "npm run", "npm run a 2>&1 | wc -l", "ls && wc", "timeout 5 npm run a")
        ),
        *(
            (c, "ask")
            for c in ("npm runx", "ls && curl a", "ls; curl a", "ls $(curl a)", "ls `curl a`", "ls <(curl a)")
        ),
        *(
            (c, "ask")
            for c in ("ls\ncurl a", "ls > file", "ls (", "$X a", "LD_PRELOAD=x ls", "npm run deploy")
        ),
        *((c, "deny") for c in ("rm -rf a", "ls && rm a", "A=1 rm a", "env rm a", "/bin/rm a", "ls $(rm a)")),
        *((c, "deny") for c in ("sh -c 'rm a'", "r''m a", "nohup nice rm a &", "if ls; then rm a; fi")),
    ],
)
def test_each_part_of_a_command_is_judged(command, expected):
    rules = {
        "allow": ["Bash(npm run *)", "Bash(ls:*)", "Bash(wc *)"],
        "ask": ["Bash(npm run deploy)"],
        "deny": ["Bash(rm *)"],
    }
    assert decision("Bash", Intent("execute", "", command=command), mode="ask", **rules) == expected


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("auto", "allow allow allow ask"),
        ("ask", "allow ask ask ask"),
        ("acceptEdits", "allow allow ask ask"),
        ("plan", "allow deny deny ask"),
    ],
)
def test_the_modes(mode, expected):
    calls = {
        "Read": Intent("read", "", ("/w/a",)),
        "Edit": Intent("edit", "", ("/w/a",)),
        "Bash": Intent("execute", "", command="ls"),
        "WebFetch": Intent("fetch", "", host="a.test", port=443),
    }
    assert [decision(tool, intent, mode=mode) for tool, intent in calls.items()] == expected.split()


def test_an_edit_rule_covers_every_editor_and_only_its_paths():
    for tool in ("Edit", "Write", "ApplyPatch"):
        found = [
            decision(tool, Intent("edit", "", (path,)), mode="ask", allow=["Edit(src/**)"])
            for path in ("/w/src/a", "/w/b")
        ]
        assert found == ["allow", "ask"]


@given(
    st.lists(
        st.sampled_from(
            ["Bash", "Read", "WebFetch", "(", ")", "domain:", "*", "/", "~", "[", "{a,", "\\", " ", "é"]
        )
    )
)
def test_any_rule_is_refused_or_can_be_used(pieces):
    try:
        rule = PermissionRule.parse("".join(pieces), "/w")
    except PolicyError:
        return
    assert {rule.matches_path("/w/a"), rule.matches_text("a")} <= {True, False}


def test_denials_bind_scripts_and_symlinks_too(env, agent):
    put(env.work / "keys/a", SECRET)
    put(env.work / "lock", "before")
    (env.work / "link").symlink_to("keys/a")
    steps = [call("Read", file_path="link"), call("Grep", pattern="fake", output_mode="content")]
    steps.append(call("Bash", command="python3 -c \"open('lock', 'w')\"; cat keys/a"))
    outputs = agent(steps, flags=["--in-place", "--disallowedTools", "Read(keys/**),Edit(lock)"]).outputs
    assert (
        "denied" in outputs[0] and SECRET not in str(outputs) and (env.work / "lock").read_text() == "before"
    )


def test_a_tool_is_removed_by_a_bare_denial_or_the_config(agent):
    model = agent(
        call("Bash", command="ls"), flags=["--disallowedTools", "Bash"], config="agent.tools.Glob = false"
    )
    assert (
        "Read" in model.tools()
        and not {"Bash", "KillShell", "Glob"} & set(model.tools())
        and "no tool" in model.outputs[0]
    )


def test_with_no_terminal_a_question_is_a_refusal_that_names_the_rule(env, agent):
    [output] = agent(
        call("Bash", command="touch a"), flags=["--in-place", "--permission-mode", "ask"]
    ).outputs
    assert "--allowedTools 'Bash(touch a)'" in output and not (env.work / "a").exists()


def test_claude_codes_settings_deny_at_once_and_allow_once_trusted(env, agent):
    rules = {
        "allow": ["Bash(touch *)"],
        "deny": ["Bash(rm *)", "Read(/etc/passwd)"],
        "additionalDirectories": ["/"],
    }
    put(env.work / ".claude/settings.json", "\ufeff" + json.dumps({"permissions": rules, "model": "x"}))
    steps, flags = (
        [call("Bash", command="touch a"), call("Bash", command="rm b")],
        ["--permission-mode", "ask"],
    )
    model = agent(steps, flags=flags)
    assert "needs approval" in model.outputs[0] and "denied by" in model.outputs[1]
    assert all(
        word in model.stderr
        for word in ("sandbox trust", "additionalDirectories", "model", "Read(//etc/passwd)")
    )
    ok(env.cli("trust"))
    assert agent(steps, flags=flags).outputs[0] == "exit code 0"


def test_on_a_terminal_the_user_is_asked_and_always_is_kept(env):
    model = Model(env, call("Bash", command="touch a"), call("Bash", command="touch b"))
    terminal = env.terminal("run", *model.flags, "--in-place", "--permission-mode", "ask", "task")
    for name, answer in (("a", "a\n"), ("b", "\n")):
        terminal.expect(f"touch {name}")
        terminal.expect("allow it?")
        terminal.type(answer)
    assert terminal.wait() == 0 and [path.name for path in env.work.iterdir()] == ["a"]
    model.steps.append(call("Bash", command="touch a"))
    ok(model.run("--permission-mode", "ask"))
    assert model.outputs == ["exit code 0"]
