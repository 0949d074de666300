"""Inspect's own checks for a provider, and an evaluation from end to end."""

import os
import subprocess
import sys
from contextlib import closing
from functools import partial

import anyio
import pytest
from inspect_ai.util import OutputLimitExceededError, SandboxEnvironmentLimits, SandboxUserUnsupportedError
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


def test_no_call_runs_as_the_wrong_user_and_closing_removes_the_workspace(env):
    async def use(provider):
        for call in (
            partial(provider.write_file, "file", "text"),
            partial(provider.read_file, "file"),
            partial(provider.exec, ["true"]),
        ):
            await call(user=str(os.getuid()))
            with pytest.raises(SandboxUserUnsupportedError):
                await call(user="someone-else")

    with closing(Provider()) as provider:
        anyio.run(use, provider)
        assert os.listdir(provider._workspace) == ["file"]
    assert not os.path.exists(provider._workspace)


def test_output_over_inspects_limit_is_an_error(env, monkeypatch):
    monkeypatch.setattr(SandboxEnvironmentLimits, "MAX_EXEC_OUTPUT_SIZE", 1000)
    with closing(Provider()) as provider:
        assert len(anyio.run(provider.exec, ["head", "-c1000", "/dev/zero"]).stdout) == 1000
        with pytest.raises(OutputLimitExceededError):
            anyio.run(provider.exec, ["head", "-c1001", "/dev/zero"])
