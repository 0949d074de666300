import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from hypothesis import settings
from support import forkserver, gvisor, images
from support.env import ScratchEnv, put
from support.named import patch_owners

from sandbox.util import paths

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

NATIVE = "seatbelt" if sys.platform == "darwin" else "bubblewrap"
BACKENDS = os.environ.get("TEST_BACKENDS", NATIVE).split(",")


def pytest_generate_tests(metafunc):
    if "backend_env" in metafunc.fixturenames:
        lacking = [name for mark in metafunc.definition.iter_markers("not_on") for name in mark.args]
        slow = [name for mark in metafunc.definition.iter_markers("slow_on") for name in mark.args]
        slow += ["gvisor"] * (metafunc.definition.name not in gvisor.CORE)
        names = [
            pytest.param(name, marks=[pytest.mark.slow] * (name in slow))
            for name in BACKENDS
            if name not in lacking
        ]
        metafunc.parametrize("backend_env", names, indirect=True)


def is_slow(item):
    return item.get_closest_marker("slow")


def pytest_collection_modifyitems(config, items):
    if "SLOW_TESTS" not in os.environ:
        config.hook.pytest_deselected(items=list(filter(is_slow, items)))
        items[:] = [item for item in items if not is_slow(item)]
    for item in items:
        if item.get_closest_marker("macos") and sys.platform != "darwin":
            item.add_marker(pytest.mark.skip(reason="needs macOS"))


def pytest_sessionstart():
    # Under `nohup` or `&` these are ignored, and every command that a test starts would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)


def pytest_sessionfinish():
    if "PYTEST_XDIST_WORKER" not in os.environ:
        forkserver.stop(since=psutil.Process().create_time())


@pytest.fixture(scope="session", autouse=True)
def scratch_state(tmp_path_factory):
    """Even reading a config touches the state folder, so a test without `env` must not find the real one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@contextmanager
def scratch_env():
    env = ScratchEnv(Path(tempfile.mkdtemp(prefix="sandbox-test-", dir="/var/tmp")).resolve())
    env.backend = NATIVE
    with env.cleanup:
        yield env
    subprocess.run(["chmod", "-Rf", "u+rwX", env.root])
    shutil.rmtree(env.root, ignore_errors=True)


@pytest.fixture(scope="session")
def fork_server():
    if forkserver.ENABLED:
        with scratch_env() as env:
            forkserver.start(env)


@pytest.fixture
def env(fork_server, monkeypatch):
    """A scratch home and workspace. This process moves into them too, for tests of the library."""
    with scratch_env() as env:
        for name in list(os.environ):
            if name.startswith("XDG_") or name.lower().endswith("_proxy"):
                monkeypatch.delenv(name)
        for name, value in env.environ.items():
            monkeypatch.setenv(name, value)
        monkeypatch.chdir(env.work)
        yield env


@pytest.fixture
def backend_env(request, monkeypatch):
    """An `env` for each backend in TEST_BACKENDS."""
    settings = {"backend": request.param}
    if request.param == "docker":
        settings["image"] = images.built("workspace")
        images.built("proxy")
    env = request.getfixturevalue("env")
    env.backend, env.settings = request.param, settings
    env.flags = [word for name, value in settings.items() for word in (f"--{name}", value)]
    return gvisor.use(env, monkeypatch) if request.param == "gvisor" else env


@pytest.fixture
def system_policy(env, monkeypatch):
    """Write the system policy. Only this process and the owners that it starts obey it, so use the library or
    `support.records.cli`.
    """
    monkeypatch.setattr(paths, "SYSTEM_POLICY", env.root / "etc/policy.toml")
    patch_owners(
        monkeypatch, f"from sandbox.util import paths as p; p.SYSTEM_POLICY = p.Path('{paths.SYSTEM_POLICY}')"
    )
    return lambda text: put(paths.SYSTEM_POLICY, text)
