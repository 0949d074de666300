import shlex

import pytest
from support.env import ok, put

from sandbox.cli import commands, mistaken_run


def test_a_command_given_to_run_gets_a_suggested_line_that_works(env):
    put(env.work / "Makefile", "test:\n\t@echo $$MODE\n")
    result = env.cli("run", "-e", "MODE=a b", "--", "make", "test")
    line = result.stderr.splitlines()[0].partition("command: ")[2]
    assert line == "sandbox exec -e 'MODE=a b' -- make test"
    assert ok(env.cli(*shlex.split(line)[1:])) == "a b\n"


@pytest.mark.parametrize(("words", "failure"), [("make test", "API_KEY"), ("ls -l", "No such option")])
def test_what_may_be_a_command_gets_the_suggestion_first(env, words, failure):
    result = env.cli("run", *words.split())
    assert result.returncode == 125 and failure in result.stderr
    assert result.stderr.splitlines()[0].endswith(f"sandbox exec -- {words}")


@pytest.mark.parametrize(
    ("typed", "suggested"),
    [
        ("--allow=a.test -q -C. --in-place -- ls -l", "--allow=a.test -q -C. --in-place -- ls -l"),
        ("-- sh -c 'echo the end'", "-- sh -c 'echo the end'"),
        ("-- ./build.sh", "-- ./build.sh"),
        ("-- own-tool -x", "-- .venv/bin/own-tool -x"),
        ("--allow make own-tool -x", "--allow make -- .venv/bin/own-tool -x"),
        ("-- not-installed -x", "-- not-installed -x"),
        ("-- make the tests pass", "-- make the tests pass"),
        ("make the tests pass", None),
        ("fix the failing test", None),
        ("fix tests", None),
        ("-- 'fix the test'", None),
        ("-- 'make test'", None),
        ("--model m -- make test", None),
        ("--help -- make test", None),
        ("-- -", None),
        ("-- ''", None),
        ("--allow", None),
        ("", None),
    ],
)
def test_a_command_is_told_from_a_task(env, typed, suggested):
    for name in ("build.sh", ".venv/bin/own-tool"):
        put(env.work / name, "", 0o755)
    found = mistaken_run.suggest(shlex.split(typed), commands.load("exec").params)
    assert found == (suggested and f"sandbox exec {suggested}")
