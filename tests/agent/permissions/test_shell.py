import pytest
from sandbox_first_agent.core.tool import Intent
from sandbox_first_agent.permissions import shell
from sandbox_first_agent.permissions.evaluate import Permissions

from sandbox import Policy


def decision(command, **permissions):
    rules = Permissions.of(Policy(permissions=permissions).permissions, "/w")
    return rules.evaluate("Bash", Intent("execute", "", command=command)).decision


# Each pair is a command that the patterns must not allow, and a similar one that they must.
@pytest.mark.parametrize(
    ("asked", "allowed"),
    [
        ("npm runx", "npm run"),
        ("npm run deploy", "npm run a 2>&1 | wc -l"),
        ("ls && curl a", "ls && wc"),
        ("ls; curl a", "ls; wc"),
        ("ls\ncurl a", "ls\nwc"),
        ("ls $(curl a)", "ls $(wc)"),
        ("ls `curl a`", "ls `wc`"),
        ("ls <(curl a)", "ls <(wc)"),
        ("ls (", "(ls)"),
        ("ls a\rb", "ls a b"),
        ("$X a", "ls $X"),
        ("# nothing", "ls # nothing"),
        ("LD_PRELOAD=x ls", "CI=1 ls"),
        ("sudo ls", "timeout 5 ls"),
        ("PATH=.; ls", "name=.; ls"),
        ("export PATH=.; ls", "CI=1; ls"),
        ("unset PATH; ls", "ls"),
        ("[[ -v 'a[x]' ]]; ls", "ls"),
        ("for PATH in .; do ls; done", "for name in .; do ls; done"),
        ("'npm run' a", "'npm' run a"),
        ("'CI=1' ls", "CI=1 'ls'"),
        ("git status >/dev/null --force", "git status >/dev/null"),
        ("git status <<END --force\nEND", "git status <<END\nEND"),
        ("ls > file", "ls > out/file"),
        ("ls >& file", "ls >& 2"),
        ("ls > 2", "ls < file"),
        ("ls > out/$X", "ls > 'out/X'"),
        ("ls > out/*", "ls > 'out/*'"),
        ("cd ..; ls > out/file", "cd ..; ls > /w/out/file"),
        ("ls > out/../file", "ls > out/a/../file"),
    ],
)
def test_an_allow_pattern_must_cover_every_part_of_a_command(asked, allowed):
    allow = ["Bash(npm run *)", "Bash(ls:*)", "Bash(wc *)", "Bash(cd *)", "Bash(git status)", "Edit(out/**)"]
    ask = ["Bash(npm run deploy)"] * ("deploy" in asked)
    assert [decision(command, mode="ask", allow=allow, ask=ask) for command in (asked, allowed)] == [
        "ask",
        "allow",
    ]


@pytest.mark.parametrize(
    "template",
    [
        "{} -rf a",
        "ls && {} a",
        "A=1 {} a",
        "sudo -u x {} a",
        "/bin/{} a",
        "ls $({} a)",
        "sh -c '{} a'",
        "xargs bash -ec '{} a'",
        "eval '{}' a",
        "''{} 'a b'",
        "nohup nice {} a &",
        "if ls; then {} a; fi",
    ],
)
def test_a_deny_pattern_finds_a_command_wherever_it_is(template):
    assert [decision(template.format(name), deny=["Bash(rm *)"]) for name in ("rm", "ls")] == [
        "deny",
        "allow",
    ]


@pytest.mark.parametrize(
    ("pattern", "denied", "allowed"),
    [
        ("curl * | tee *", "curl a | tee b", "curl a | wc"),
        ("export *", "ls; export A=1", "ls; unset A"),
        ("A=1 ls", "wc; A=1 ls", "wc; A=2 ls"),
    ],
)
def test_a_deny_pattern_can_name_a_pipeline_or_an_assignment(pattern, denied, allowed):
    assert [decision(command, deny=[f"Bash({pattern})"]) for command in (denied, allowed)] == [
        "deny",
        "allow",
    ]


UNPARSEABLE = {
    "syntax error": ("ls (", "(ls)"),
    "too long": ("ls " + "a" * 200_000, "ls " + "a" * 1000),
    "too deep": ("eval " * 6 + "ls", "eval " * 5 + "ls"),
    "too many words after a wrapper": ("env " * 200 + "ls", "ls " * 201),
    "carriage return": ("ls\ra", "ls a"),
    "continuation in a word": ("l\\\ns", "ls \\\n a"),
    "variable as the program": ("$X a", '"$X/ls" a'),
    "substitution as the program": ("`which ls`", "ls `which ls`"),
    "glob as the program": ("/bin/l? a", "/bin/ls a?"),
    "C string as the program": ("$'l\\x73'", "ls $'l\\x73'"),
    "pipe into a shell": ("echo ls | sh -s", "sh script"),
    "variable in eval": ('eval ls "$X"', "eval ls a"),
    "inside sh -c": ("sh -c 'ls ('", "sh -c 'ls'"),
    "nested backquotes": ("ls `ls \\`wc\\``", "ls `ls $(wc)`"),
    "backquotes in a here-document": ("cat <<END\n`ls`\nEND", "cat <<'END'\n`ls`\nEND"),
    "backquotes in an expansion": ("ls ${X:-`wc`}", "ls ${X:-wc}"),
    "single quotes in an expansion": ("ls \"${X:-'$(wc)'}\"", "ls '$(wc)'"),
}


@pytest.mark.parametrize("case", UNPARSEABLE)
def test_a_command_that_may_hide_another_is_unparseable(case):
    assert [shell.parse(command).unparseable for command in UNPARSEABLE[case]] == [True, False]
