import os
import random
import subprocess

import pytest
from sandbox_first_agent.core.tool import Intent
from sandbox_first_agent.permissions import shell
from sandbox_first_agent.permissions.evaluate import Permissions
from support.env import put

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
        ("http_proxy=a; ls", "my_name=a; ls"),
        ("npm_config_script_shell=a; npm run a", "shell=a; npm run a"),
        ("for https_proxy in a; do ls; done", "for my_name in a; do ls; done"),
        ("git status $(ls) >/dev/null --force", "ls $(git status) >/dev/null -l"),
        ("git status - <<END\nEND", "ls - <<END\nEND"),
        ("ls > out/{1..2}", "ls > out/{}"),
        ('wc < "$name"', 'wc < "$HOME/name"'),
        ("command cd ..; ls > out/file", "ls cd; ls > out/file"),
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
        'sh -c "ls \\$({} a)"',
        '"$HOME/bin/{}" a',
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
    "missing parenthesis": ("(ls", "(ls)"),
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
    "arithmetic on a variable": ("ls $((a))", "ls $((1 + 2))"),
    "old arithmetic": ("ls $[a]", "ls $a"),
    "arithmetic command": ("((a))", "( (a) )"),
    "arithmetic in a here-document": ("cat <<END\n$((a))\nEND", "cat <<END\n$(a)\nEND"),
    "arithmetic loop": ("for ((;a;)); do ls; done", "for a in 1; do ls; done"),
    "numeric comparison": ("[[ a -eq 1 ]]", "[[ $? -eq 1 ]]"),
    "subscript": ("ls ${a[b]}", "ls ${a[0]}"),
    "subscript in an assignment": ("a[b]=1", "a=1"),
    "subscript in an array": ("a=([b]=1)", "a=(b 1)"),
    "offset": ("ls ${a:b}", "ls ${a:1:2}"),
    "prompt expansion": ("ls ${a@P}", "ls ${a%P}"),
    "indirection": ("ls ${!a}", "ls ${#a}"),
    "assignment in an expansion": ("ls ${PATH:=.}", "ls ${PATH:-.}"),
    "expansion made by braces": ("ls {x,$}{a@P}", "ls {y,x}{a@P}$"),
    "escape in backquotes": ('ls `ls "\\$(wc)"`', 'ls $(ls "\\$(wc)")'),
    "translated string": ('ls a$"b"', 'ls a"b"$'),
    "coprocess": ("coproc wc", "wc"),
    "backslash made by a range": ("ls {Z..a}'$(wc)'", "ls {a..z}'$(wc)'"),
    "variable that bash evaluates": ("OPTIND=$a", "INDEX=$a"),
    "function": ("ls() { wc; }", "{ wc; }"),
    "braces as a program's name": ("{}", "{ ls; }"),
    "keyword after time": ("time [[ a -eq b ]]", "time ls"),
    "assignment after time": ("time OPTIND=a", "time ls a=b"),
    "alias": ("alias ls=wc", "alias"),
    "trap": ("trap wc EXIT", "trap - EXIT"),
    "let": ("builtin let a", "ls let a"),
    "declare": ("declare a=$b", "export a=$b"),
    "option of export": ("export -a a=$b", "export a"),
    "unset": ("unset 'a[b]'", "unset a"),
    "read": ("read 'a[b]'", "read -r a b"),
    "read into a variable that matters": ("read PATH", "read path"),
    "computed argument of a builtin": ("read -d $a", "read -d ''"),
    "one argument passing for several": ("read '-d  -d' 'a[b]'", "read -d ' ' a"),
    "control character": ("ls a\x01b", "ls a\tb"),
    "wait": ("wait -p 'a[b]'", "wait $!"),
    "set": ("set -a", "set -euo pipefail"),
    "printf -v": ("printf -v 'a[b]' c", "printf %s -v"),
    "printf %n": ("printf %n PATH", "printf '%s\\n' PATH"),
    "computed format": ('printf "$a" b', 'printf %s "$a"'),
    "test -v": ("test -v 'a[b]'", "test -v a"),
    "computed operator": ('test "$a" "$b"', '[ "$a" = "$b" ]'),
    "split operand": ("[ $a ]", '[ "$a" ]'),
    "list inside brackets": ("[ a || wc ]", "[[ a || wc ]]"),
    "source of a pipe": ("source <(ls)", "source .venv/bin/activate"),
    "split program": ("$X/ls", "$HOME/ls"),
    "variable as a wrapper's program": ("timeout 5 $X", "timeout 5 ls $X"),
    "descriptor in a variable": ("ls {PATH}>/dev/null", "ls {PATH} >/dev/null"),
    "target that is expanded twice": ("ls >&'$(wc)'", "ls >'$(wc)'"),
    "input as the output's descriptor": ("ls 1<file >/dev/stdout", "ls <file >/dev/stdout"),
    "connection": ("cat < /dev/tcp/a.test/80", "cat < /dev/zero"),
    "words after a group's redirection": ("(ls) >a wc", "ls >a wc"),
    "indented end of a here-document": ("cat <<END\n END\nls '\nEND\nwc # '", "cat <<-END\n\tEND\nls"),
    "comment in backquotes": ("ls `ls # `; wc\n`", "ls $(ls # a\n)"),
    "escaped space before a comment": ("ls \\ # ; wc", "ls # ; wc"),
    "line that starts with a backslash": ("ls\n\\wc", "ls\nwc"),
}


