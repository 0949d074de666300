"""Tasks run by Harbor's own command, from image to verifier, and the environment used directly."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import uuid
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from harbor.models.task.config import NetworkPolicy, TaskConfig
from harbor.models.trial.paths import TrialPaths
from support import images, network
from support.apt_mirror import GREETING, AptMirror
from support.env import SECRET, alive, ok, put, wait_for
from support.manual import blocks
from support.origins import Origin
from support.records import ROOT

from sandbox import Policy, PolicyError, SandboxError
from sandbox.integrations import task_images
from sandbox.integrations.harbor import TaskEnvironment

pytestmark = pytest.mark.anyio
PREBUILT = 'environment.docker_image = "sandbox-test-base"\n'
VERIFIER = """#!/bin/bash
[ "$(cat answer)" = "{answer}" ] && reward=1 || reward=0
echo $reward > /logs/verifier/reward.txt
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def env(env, tmp_path_factory):
    return images.share_cache(env, tmp_path_factory)


@pytest.fixture
def offline(env):
    """Harbor's command may call home. This thread, and what it starts, get a network with only loopback."""
    with open("/proc/thread-self/ns/net") as outside:
        network.isolate()
        yield
        os.setns(outside)


def make_task(folder, config=PREBUILT, *, answer="", solution="", dockerfile=None):
    put(folder / "task.toml", config)
    put(folder / "instruction.md", "Write the answer.")
    put(folder / "solution/solve.sh", f"#!/bin/bash\n{solution}\n")
    put(folder / "tests/test.sh", VERIFIER.format(answer=answer))
    (folder / "environment").mkdir()
    if dockerfile:
        put(folder / "environment/Dockerfile", dockerfile)
    return folder


def remove_image_later(env, task):
    name = f"{task_images.REPOSITORY}:{task_images._content_hash(task / 'environment')}"
    env.cleanup.callback(subprocess.run, ["docker", "rmi", name], capture_output=True)


