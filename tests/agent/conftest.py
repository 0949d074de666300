import os

import pytest
from support.env import put
from support.scripted import Model

from sandbox.cli import main


@pytest.fixture
def agent(env, capsys, monkeypatch):
    """Runs `sandbox run` in this process, which saves importing the SDK for each test."""

    def run(*steps, flags=("--in-place",), config="", status=0):
        model = Model(env, *steps)
        if config:
            put(env.home / ".config/sandbox/config.toml", config)
        for name, value in env.environ.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(os, "isatty", lambda _: False)
        code = main.run(["run", *model.flags, *map(str, flags), "the task"])
        model.stdout, model.stderr = capsys.readouterr()
        assert code == status, model.stderr
        return model

    return run