@pytest.mark.parametrize("case", UNPARSEABLE)
def test_a_command_that_may_hide_another_is_unparseable(case):
    assert [shell.parse(command).unparseable for command in UNPARSEABLE[case]] == [True, False]


@pytest.mark.parametrize("expansion", ["$((a))", "${a@P}", "${!a}"])
def test_a_rule_for_echo_runs_no_code_from_a_variable(expansion):
    commands = [f"a='b[$(touch m)]'; echo {word}" for word in (expansion, "${a}")]
    for rules in ({"mode": "ask", "allow": ["Bash(echo *)"]}, {"deny": ["Bash(touch *)"]}):
        assert [decision(command, **rules) for command in commands] == ["ask", "allow"]


@pytest.mark.parametrize(
    "command",
    [
        "echo",
        "git log --format=%h HEAD@{1} HEAD~1 a..b 2>&1 | cat && echo done",
        """echo "$HOME" "${a:-b} $(cat a)" 'b $c' *.py {a,b} ~/a é "^a$\\|b" $'a\\n'""",
        'git commit -m "$(cat <<\'EOF\'\nFix `a` (and $b)\n\nIt\'s "done".\nEOF\n)"',
        "cat - <<'END' | cat\n  a\\\nb\nEND\necho",
        "cat <<END\n$USER ${HOME} $(echo a)\nEND",
        'for file in *.py; do echo "${file%.py}" ${file##*/}; done',
        "git status \\\n  --short # a comment",
        "case $a in b|c) echo;; *) cat;; esac",
    ],
)
def test_ordinary_commands_match_their_rules(command):
    allow = ["Bash(echo *)", "Bash(cat *)", "Bash(git *)"]
    assert decision(command, mode="ask", allow=allow, deny=["Bash(rm *)"]) == "allow"


# Whatever the allow rules accept, real bash runs no other program and writes no file.

