"""Choosing gVisor: finding runsc, what is refused, the system policy and `doctor`."""

import json
import subprocess
import sys

import pytest
from support import images
from support.env import ok, put
from support.records import cli
from support.scripted import ScriptedModel

from sandbox import Policy, PolicyError, Sandbox
from sandbox.util import paths

KERNEL = ["cat", "/proc/self/mounts"]
IS_GVISOR = "none / 9p"


def test_without_runsc_nothing_runs_and_the_message_says_how_to_get_it(env):
    result = env.run("touch", "ran", flags=["--backend", "gvisor"])
    assert result.returncode == 125 and "apt install runsc" in result.stderr
    assert not (env.work / "ran").exists()


@pytest.mark.parametrize(
    ("complaint", "message"),
    [
        ("flag provided but not defined: -directfs", "runsc is too old"),
        ("no \\033[2J luck", "did not start: no"),
    ],
)
def test_a_runsc_that_does_not_start_is_explained(env, complaint, message):
    put(env.root / "mock.c", f'#include <stdio.h>\nint main() {{ return fputs("{complaint}", stderr), 2; }}')
    env.host(f"mkdir {env.root}/bin; gcc -static {env.root}/mock.c -o {env.root}/bin/runsc")
    env.environ["PATH"] += f":{env.root}/bin"
    result = env.run("touch", "ran", flags=["--backend", "gvisor"])
    assert result.returncode == 125 and message in result.stderr and "\x1b" not in result.stderr
    assert not (env.work / "ran").exists()


def test_a_device_is_refused_and_the_plan_names_runsc(gvisor_env):
    result = gvisor_env.run("true", flags=["--write", "/dev/zero"])
    assert result.returncode == 125 and "cannot show /dev/zero" in result.stderr
    assert "--directfs=false" in ok(gvisor_env.run("true", flags=["--dry-run"]))


@pytest.fixture
def required(gvisor_env, system_policy):
    system_policy('backend = "gvisor"')
    return gvisor_env


def backends_on_record(env):
    records = (json.loads(path.read_text().partition("\n")[0]) for path in env.state.glob("runs/*.jsonl"))
    return {start["backend"] for start in records}


def test_the_system_policy_puts_the_library_on_gvisor_and_refuses_other_backends(required):
    with Sandbox(Policy(), required.work) as box:
        assert IS_GVISOR in box.run(KERNEL, text=True).stdout
    for backend in ("bubblewrap", "docker"):
        with pytest.raises(PolicyError, match="gvisor"):
            Sandbox(Policy(backend=backend), required.work)


def test_the_system_policy_keeps_an_image_from_choosing_docker(required, tmp_path_factory):
    image = images.use_debian(required, tmp_path_factory).settings["image"]
    with Sandbox(Policy(image=image), required.work) as box:
        assert box.image and IS_GVISOR in box.run(KERNEL, text=True).stdout


@pytest.mark.slow
@pytest.mark.parametrize("way", ["exec", "shell", "up", "batch", "run", "mcp"])
def test_the_system_policy_puts_each_command_on_gvisor(required, way):
    def run(*flags):
        if (
            way == "up"
        ):  # Its owner is a process of its own, which only the fixture can give the system policy.
            return cli(way, *flags, *arguments)
        start = f"from sandbox.util import paths as p; p.SYSTEM_POLICY = p.Path('{paths.SYSTEM_POLICY}'); "
        start += "import sys; from sandbox.cli import main; sys.exit(main.run(sys.argv[1:]))"
        argv = [sys.executable, "-c", start, way, *flags, *arguments]
        return subprocess.run(argv, env=required.environ, input="", capture_output=True, text=True)

    tasks = put(required.root / "tasks.jsonl", json.dumps({"id": "a", "command": ["true"]}))
    task = [*ScriptedModel(required).flags, "the task"]
    arguments = {"exec": ["true"], "up": ["dev"], "batch": [tasks], "run": task}.get(way, [])
    required.cleanup.callback(cli, "rm", "--force", "dev")
    ok(run())
    assert backends_on_record(required) == {"gvisor"}
    cli("rm", "--force", "dev")
    refused = run("--backend", "bubblewrap")
    assert refused.returncode and "system policy" in refused.stdout + refused.stderr


@pytest.mark.slow
def test_doctor_tries_gvisor_where_it_is_installed_but_chooses_it_only_if_asked(gvisor_env):
    for flags, chosen in (([], "bubblewrap"), (["--backend", "gvisor"], "gvisor")):
        report = json.loads(ok(gvisor_env.cli("doctor", "--json", *flags)))
        [gvisor] = [each for each in report["backends"] if each["backend"] == "gvisor"]
        assert report["chosen"] == chosen and gvisor["works"] and len(gvisor["guards"]) > 5
