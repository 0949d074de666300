"""The Docker backend, on a real engine."""

import json
import os
import socket
import subprocess
import uuid
from itertools import count, repeat
from unittest.mock import Mock

import docker
import pytest
from support import images
from support.env import COMMAND, SECRET, Terminal, alive, ok, put, wait_for
from support.origins import Origin, network_events

os.environ["TESTCONTAINERS_RYUK_DISABLED"] = "true"
from testcontainers.core.container import DockerContainer

from sandbox import Policy, Sandbox, SandboxError
from sandbox.backends import guest_files, mountpoints
from sandbox.backends.docker import instance
from sandbox.backends.docker.engine import Engine
from sandbox.backends.docker.exec import Container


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


def test_each_container_has_only_the_rights_that_it_needs(env):
    granted = put(env.root / "granted/file", "").parent
    policy = Policy(
        backend="docker",
        network={"allow": ["origin.test"]},
        filesystem={"read": [str(granted)]},
        limits={"memory": "1G"},
    )
    with Sandbox(policy) as box:
        by_user = {container.attrs["Config"]["User"]: container.attrs for container in containers(box.id)}
        assert box.run(["sh", "-c", "kill -0 $$ && ! kill -0 1"]).exit_code == 0
    sandbox, proxy, helper = (by_user[user]["HostConfig"] for user in ("65533:65533", "65534:65534", "0:0"))
    assert [config["CapAdd"] for config in (sandbox, proxy, helper)] == [None, None, ["NET_ADMIN", "NET_RAW"]]
    for config in (sandbox, proxy, helper):
        assert (config["CapDrop"], config["ReadonlyRootfs"], config["AutoRemove"]) == (["ALL"], True, True)
        assert config["LogConfig"]["Type"] == "none" and "no-new-privileges" in config["SecurityOpt"]
    assert by_user["65533:65533"]["Config"]["Healthcheck"] == {"Test": ["NONE"]}
    assert (sandbox["NetworkMode"], sandbox["MemorySwap"]) == ("none", 1 << 30)
    [bind] = [mount for mount in sandbox["Mounts"] if mount["Target"] == str(granted)]
    assert bind["ReadOnly"] and bind["BindOptions"] == {"NonRecursive": True}


def test_a_container_hides_files_and_folders(env):
    for name in ("vault/key", "key.pem"):
        put(env.work / name, SECRET)
    put(env.work / "open", "plain")
    output = env.attempt("cat vault/key key.pem open", ["--hide", "vault", "--hide", "key.pem"])
    assert "plain" in output and SECRET not in output


def test_a_file_that_the_engine_would_hide_under_another_name_is_refused(env):
    put(env.work / os.fsdecode(b".env.\xff"), SECRET)
    with pytest.raises(SandboxError, match="not UTF-8"):
        Sandbox(Policy(backend="docker")).close()


def test_a_container_is_stopped_when_the_host_replaces_a_protected_file(env):
    protected = put(env.work / ".envrc", "")
    process = env.start("echo up; read go")
    os.replace(put(env.root / "draft", ""), protected)
    assert process.wait(20) == 125 and "Docker cannot guard it again" in process.stderr.read()


def test_nothing_runs_in_a_container_that_was_given_a_route(env, monkeypatch):
    create = Engine.create

    def create_on_a_bridge(engine, run, config, host_config):
        return create(
            engine, run, config | {"NetworkDisabled": False}, host_config | {"NetworkMode": "bridge"}
        )

    monkeypatch.setattr(Engine, "create", create_on_a_bridge)
    with pytest.raises(SandboxError, match="a route to a network"):
        Sandbox(Policy(backend="docker")).close()


@pytest.mark.parametrize("check", ["check_mount_targets", "verify"])
def test_a_containers_mount_points_are_checked(env, monkeypatch, check):
    monkeypatch.setattr(instance, "is_in_sandbox", lambda *_: True)
    monkeypatch.setattr(mountpoints, check, Mock(side_effect=SandboxError("the check failed")))
    with pytest.raises(SandboxError, match="the check failed"):
        Sandbox(Policy(backend="docker")).close()


def test_a_pid_from_another_pid_namespace_is_not_taken_for_the_container(env):
    with Sandbox(Policy(backend="docker")) as box:
        box.spawn(["sleep", marker := f"300.{uuid.uuid4().int % 10**9}"])
        pid, other = wait_for(lambda: alive(marker))[0].pid, guest_files.run_folder("other")
        other.mkdir()
        assert instance.is_in_sandbox(pid, box.id)
        assert not instance.is_in_sandbox(pid, other.name) and not instance.is_in_sandbox(os.getpid(), box.id)


def test_a_listing_of_processes_counts_only_if_nothing_forked_meanwhile(monkeypatch):
    def is_empty(last_pids, listings):
        monkeypatch.setattr(instance, "_last_pid", last_pids.__next__)
        monkeypatch.setattr(instance, "os", Mock(listdir=lambda _: next(listings)))
        return instance._has_only_own_processes(1)

    own = ["1", "2", "self"]
    assert is_empty(repeat(9), repeat(own))
    assert not is_empty(count(), repeat(own))
    assert not is_empty(repeat(9), iter([own, [*own, "9"]]))


def test_a_kill_finds_processes_by_session_and_by_marker_or_else_ends_the_whole_container(env, monkeypatch):
    markers = [f"300.{uuid.uuid4().int % 10**9}" for _ in range(3)]

    def kill(script, *markers):
        process = box.spawn(["sh", "-c", f"exec >/dev/null 2>&1; {script} & wait"])
        wait_for(lambda: all(map(alive, markers)))
        process.kill()
        wait_for(lambda: not any(map(alive, markers)), 10)

    with Sandbox(Policy(backend="docker")) as box:
        kill(f"setsid sleep {markers[0]} & env -i sleep {markers[1]}", *markers[:2])
        assert box.run(["true"]).exit_code == 0
        monkeypatch.setattr(Container, "succeeds", lambda *_: False)
        kill(f"sleep {markers[2]}", markers[2])


def test_nothing_is_left_after_an_end_or_a_kill(env):
    client = docker.from_env()
    others = set(client.volumes.list()), set(client.networks.list())
    for kill in (False, True):
        process = env.start("echo; read _", ["--allow", "example.com"])
        run = env.events()[0]["run"]
        assert len(containers(run)) == 3
        if kill:
            for container in containers(run):
                env.cleanup.callback(
                    subprocess.run, ["docker", "rm", "-f", container.id], capture_output=True
                )
                if container.attrs["Config"]["User"] == "65533:65533":
                    container.pause()  # It cannot exit by itself, so the watchdog must remove it.
            env.launcher().kill()
        else:
            process.communicate("\n")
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
    monkeypatch.setattr(instance, "is_in_sandbox", lambda *_: False)
    origin = Origin(env)
    with Sandbox(Policy(backend="docker")) as box:
        assert len(containers(box.id)) == 3
        assert box.run(["curl", "-s", origin.url]).blocked[0].host == origin.name


def test_only_root_can_do_without_the_proxys_image(env):
    origin, env.environ["SANDBOX_PROXY_BASE"] = Origin(env), "Not an image"
    result = env.run("curl", "-s", origin.url, flags=origin.flags)
    if os.getuid() == 0:
        assert result.stdout == "hello" and "the proxy ran on the host" in result.stderr
    else:
        assert (result.returncode, origin.connections) == (125, 0) and "image" in result.stderr


def test_a_terminal_keeps_a_redirected_stream_apart(env):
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
    ok(env.cli("trust", "~/.local/bin/bwrap"))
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