PROGRAMS = ["echo", "echo", "echo", "cat", "printf", "test", "read", "wait", "true"]
# Each variable is harmless until bash evaluates it.
SETUP = "a='b[$(mark)]'; c='$(mark)'; v=-v; b=(1); "
WORDS = r"""
x 1 - mark a b -v -p -eq %n %s '([a]=1)' PATH * ~ {} {x,y} $a "$a" $c "$c" $v "$v" ${a} ${a:-x} ${a%x} ${#a}
${b[0]} $((1+2)) $$ $? '$(mark)' 'b[$(mark)]' "\$(mark)" $'\'' $'x' "x" '' \; \# \$ $(mark) `mark` <(mark)
$((a)) $[a] ${b[a]} ${a:a} ${!a} ${c@P} ${PATH:=.} ${z:-$(mark)} ${z:-`mark`} ${z:-<(mark)} ${a/x/$(mark)}
"${z:-'$(mark)'}" {$,x}{c@P} {Z..a}'$(mark)' $"x" 2>&1 >&2 >&- >/dev/null >/dev/stdout <file 1<file >&0 >new
>&new >&'$(mark)' {PATH}>/dev/null {b[a]}>/dev/null <<<$a
""".split()
PIECES = [
    *"\n\n\n  \t\\\\''\"\"`#$;&|(){}[]<>=!-\r\xa0",
    *("\\\n", "\\ ", "$(", "${", "END", "mark", ";mark;", "\nmark\n"),
]
FORMS = [
    *(
        "S; S",
        "S && S",
        "S | S",
        "S\nS",
        "S & S",
        "(S)",
        "{ S; }",
        "! S",
        "time S",
        "command S",
        "S # W",
        "CI=1 S",
    ),
    *("echo $(S)", 'echo "$(S)"', "echo `S`", 'echo "W W"', "cat <(S)", "z=W; S", "z=(W W); S", "W S"),
    *(
        "if S; then S; fi",
        "for z in W; do S; done",
        "case W in W) S;; esac",
        "[ W W ]",
        "[[ W -eq W ]]",
        "[[ W == W ]]",
    ),
    *(
        "cat <<END\nW\nEND\nS",
        "cat <<'END'\nW\nEND\nS",
        "cat <<-END | S\n\tW W\n\tEND",
        "cat <<END W\nx\n W\nEND",
    ),
    *(
        "echo \"$(cat <<'END'\nW\nEND\n)\"",
        "echo() { S; }",
        "((W))",
        "OPTIND=W",
        "unset b W",
        "export b=W",
        "b=W",
    ),
]


def generate(rng, depth=2):
    if not depth or rng.random() < 0.3:
        return " ".join([rng.choice(PROGRAMS), *rng.choices(WORDS, k=rng.randrange(3))])
    fill = {"S": lambda: generate(rng, depth - 1), "W": lambda: rng.choice(WORDS)}
    return "".join(fill[letter]() if letter in fill else letter for letter in rng.choice(FORMS))


def mutate(rng, command):
    for _ in range(rng.randrange(4)):
        at = rng.randrange(len(command) + 1)
        command = command[:at] + rng.choice(PIECES) + command[at + (rng.random() < 0.2) :]
    return command


@pytest.mark.parametrize("seed", range(int(os.environ.get("TEST_SEEDS", "2"))))
def test_an_allowed_command_runs_nothing_else_and_writes_nothing(tmp_path, seed):
    work, programs = tmp_path / "work", tmp_path / "bin"
    put(work / "file", "text")
    mark = f"echo >> {work}/marked"
    put(programs / "mark", f"#!/bin/sh\n{mark}", 0o755)
    (programs / "cat").symlink_to("/bin/true")
    # A program that bash cannot find counts too, unless it is a prefix that rules ignore.
    put(tmp_path / "rc", f"{SETUP}command_not_found_handle() {{ [[ $1 = time || $1 = CI=* ]] || {mark}; }}")
    environ = {"PATH": str(programs), "HOME": str(work), "BASH_ENV": str(tmp_path / "rc"), "LANG": "C.UTF-8"}
    allow = [f"Bash({name} *)" for name in (*PROGRAMS, "[", "[[")] + ["Bash(unset b*)", "Bash(export b=*)"]
    rules = Permissions.of(Policy(permissions={"mode": "ask", "allow": allow}).permissions, str(work))
    rng, allowed = random.Random(seed), 0
    for _ in range(4000):
        command = mutate(rng, generate(rng))
        if rules.evaluate("Bash", Intent("execute", "", command=command)).decision == "allow":
            allowed += 1
            argv = ["/bin/bash", "-c", command]
            subprocess.run(argv, cwd=work, env=environ, input=b"", capture_output=True, timeout=30)
            assert {path.name: path.read_text() for path in work.iterdir()} == {"file": "text"}, repr(command)
    assert allowed > 200
