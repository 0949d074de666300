"""Tests that need Podman, which only scripts/test-engines runs. Most start a service with a config of their own."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest
from support import images
from support.env import SECRET, ok, put, wait_for

from sandbox import Policy, Sandbox
from sandbox.backends.sockets import _answers

COMMAND, CONFIG = shlex.split(os.environ["TEST_PODMAN"]), Path(os.environ["CONTAINERS_CONF"]).read_text()
ENVIRON = dict(os.environ)
BASE = images.BASES["SANDBOX_WORKSPACE_BASE"]


def serve(env, setting="", mounts=""):
    config = put(env.root / "containers.conf", CONFIG.replace("[containers]", f"[containers]\n{setting}"))
    (path := env.root / "run/podman/podman.sock").parent.mkdir(parents=True)
    argv = [*COMMAND, "--default-mounts-file", put(env.root / "mounts.conf", mounts), "system", "service"]
    environ = ENVIRON | {"CONTAINERS_CONF": str(config), "ftp_proxy": SECRET, "SERVICE_TOKEN": SECRET}
    service = subprocess.Popen([*argv, "--time", "0", f"unix://{path}"], env=environ)
    env.cleanup.enter_context(service)
    env.cleanup.callback(service.terminate)
    wait_for(lambda: _answers(str(path)))
    del env.environ["DOCKER_HOST"]
    env.environ["CONTAINER_HOST"], env.flags = f"unix://{path}", ["--image", BASE]
    return path


def test_a_command_runs_in_an_image_with_a_short_name(env):
    serve(env)
    assert ok(env.run("echo", "ran")) == "ran\n"


def test_nothing_of_the_services_environment_or_default_secrets_gets_in(env):
    serve(env, mounts=f"{put(env.root / 'keys/key', SECRET).parent}:/run/secrets\n")
    output = env.attempt("env; cat /run/secrets/*; touch /run/a /dev/shm/a && echo wrote; ls /dev/shm")
    assert SECRET not in output and "wrote" not in output and output.endswith("\na\n")


@pytest.mark.parametrize(
    ("setting", "mounts", "refusal"),
    [
        ('volumes = ["{keys}:/keys:ro"]', "", "a mount at /keys"),
        ('volumes = ["{keys}:{home}/.ssh"]', "", "a mount at {home}/.ssh"),
        ("", "{keys}:/keys\n", "a mount at /keys"),
        ('devices = ["/dev/zero:/dev/disk"]', "", "/dev/disk"),
    ],
)
def test_what_podmans_config_adds_is_refused(env, setting, mounts, refusal):
    names = {"keys": put(env.root / "keys/key", SECRET).parent, "home": env.home}
    serve(env, setting.format(**names), mounts.format(**names))
    result = env.run("touch", "ran")
    assert result.returncode == 125 and f"adds {refusal.format(**names)}" in result.stderr
    assert not (env.work / "ran").exists()


def test_a_files_name_cannot_change_its_mount(env):
    serve(env)
    name = "key,target=/moved/key"
    put(env.work / name, SECRET), put(env.work / "a,b:c/key", SECRET), put(env.work / "open", "plain")
    output = env.attempt(f"cat {name} a,b:c/key open", ["--hide", name, "--hide", "a,b:c"])
    assert "plain" in output and SECRET not in output


def test_a_background_process_can_write_after_its_command_has_ended(env):
    later = "until [ -e go ]; do sleep 0.1; done; head -c 200000 /dev/zero && echo >&2 && touch wrote"
    with Sandbox(Policy(image=BASE), env.work) as box:
        assert box.run(["sh", "-c", f"({later}) & cat"], input=b"\nin").stdout == b"\nin"
        put(env.work / "go", "")
        wait_for((env.work / "wrote").exists)


def test_the_socket_and_the_seccomp_profile_are_out_of_reach(env):
    path = serve(env)
    (env.home / ".local").mkdir()
    script = f"""test -S {path} && echo socket; grep -q SCMP /.sandbox/seccomp.json && echo found
        for top in /.sandbox {env.state}/live/$SANDBOX_RUN; do chmod +w $top/seccomp.json && echo changed; done"""
    output = env.attempt(script, ["--read", env.root / "run", "--write", env.home / ".local"])
    assert "found" in output and "socket" not in output and "changed" not in output
