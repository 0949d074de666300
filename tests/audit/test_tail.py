import json
import subprocess

import pytest
from support.env import COMMAND
from support.records import Run, open_run


def start_following(env, *args):
    argv = [COMMAND, "logs", *args, "--follow", "--format", "json"]
    process = env.cleanup.enter_context(subprocess.Popen(argv, env=env.environ, stdout=subprocess.PIPE))
    env.cleanup.callback(process.kill)
    return process, (json.loads(line)["type"] for line in process.stdout)


@pytest.mark.parametrize("killed", [False, True])
def test_following_a_run_ends_with_it(env, killed):
    launcher, run = open_run(env, events=1)
    process, types = start_following(env, run)
    assert [next(types), next(types)] == ["start", "network"]
    launcher.kill() if killed else launcher.stdin.close()
    assert list(types) == ([] if killed else ["end"])
    assert process.wait() == 0


def test_following_all_runs_includes_new_ones(env):
    Run().refuse("a.test").end()
    _, types = start_following(env, "--type", "network,guard")
    assert next(types) == "network"
    Run().write("guard", path="a", action="new")
    assert next(types) == "guard"
