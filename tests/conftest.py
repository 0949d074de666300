import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from support import images
from support.world import World

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

NATIVE = "seatbelt" if sys.platform == "darwin" else "bubblewrap"
BACKENDS = os.environ.get("TEST_BACKENDS", NATIVE).split(",")


def pytest_generate_tests(metafunc):
    if "each" in metafunc.fixturenames:
        lacking = [name for mark in metafunc.definition.iter_markers("not_on") for name in mark.args]
        metafunc.parametrize("each", [name for name in BACKENDS if name not in lacking], indirect=True)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("macos") and sys.platform != "darwin":
            item.add_marker(pytest.mark.skip(reason="needs macOS"))


@pytest.fixture
def world(monkeypatch):
    """This process is moved into it too, for tests of the library."""
    world = World(Path(tempfile.mkdtemp(prefix="sandbox-test-", dir="/var/tmp")).resolve())
    world.backend = NATIVE
    for name in list(os.environ):
        if name.startswith("XDG_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in world.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(world.work)
    with world.cleanup:
        yield world
    subprocess.run(["chmod", "-Rf", "u+rwX", world.root])
    shutil.rmtree(world.root, ignore_errors=True)


@pytest.fixture
def each(request):
    """A world for each backend."""
    settings = {"backend": request.param}
    if request.param == "docker":
        settings["image"] = images.built("workspace")
        images.built("proxy")
    world = request.getfixturevalue("world")
    world.backend, world.settings = request.param, settings
    world.flags = [word for name, value in settings.items() for word in (f"--{name}", value)]
    return world
