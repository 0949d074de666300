import os

import pytest
from support.scripted import Model
from support.world import put

from sandbox.cli import main


@pytest.fixture
def agent(world, capsys, monkeypatch):
    """Runs `sandbox run` in this process, which saves importing the SDK for each test."""

    def run(*steps, flags=("--in-place",), config="", status=0):
        model = Model(world, *steps)
        if config:
            put(world.home / ".config/sandbox/config.toml", config)
        for name, value in world.env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(os, "isatty", lambda _: False)
        code = main.run(["run", *model.flags, *map(str, flags), "the task"])
        model.stdout, model.stderr = capsys.readouterr()
        assert code == status, model.stderr
        return model

    return run
