"""What only the Docker backend has to hold."""

import json
import os
import socket
import subprocess
import uuid

import docker
import pytest
from support import images
from support.env import ok, put, wait_for
from support.origins import Origin, network_events

os.environ["TESTCONTAINERS_RYUK_DISABLED"] = "true"
from testcontainers.core.container import DockerContainer

from sandbox import Policy, Sandbox
from sandbox.backends.docker import instance
from sandbox.backends.docker.seccomp_profile import all_but


@pytest.fixture
def env(env):
    images.built("workspace"), images.built("proxy")
    env.flags = ["--backend", "docker"]
    return env


def containers(run):
    return docker.from_env().containers.list(
        all=True, filters={"label": f"sandbox.run={run}"}, ignore_removed=True
    )


def test_the_container_has_only_loopback_and_cannot_reach_a_neighbour(env):
    server = DockerContainer(images.built("workspace")).with_command("python3 -m http.server 8000")
    address = (
        env.cleanup.enter_context(server).get_docker_client().bridge_ip(server.get_wrapped_container().id)
    )
    wait_for(lambda: server.exec(f"curl -s {address}:8000").exit_code == 0)
    script = f"ls /sys/class/net; curl -sm5 --noproxy '*' {address}:8000; curl -sm5 {address}:8000"
    output = env.attempt(script, ["--allow", "*"])
    assert output.startswith("lo\n") and "Directory listing" not in output
    assert [event["protocol"] for event in network_events(env, verdict="deny", host=address)] == [
        "tcp",
        "http",
    ]
    assert "Directory listing" in env.attempt(script, ["--allow", f"{address}:8000"])


def test_nothing_is_left_after_an_end_or_a_kill(env):
    client = docker.from_env()
    others = set(client.volumes.list()), set(client.networks.list())
    for kill in (False, True):
        process = env.start("echo; read _", ["--allow", "example.com"])
        run = env.events()[0]["run"]
        assert len(containers(run)) == 3
        process.kill() if kill else process.communicate("\n")
        wait_for(lambda run=run: not containers(run) and not list(env.state.glob("live/*")))
    assert (set(client.volumes.list()), set(client.networks.list())) == others


def test_an_image_needs_no_python_and_its_entry_point_is_not_run(env):
    tag = f"sandbox-test-{uuid.uuid4().hex}"
    recipe = f'FROM {images.BASES["SANDBOX_WORKSPACE_BASE"]}\nENTRYPOINT ["false"]\nUSER daemon\nENV OWN=kept'
    subprocess.run(
        ["docker", "build", "-qt", tag, "-"], input=recipe, text=True, check=True, capture_output=True
    )
    env.cleanup.callback(subprocess.run, ["docker", "rmi", tag], capture_output=True)
    assert env.attempt("command -v python3; echo $OWN $(id -u)", ["--image", tag]) == f"kept {os.getuid()}\n"


def test_refusals_are_recorded_where_the_namespace_is_out_of_reach(env, monkeypatch):
    """As for a user in the docker group, or with Docker in a virtual machine."""
    monkeypatch.setattr(instance, "_is_within_reach", lambda *_: False)
    origin = Origin(env)
    with Sandbox(Policy(backend="docker")) as box:
        assert len(containers(box.id)) == 3
        assert box.run(["curl", "-s", origin.url]).blocked[0].host == origin.name


def test_root_can_do_without_the_proxys_image(env):
    origin, env.environ["SANDBOX_PROXY_BASE"] = Origin(env), "Not an image"
    result = env.run("curl", "-s", origin.url, flags=origin.flags)
    assert result.stdout == "hello" and "the proxy ran on the host" in result.stderr


def test_a_terminal_keeps_a_redirected_stream_apart(env):
    from support.env import COMMAND, Terminal

    inner = "test -t 0 && test -t 1 && echo on a terminal; echo apart >&2"
    terminal = Terminal(
        env, ["/bin/sh", "-c", '"$@" 2> ../errors', "-", COMMAND, *env.exec_args("sh", "-c", inner)]
    )
    terminal.expect("on a terminal")
    assert terminal.wait() == 0 and (env.home / "errors").read_text() == "apart\n"


def test_auto_falls_back_with_a_notice_and_never_runs_unconfined(env):
    env.flags = []
    put(
        env.home / ".local/bin/bwrap",
        "#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2",
        0o755,
    )
    result = env.run("test", "-e", "/.dockerenv")
    assert result.returncode == 0 and result.stderr.startswith("sandbox: using Docker")
    assert env.events()[0]["backend"] == "docker"
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(env.root / "docker.sock"))
    env.environ["DOCKER_HOST"] = f"unix://{env.root}/docker.sock"
    result = env.run("touch", "ran")
    assert result.returncode == 125 and "uid map" in result.stderr and "is not running" in result.stderr
    assert not (env.work / "ran").exists()


def test_doctor_tries_the_guards(env):
    [found] = json.loads(ok(env.cli("doctor", "--json", "--backend", "docker")))["backends"]
    assert found["works"] and len(found["guards"]) == 7 and set(found["limits"].values()) == {None}


def test_masks_cover_every_number_but_the_given_ones():
    tests = list(all_but({0x5412, 0x541C}))
    for number in (*range(0x5400, 0x5430), 0, 0x80005412, 0xFFFFFFFF):
        assert sum(number & mask == value for mask, value in tests) == (number not in (0x5412, 0x541C))
