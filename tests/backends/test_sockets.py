"""Which engine is chosen. The sockets are the test's own, and nothing is sent to them."""

import hashlib
import json
import os
import socket
from pathlib import Path

import pytest
from support.env import ok, put, sandbox_writing

from sandbox.backends import sockets
from sandbox.backends.sockets import check_answers, find_socket
from sandbox.policy.taint import Taint
from sandbox.util.errors import UnavailableError


@pytest.fixture
def environ(env, monkeypatch):
    monkeypatch.setattr(sockets, "_SYSTEM_DOCKER", f"{env.root}/system/docker.sock")
    monkeypatch.setattr(sockets, "_SYSTEM_PODMAN", f"{env.root}/system/podman.sock")
    return {"HOME": str(env.home), "XDG_RUNTIME_DIR": f"{env.root}/run", "PATH": f"{env.root}/bin"}


def bind(env, name, *, listening=True):
    (path := env.root / name).parent.mkdir(parents=True, exist_ok=True)
    server = env.cleanup.enter_context(socket.socket(socket.AF_UNIX))
    server.bind(str(path))
    if listening:
        server.listen()
    return str(path)


def context(folder, name, address):
    meta = folder / f"contexts/meta/{hashlib.sha256(name.encode()).hexdigest()}/meta.json"
    return put(meta, json.dumps({"Name": name, "Endpoints": {"docker": {"Host": address}}}))


def use(folder, name):
    return put(folder / "config.json", json.dumps({"currentContext": name}))


def test_each_way_to_choose_an_engine_overrides_the_one_before(env, environ):
    usual = bind(env, "system/docker.sock")
    assert find_socket(environ) == usual
    environ["CONTAINER_HOST"] = "unix:///podman"
    assert find_socket(environ) == "/podman"
    for folder, name in ((env.home / ".docker", "current"), (env.root / "other", "moved")):
        context(folder, name, f"unix:///{name}"), use(folder, name)
    assert find_socket(environ) == "/current"
    environ["DOCKER_CONFIG"] = f"{env.root}/other"
    assert find_socket(environ) == "/moved"
    context(env.root / "other", "named", "unix:///named")
    assert find_socket(environ | {"DOCKER_CONTEXT": "named"}) == "/named"
    assert find_socket(environ | {"DOCKER_CONTEXT": "default"}) == usual
    assert find_socket(environ | {"DOCKER_CONTEXT": "named", "DOCKER_HOST": "unix:///host"}) == "/host"


def test_a_context_that_dockers_own_client_made_is_found(env, environ):
    env.environ.pop("DOCKER_HOST", None)
    env.host("docker context create mine --docker host=unix:///mine.sock; docker context use mine")
    assert find_socket(environ) == "/mine.sock"


@pytest.mark.parametrize("address", ["tcp://engine.test:2375", "ssh://engine.test", "unix://relative.sock"])
def test_a_remote_engine_is_refused(env, environ, address):
    context(env.home / ".docker", "far", address)
    for choice in ({"DOCKER_HOST": address}, {"CONTAINER_HOST": address}, {"DOCKER_CONTEXT": "far"}):
        with pytest.raises(UnavailableError, match="must be a unix:// socket"):
            find_socket(environ | choice)


def test_a_missing_context_does_not_lead_to_another_engine(env, environ):
    bind(env, "system/docker.sock")
    use(env.home / ".docker", "gone")
    with pytest.raises(UnavailableError, match="context gone does not exist"):
        find_socket(environ)


def test_a_corrupt_file_does_not_lead_to_another_engine(env, environ):
    usual, folder = bind(env, "system/docker.sock"), env.home / ".docker"
    for text in ("", "{}", '{"currentContext": null}', '{"currentContext": "default"}'):
        put(folder / "config.json", text)
        assert find_socket(environ) == usual
    for text in ("{", "[]", '{"currentContext": 1}', "[" * 100_000):
        put(folder / "config.json", text)
        with pytest.raises(UnavailableError, match=r"config\.json is not in Docker's format"):
            find_socket(environ)
    meta = context(folder, "mine", "unix:///mine")
    for path in (meta, use(folder, "mine")):
        path.write_text(path.read_text(), encoding="utf-8-sig")
    assert find_socket(environ) == "/mine"
    for text in ("{", "{}", '{"Endpoints": [1]}'):
        put(meta, text)
        with pytest.raises(UnavailableError):
            find_socket(environ)
    meta.unlink(), os.mkfifo(meta)
    with pytest.raises(UnavailableError, match="not a regular file"):
        find_socket(environ)


def test_a_context_that_a_sandbox_could_have_written_is_refused(env, environ):
    files = use(env.work, "mine"), context(env.work, "mine", "unix:///mine")
    environ["DOCKER_CONFIG"] = "."
    with pytest.raises(UnavailableError, match="a sandbox could have written it"):
        find_socket(environ, Taint([str(env.work)]))
    with sandbox_writing(env.work):
        pass
    for path in files:
        with pytest.raises(UnavailableError, match=f"sandbox trust {path}"):
            find_socket(environ)
        ok(env.cli("trust", path))
    assert find_socket(environ) == "/mine"


def test_the_first_usual_socket_that_answers_is_taken(env, environ):
    bind(env, "system/docker.sock", listening=False)
    machine = "home/.local/share/containers/podman/machine/podman.sock"
    for name in (machine, "system/podman.sock", "run/podman/podman.sock", "run/docker.sock"):
        path = bind(env, name)
        assert find_socket(environ) == path


def test_another_users_socket_is_not_taken(env, environ, monkeypatch):
    path = bind(env, "run/docker.sock")
    if os.getuid() == 0:
        os.chown(path, 1234, 1234)
    else:
        monkeypatch.setattr(os, "getuid", lambda: 1234)
    with pytest.raises(UnavailableError, match="no Docker or Podman was found"):
        find_socket(environ)


def test_a_podman_that_does_not_answer_is_explained(env, environ):
    put(env.root / "bin/podman", "", 0o755)
    with pytest.raises(UnavailableError, match=r"Podman is installed.*\nto start"):
        find_socket(environ)
    link = Path(sockets._SYSTEM_DOCKER)
    link.symlink_to(bind(env, "system/podman.sock", listening=False))
    for attempt in (lambda: find_socket(environ), lambda: check_answers(str(link))):
        with pytest.raises(UnavailableError, match=r"\nto start"):
            attempt()
    link.unlink()
    bind(env, "system/docker.sock", listening=False)
    with pytest.raises(UnavailableError, match=r"docker\.sock is not running \(.*\)$"):
        check_answers(find_socket(environ))


def test_a_stopped_engine_is_named_with_what_chose_it(env):
    env.environ["DOCKER_HOST"] = f"unix://{env.root}/stopped.sock"
    assert "chosen by DOCKER_HOST" in env.run("true", flags=["--backend", "docker"]).stderr
    assert env.cli("doctor", "--backend", "docker").stdout.endswith("docker was chosen, and is not usable\n")
