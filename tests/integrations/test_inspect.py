"""Inspect's own checks for a provider, and an evaluation from end to end."""

import json
import os
import subprocess
import sys
from contextlib import closing
from functools import partial

import anyio
import pytest
from inspect_ai.util import OutputLimitExceededError, SandboxEnvironmentLimits, SandboxUserUnsupportedError
from inspect_ai.util._sandbox import self_check
from support import images
from support.env import SECRET, put
from support.network import isolate

from sandbox import PolicyError
from sandbox.integrations.inspect import Provider, SampleConfig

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

WITH_IMAGES = """import json, sys
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, accuracy, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import SandboxEnvironmentSpec, sandbox
from sandbox.integrations.inspect import SampleConfig

def script(messages, *_):
    output = ModelOutput.for_tool_call("mockllm/model", "bash", {"command": "id -un; cat /answer; echo mine > ~/work"})
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mockllm/model", messages[-1].text)
    output.usage = ModelUsage()  # Otherwise Inspect would download a tokenizer.
    return output

@scorer(metrics=[accuracy()])
def check():
    async def score(state, target):
        on_host = (await sandbox().exec(["test", "-e", "/usr/bin/gcc"])).success
        work = await sandbox().read_file("/home/ann/work")
        return Score(value=1, answer=f"{state.output.completion} {work} {on_host}")
    return score

setup = "useradd -m ann && echo right > /answer && chmod 600 /answer"
own = SandboxEnvironmentSpec("sandbox", SampleConfig(policy="no-image.toml", image=sys.argv[1]))
samples = [Sample("x", setup=setup), Sample("y", setup=setup, sandbox=own)]
steps = [use_tools(bash(user="ann")), generate()]
task = Task(samples, solver=steps, scorer=check(), sandbox=("sandbox", "policy.toml"))
[log] = eval(task, model=get_model("mockllm/model", custom_outputs=script), display="none")
assert log.status == "success", log.error.message
samples = read_eval_log(log.location).samples
assert samples[1].sandbox == own
print(json.dumps([sample.scores["check"].answer for sample in samples]))"""


@pytest.fixture
def image_env(backend_env, tmp_path_factory):
    env = images.use_debian(backend_env, tmp_path_factory)
    settings = "".join(f'{key} = "{value}"\n' for key, value in env.settings.items())
    put(env.work / "policy.toml", f"{settings}filesystem.writable_root = true")
    return env


@pytest.mark.not_on("seatbelt")
@pytest.mark.parametrize(
    "check",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in NEED_A_SECOND_USER))
        for name in sorted(self_check.__all__)
    ],
)
def test_inspects_own_check_with_an_image(image_env, check):
    if check.endswith(("_not_allowed", "_without_permissions")):  # No mode stops root.
        image_env.host("sed -i '1i user = \"games\"' policy.toml")
    with closing(Provider("policy.toml")) as provider:
        assert anyio.run(getattr(self_check, check), provider) is None


@pytest.mark.not_on("seatbelt")
@pytest.mark.slow_on("docker", "gvisor")
def test_a_models_tool_runs_as_another_user_in_each_samples_image(image_env):
    put(image_env.work / "no-image.toml", f'backend = "{image_env.backend}"\nfilesystem.writable_root = true')
    done = subprocess.run(
        [sys.executable, "-c", WITH_IMAGES, image_env.settings["image"]],
        env=image_env.environ,
        preexec_fn=isolate,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-2000:]
    first, second = json.loads(done.stdout)
    assert (
        first == second
        and "ann\n" in first
        and "Permission denied" in first
        and first.endswith("mine\n False")
    )


def test_a_config_of_another_kind_is_refused(env):
    with pytest.raises(PolicyError, match="SampleConfig"):
        Provider(SandboxEnvironmentLimits)
    with pytest.raises(ValueError, match="picture"):
        SampleConfig(picture="x")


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
