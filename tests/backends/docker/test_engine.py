"""Engines that must be refused. The API client is a mock, and the socket is the test's own."""

import socket
from unittest.mock import Mock

import docker
import pytest
from support.env import put

from sandbox import Policy, SandboxError
from sandbox.backends.docker.backend import Docker
from sandbox.backends.docker.engine import Engine, docker_errors
from sandbox.filesystem.plan import build_mount_plan
from sandbox.util.errors import UnavailableError


@pytest.fixture
def api(monkeypatch):
    api = Mock()
    api.info.return_value = {"SecurityOptions": ["name=seccomp,profile=default"]}
    monkeypatch.setattr(docker, "APIClient", lambda *_, **__: api)
    return api


def listen(env, folder):
    listener = env.cleanup.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(path := f"{folder}/docker.sock")
    listener.listen()
    return path


def test_a_docker_socket_that_a_sandbox_could_have_made_is_refused(env, api):
    mount_plan = build_mount_plan(Policy().filesystem, env.work, env.environ)
    Docker(mount_plan, {"DOCKER_HOST": f"unix://{listen(env, env.root)}"})
    with pytest.raises(UnavailableError, match="a sandbox could have made it"):
        Docker(mount_plan, {"DOCKER_HOST": f"unix://{listen(env, env.work)}"})
    put(env.work / "config.json", '{"currentContext": "planted"}')
    with pytest.raises(UnavailableError, match="a sandbox could have written it"):
        Docker(mount_plan, {"DOCKER_CONFIG": str(env.work)})


def test_podman_is_recognised_and_an_old_one_is_refused(env, api):
    path = listen(env, env.root)
    assert not Engine(path).is_podman
    api.info.return_value |= {"BuildahVersion": "1.28.2", "ServerVersion": "4.3.1", "Rootless": True}
    assert Engine(path).is_podman and Engine(path).rootless
    api.info.return_value["ServerVersion"] = "3.4.4"
    with pytest.raises(UnavailableError, match="too old"):
        Engine(path)


def test_an_engines_error_is_one_short_line():
    with pytest.raises(SandboxError) as raised, docker_errors("start"):
        raise docker.errors.APIError("", explanation="opening " + "{a profile}\n" * 999 + "name too long\n")
    message = str(raised.value)
    assert len(message) < 240 and "\n" not in message
    assert message.startswith("the engine could not start: opening") and message.endswith("name too long")


def test_an_engine_without_seccomp_is_refused(env, api):
    Engine(path := listen(env, env.root))
    api.info.return_value = {"SecurityOptions": ["name=apparmor"]}
    with pytest.raises(UnavailableError, match="no seccomp"):
        Engine(path)


def test_a_limit_that_the_engine_discards_is_an_error(env, api):
    engine = Engine(listen(env, env.root))
    api.create_container_from_config.return_value = {"Id": "id", "Warnings": ["IPv4 forwarding is disabled."]}
    assert engine.create("run", {}, {}) == "id"
    api.create_container_from_config.return_value = {"Id": "id", "Warnings": ["PIDs limit discarded."]}
    with pytest.raises(SandboxError, match="cannot enforce a setting"):
        engine.create("run", {}, {})


def test_a_credential_helper_is_not_taken_from_a_tainted_folder(env):
    put(env.home / ".docker/config.json", '{"credsStore": "fake"}')
    script = f"#!/bin/sh\necho $PATH > {env.root}/ran; echo {{}}"
    helper = put(env.work / "bin/docker-credential-fake", script, 0o755)
    # With a malformed base, the engine refuses the build without asking a registry.
    env.environ |= {"PATH": f"{helper.parent}:{env.environ['PATH']}", "SANDBOX_WORKSPACE_BASE": "NOT//VALID"}
    assert f"sandbox trust {helper}" in env.run("true", flags=["--backend", "docker"]).stderr
    assert not (env.root / "ran").exists()
    put(env.home / ".local/bin/docker-credential-fake", script.replace("/ran", "/mine"), 0o755)
    assert "could not build" in env.run("true", flags=["--backend", "docker"]).stderr.replace(
        "cannot", "could not"
    )
    assert str(env.work) not in (env.root / "mine").read_text() and not (env.root / "ran").exists()
