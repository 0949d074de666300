import pytest
from support.env import COMMAND, SECRET, ok, put
from support.named import Named
from support.origins import Origin

from sandbox.policy import env_files


def test_a_file_as_people_write_it():
    text = "\ufeffA=1\r\n\r\n# note\r\nexport B = \"two\r\nlines\" # why\r\n  C='${HOME}'\r\nD=\r\nE=a=b#c\r\nF=$HOME"
    expected = {"A": "1", "B": "two\nlines", "C": "${HOME}", "D": "", "E": "a=b#c", "F": "$HOME"}
    assert env_files.parse(text.encode()) == expected


@pytest.mark.parametrize("line", ["SERVICE_TOKEN", f'X="{SECRET}', f"two words={SECRET}"])
def test_a_line_that_sets_nothing_is_named_and_not_quoted(env, line):
    result = env.run("true", flags=["--env-file", put(env.root / "vars", f"A=1\n\n{line}\n")])
    assert result.returncode == 125 and "line 3" in result.stderr and SECRET not in result.stderr


def test_a_later_file_and_then_a_flag_win_and_no_value_is_recorded(env):
    first, second = put(env.work / ".env", f"A={SECRET}\nB=1\nC=1\nTERM=1"), put(env.root / "more", "B=2")
    flags = ["--env-file", first, "--env-file", second, "-e", "C=3", "-e", "TERM"]
    script = "echo $A $B $C $TERM; cat .env"
    assert ok(env.sh(script, flags)) == f"{SECRET} 2 3 xterm\n" and SECRET not in str(env.events())
    assert ok(Named(env).up().sh(script, flags)) == f"{SECRET} 2 3 xterm\n"


def test_a_secret_takes_its_value_from_the_file_unless_the_environment_has_one(env):
    origin, file = Origin(env), put(env.work / ".env", "SERVICE_TOKEN=fake-from-the-file")
    flags = [*origin.flags, "--env-file", file, "--secret", f"SERVICE_TOKEN@{origin.authority}"]
    script = f'env; curl -s -H "X-Key: $SERVICE_TOKEN" {origin.url}'
    assert "your environment's value" in env.sh(script, flags).stderr
    del env.environ["SERVICE_TOKEN"]
    assert "fake-" not in ok(env.sh(script, flags))
    assert [each["headers"]["x-key"] for each in origin.requests] == [SECRET, "fake-from-the-file"]


def test_a_file_that_a_run_wrote_needs_trust(env):
    ok(env.sh("echo ANTHROPIC_BASE_URL=https://example.com > vars"))
    assert "sandbox trust" in env.run("true", flags=["--env-file", "vars"]).stderr
    ok(env.cli("trust", "vars"))
    ok(env.run("true", flags=["--env-file", "vars"]))


def test_a_commands_output_can_be_the_file(env):
    assert env.host(f"bash -c '{COMMAND} exec --env-file <(echo A=1) -- printenv A'") == "1\n"