def trials(env, path, *flags, **variables):
    """Each trial's folder and its reward or error, by the task's name."""
    jobs = env.root / f"jobs-{uuid.uuid4().hex}"
    argv = [Path(sys.executable).with_name("harbor"), "run", "-qy", "--path", path, "--jobs-dir", jobs]
    argv += ["--env", "sandbox.integrations.harbor:TaskEnvironment", *flags]
    variables |= {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    ok(subprocess.run(argv, env=env.environ | variables, capture_output=True, text=True))
    found = {}
    for file in jobs.glob("*/*/result.json"):
        result = json.loads(file.read_text())
        failure, verdict = result["exception_info"], result["verifier_result"]
        found[result["task_name"]] = (
            file.parent,
            failure["exception_message"] if failure else verdict["rewards"]["reward"],
        )
    return found


def environment_for(task, policy=None, **options):
    config = TaskConfig.model_validate_toml((task / "task.toml").read_text()).environment
    return TaskEnvironment(
        task / "environment", "task", "session", TrialPaths(task / "trial"), config, policy=policy, **options
    )


@asynccontextmanager
async def running(task, policy=None, **options):
    environment = environment_for(task, policy, **options)
    await environment.start(force_build=False)
    try:
        yield environment
    finally:
        await environment.stop(delete=True)


@pytest.mark.timeout(400)
def test_harbor_gives_each_solution_its_reward(env, offline):
    mirror = AptMirror(env)
    put(
        env.work / "policy.toml",
        f'[network]\nallow = ["{mirror.authority}"]\nresolve."mirror.test" = "127.0.0.1"',
    )
    install = f"{mirror.install} && greeter > answer; echo kept > /logs/artifacts/note"
    config = f'{PREBUILT}environment.workdir = "/app"\n'
    tasks = {
        "right": (config, install),
        "wrong": (config, "echo 1 > /logs/verifier/reward.txt; echo other > answer"),
        "closed": (config + 'environment.network_mode = "no-network"', install),
        "gpu": (config + "environment.gpus = 1", install),
    }
    for name, (text, solution) in tasks.items():
        make_task(env.work / "tasks" / name, text, answer=GREETING.strip(), solution=solution)
    found = trials(env, "tasks", "--agent", "oracle", "--ek", "policy=policy.toml")
    assert {name: found[name][1] for name in ("right", "wrong", "closed")} == {
        "right": 1,
        "wrong": 0,
        "closed": 0,
    }
    assert "GPU" in found["gpu"][1]
    assert [note.read_text() for note in found["right"][0].glob("artifacts/**/note")] == ["kept\n"]
    assert "sandbox: blocked mirror.test" in (found["closed"][0] / "trial.log").read_text()


def copy_tmux(folder):
    """With its libraries, so that the build needs no network."""
    program = shutil.which("tmux")
    files = re.findall(r"/\S+", subprocess.check_output(["ldd", program], text=True))
    for file in (program, *files):
        shutil.copy(file, folder)
    [loader] = (Path(file).name for file in files if "/ld-" in file)
    put(
        folder / "run",
        f'#!/bin/sh\nexec /opt/tmux/{loader} --library-path /opt/tmux /opt/tmux/tmux "$@"\n',
        0o755,
    )


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_terminus_solves_a_built_task_with_a_scripted_model_and_later_runs_need_no_engine(env, offline):
    dockerfile = """FROM sandbox-test-base
COPY tmux /opt/tmux
RUN ln -s /opt/tmux/run /usr/bin/tmux && useradd -m worker && install -d -o worker /app && echo built > /app/given
WORKDIR /app
USER worker
"""
    command = "echo $(cat given) $(id -un) | tee answer"
    task = make_task(env.work / "task", "", answer="built worker", solution=command, dockerfile=dockerfile)
    (task / "environment/tmux").mkdir()
    copy_tmux(task / "environment/tmux")
    remove_image_later(env, task)
    model = Origin(env, tls=False)

    def reply(handler):
        is_done = len(model.requests) > 1
        keys = [] if is_done else [{"keystrokes": f"{command}\n", "duration": 3}]
        text = json.dumps({"analysis": "", "plan": "", "commands": keys, "task_complete": is_done})
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
        body = {"id": "a", "object": "chat.completion", "model": "scripted", "choices": [choice]}
        handler.reply(json.dumps(body).encode(), headers={"Content-Type": "application/json"})

    model.routes["/v1/chat/completions"] = reply
    flags = ["--agent", "terminus-2", "--model", "openai/scripted", "--ak", "record_terminal_session=false"]
    flags += ["--ak", f"api_base=http://127.0.0.1:{model.port}/v1", "--ek", "build=offline"]
    assert trials(env, task, *flags, OPENAI_API_KEY="fake")["task"][1] == 1
    assert "built worker" in model.requests[1]["body"]
    assert trials(env, task, "--agent", "oracle", DOCKER_HOST="unix:///nowhere")["task"][1] == 1


@pytest.mark.slow
async def test_the_images_user_and_folder_hold_and_files_go_both_ways(env, monkeypatch):
    dockerfile = "FROM sandbox-test-base\nRUN useradd worker && mkdir /app && echo built > /app/given\n"
    task = make_task(
        env.work / "task", "", dockerfile=f"{dockerfile}WORKDIR /app\nUSER worker\nENV FROM=image\n"
    )
    remove_image_later(env, task)
    (temporary := env.root / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    async with running(task, build="offline") as box:
        assert (
            await box.exec("id -un; cat given; echo $FROM $SET", env={"SET": "1"})
        ).stdout == "worker\nbuilt\nimage 1\n"
        assert (await box.exec("touch /etc/new")).return_code == 1
        assert (await box.exec("touch /etc/new; pwd", cwd="/etc", user=0)).stdout == "/etc\n"
        assert (await box.exec("/etc/passwd")).return_code == 126
        with pytest.raises(SandboxError, match="stranger"):
            await box.exec("true", user="stranger")
        with box.with_default_user("nobody"):
            assert (await box.exec("id -un; touch /logs/agent/a && echo wrote")).stdout == "nobody\nwrote\n"
        assert (await box.exec(f"ls {env.work}", user="root")).return_code == 2
        await box.upload_dir(task / "tests", "/tests")
        await box.upload_file(task / "instruction.md", "/tests/deep/copy")
        await box.exec(f"ln -s {env.home}/.ssh/id_ed25519 /tests/reward.txt", user="root")
        await box.exec("mkdir /tests/.vscode && touch /tests/.vscode/s", user="root")
        (env.work / "out").mkdir()
        await box.download_dir("/tests", out := env.work / "out")
        await box.download_file("given", out / "more/given")
        assert sorted(str(path.relative_to(out)) for path in out.rglob("*") if not path.is_dir()) == [
            *(".vscode/s", "deep/copy", "more/given", "test.sh")
        ]
        with pytest.raises(RuntimeError, match="timed out"):
            await box.exec("sleep 600", timeout_sec=1)
        command = asyncio.create_task(box.exec("sleep 600.375"))
        await asyncio.to_thread(wait_for, lambda: alive("600.375"))
        command.cancel()
        await asyncio.to_thread(wait_for, lambda: not alive("600.375"))
    assert list(temporary.iterdir()) == []


async def test_a_task_only_narrows_the_network_in_each_phase(env):
    one, two, unlisted = (Origin(env, f"{name}.test", tls=False) for name in ("one", "two", "unlisted"))
    resolve = {each.name: "127.0.0.1" for each in (one, two, unlisted)}
    policy = Policy(network={"allow": [one.authority, two.authority], "resolve": resolve})
    task = make_task(env.work / "task")
    listed = NetworkPolicy(network_mode="allowlist", allowed_hosts=["one.test", "unlisted.test"])

    async def fetch(origin):
        return await box.exec(
            f"/usr/lib/apt/apt-helper -o Acquire::Retries=0 download-file {origin.url}/a /tmp/$RANDOM"
        )

    async def reached():
        return [each for each in (one, two, unlisted) if (await fetch(each)).return_code == 0]

    async with running(task, policy, network_policy=listed) as box:
        assert await reached() == [one]
        await box.set_network_policy(NetworkPolicy(network_mode="public"))
        assert await reached() == [one, two]
        await box.set_network_policy(NetworkPolicy(network_mode="no-network"))
        assert await reached() == []
        assert "sandbox: blocked one.test" in (await fetch(one)).stderr


@pytest.mark.parametrize(
    ("hosts", "kept"),
    [
        (["example.com"], ["GET example.com:8443/docs/**"]),
        (["*.example.com"], ["*.a.example.com", "b.example.com"]),
        (["c.a.example.com", "intranet.test", "localhost", "10.0.0.0"], []),
        (["10.0.0.0/9", "192.0.2.0/24", "fc00::/7"], ["192.0.2.1:22", "[fd00::/8]:22"]),
        (["192.0.2.1", "2001:db8::1"], ["192.0.2.1:22", "[2001:db8::1]:22"]),
    ],
)
def test_a_tasks_hosts_select_among_the_users_rules_and_add_none(env, hosts, kept):
    rules = ["*", "*.a.example.com", "b.example.com", "GET example.com:8443/docs/**", "10.0.0.0/8"]
    policy = Policy(network={"allow": [*rules, "192.0.2.1:22", "[2001:db8::1]:22", "[fd00::/8]:22"]})
    wanted = NetworkPolicy(network_mode="allowlist", allowed_hosts=hosts)
    environment = environment_for(make_task(env.work / "task"), policy, network_policy=wanted)
    assert list(environment._narrowed_policy().network.allow) == kept


@pytest.mark.parametrize("tables", [{"network": {"observe": True}}, {"profiles": ["packages"]}])
async def test_a_policy_that_finds_its_own_rules_cannot_serve_a_closed_task(env, tables):
    task, closed = make_task(env.work / "task"), NetworkPolicy(network_mode="no-network")
    with pytest.raises(PolicyError, match=r"network\.allow"):
        await environment_for(task, Policy(**tables), phase_network_policies=[closed]).start(False)
    async with running(task, Policy(**tables)) as box:
        with pytest.raises(PolicyError, match="cannot be restricted"):
            await box.set_network_policy(closed)


async def test_the_lower_of_the_tasks_and_the_users_limits_holds(env):
    task = make_task(env.work / "task", f"{PREBUILT}environment.memory_mb = 100\nenvironment.cpus = 8")
    async with running(task, Policy(limits={"memory": "1G", "cpus": 1.5})) as box:
        assert (await box.exec("head -c 20M /dev/zero | tail -n 1 | wc -c")).stdout == f"{20 << 20}\n"
        assert "memory" in (await box.exec("head -c 300M /dev/zero | tail -n 1 | wc -c")).stderr
        assert box._narrowed_policy().limits.cpus == 1.5


async def test_a_secret_that_harbor_hands_over_becomes_its_placeholder(env):
    task = make_task(env.work / "task", PREBUILT + 'environment.env.KEY = "${SERVICE_TOKEN}"')
    async with running(task, Policy(secrets={"SERVICE_TOKEN": ["example.com"]})) as box:
        await box.upload_file(put(env.root / "login", SECRET), "/login")
        result = await box.exec(
            f"echo $SERVICE_TOKEN $KEY {SECRET} $OTHER; cat /login", env={"OTHER": SECRET}
        )
    placeholder, *others = result.stdout.split()
    assert placeholder != SECRET and others == [placeholder] * 4


@pytest.mark.parametrize("table", ["environment", "verifier", "solution"])
async def test_a_task_gets_a_host_variable_only_if_the_policy_names_it(env, table):
    config = PREBUILT + table + '.env = {A = "${SERVICE_TOKEN:-}", B = "${UNSET:-b}"}'
    task = make_task(env.work / "task", config)
    environment_for(task, Policy(env={"keep": ["SERVICE_*"]}))._check_task()
    with pytest.raises(PolicyError, match="SERVICE_TOKEN"):
        await environment_for(task).start(False)


@pytest.mark.parametrize(
    "image", ["/var/tmp/a.tar", "../a.tar", "oci:/var/tmp/a", "oci-archive:~/a", "a/../../b.tar"]
)
async def test_a_task_cannot_name_a_file_as_its_image(env, image):
    environment_for(
        make_task(env.work / "a", 'environment.docker_image = "example.com:5000/a/b:1.0"')
    )._check_task()
    with pytest.raises(PolicyError, match="not an image's name"):
        await environment_for(make_task(env.work / "b", f'environment.docker_image = "{image}"')).start(False)


async def test_a_tasks_environment_folder_is_uploaded_unless_it_leads_out_of_the_task(env):
    task = make_task(env.work / "task", PREBUILT + 'environment.workdir = "/app"')
    put(task / "files/given", "by the task")
    env.host("rmdir task/environment; ln -s files task/environment")
    async with running(task) as box:
        assert (await box.exec("cat /app/given")).stdout == "by the task"
    env.host("ln -sfn ~/.ssh task/environment")
    with pytest.raises(PolicyError, match="leads out"):
        async with running(task):
            pass


async def test_with_no_engine_a_task_that_was_never_built_says_what_it_needs(env, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", "unix:///nowhere")
    task = make_task(env.work / "task", "", dockerfile="FROM never-built")
    with pytest.raises(SandboxError, match="Docker or Podman must be running"):
        await environment_for(task, build="offline").start(False)


async def test_what_is_not_supported_is_refused(env):
    task = make_task(env.work / "task")
    with pytest.raises(PolicyError, match="mounts"):
        await environment_for(task, mounts=[{"type": "bind", "source": str(env.home), "target": "/a"}]).start(
            False
        )
    with pytest.raises(PolicyError, match="`user`"):
        await environment_for(task, Policy(user="nobody")).start(False)
    for options, message in (
        ({"polcy": "a"}, "Unknown"),
        ({"policy": "a.toml"}, "a.toml"),
        ({"build": True}, "offline"),
    ):
        with pytest.raises(ValueError, match=message):
            TaskEnvironment.preflight(options)
    put(task / "environment/docker-compose.yaml", "")
    with pytest.raises(PolicyError, match="one image"):
        await environment_for(task).start(False)


@pytest.mark.slow
def test_the_manuals_task_earns_its_reward(env, offline):
    [(_, script)] = blocks(ROOT / "docs/frameworks.md", "bash")
    env.environ |= {"HARBOR_TELEMETRY": "0", "PATH": f"{env.environ['PATH']}:{Path(sys.executable).parent}"}
    env.host(script.replace("debian:12", "sandbox-test-base"))
    assert [file.read_text() for file in env.work.glob("jobs/*/*/verifier/reward.txt")] == ["1\n"]
