import pytest
from support.env import COMMAND, ok, put


def test_a_command_gets_pipes_in_place_of_the_users_files(env):
    stdin, stdout, stderr = (put(env.root / name, "") for name in ("in", "out", "err"))
    script = "for fd in 0 1 2; do test -p /dev/fd/$fd && echo $fd; done"
    with stdin.open() as source, stdout.open("a") as output, stderr.open("a") as errors:
        env.sh(script, stdin=source, stdout=output, stderr=errors)
    assert stdout.read_text().split() == ["0", "1", "2"]


@pytest.mark.parametrize("shape", ["{} < list", "cat list | {}"], ids=["file", "pipe"])
def test_input_that_the_command_does_not_read_is_left_for_the_next(env, shape):
    put(env.work / "list", "one\ntwo\nthree\n")
    commands = f"({COMMAND} exec -- sh -c 'read line; echo inside $line'; cat)"
    assert env.host(shape.format(commands)) == "inside one\ntwo\nthree\n"


def test_output_that_cannot_be_written_fails_the_run(env):
    with open("/dev/full", "w") as full, open(env.root / "out", "w") as file:
        ok(env.run("echo", "text", stdout=file))
        result = env.run("echo", "text", stdout=full)
    assert result.returncode == 125 and "cannot write the command's output" in result.stderr
