"""Whatever the allow rules accept, real bash runs no other program and writes no file."""

import os
import random
import subprocess

import pytest
from sandbox_first_agent.core.tool import Intent
from sandbox_first_agent.permissions.evaluate import Permissions
from support.env import put

from sandbox import Policy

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
