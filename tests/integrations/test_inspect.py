"""Inspect's own checks for a provider, and an evaluation from end to end."""

import subprocess
import sys

import anyio
import pytest
from inspect_ai.util._sandbox import self_check
from support.env import SECRET, put

from sandbox.integrations.inspect import Provider

# Each of these adds a user, which takes root with its capabilities and a writable /etc.
NEED_A_SECOND_USER = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}
EVALUATION = """from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def look():
    async def solve(state, generate):
        print((await sandbox().exec(["sh", "-c", "cat given ~/.ssh/*; echo $SERVICE_TOKEN $SET"])).stdout)
        return state
    return solve

task = Task([Sample("x", files={"given": "a sample's file "})], solver=look(), sandbox=("sandbox", "policy.toml"))
print(eval(task, model="mockllm/model", display="none")[0].status)"""


@pytest.mark.parametrize("check", sorted(set(self_check.__all__) - NEED_A_SECOND_USER))
def test_inspects_own_check(env, check):
    provider = Provider()
    env.cleanup.callback(provider.close)
    assert anyio.run(getattr(self_check, check), provider) is None


def test_an_evaluation_finds_the_provider_by_name(env):
    put(env.work / "policy.toml", 'env.set.SET = "by the policy"')
    done = subprocess.run([sys.executable, "-c", EVALUATION], env=env.environ, capture_output=True, text=True)
    assert done.stdout.split("\n\n") == ["a sample's file by the policy", "success\n"], done.stderr
    assert SECRET not in done.stdout
