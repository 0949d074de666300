import os
import shutil
import sys
from pathlib import Path

import anyio
import pytest
from support.env import put
from support.scripted import ScriptedModel

from sandbox.cli import main
from sandbox.util import paths


@pytest.fixture
def agent(env, capsys, monkeypatch):
    """Runs `sandbox run` in this process, which saves importing the SDK for each test."""

    def run(*steps, flags=("--in-place",), config="", status=0, model=None):
        """With the `model` of an earlier call, no flag names a server."""
        server = [] if model else (model := ScriptedModel(env)).flags
        model.steps += steps
        if config:
            put(env.home / ".config/sandbox/config.toml", config)
        for name, value in env.environ.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(os, "isatty", lambda _: False)
        code = main.run(["run", *server, *map(str, flags), "the task"])
        model.stdout, model.stderr = capsys.readouterr()
        assert code == status, model.stderr
        return model

    return run


@pytest.fixture
def system_policy(env, monkeypatch):
    """Writes a system policy that only this process reads."""
    monkeypatch.setattr(paths, "SYSTEM_POLICY", env.root / "etc/policy.toml")
    return lambda text: put(paths.SYSTEM_POLICY, text)


@pytest.fixture
def mcp_command(env):
    """The command of a real MCP server, whose script is copied into the workspace."""
    return [sys.executable, str(shutil.copy(Path(__file__).parents[1] / "support/mcp_server.py", env.work))]


@pytest.fixture
def python_folders():
    """What a sandbox must be able to read to run `mcp_command`."""
    return [sys.prefix, sys.base_prefix, str(Path(anyio.__file__).parents[1])]
