"""`doctor` fails where `exec` would. Root can write anywhere, so a read-only home is tried in tests/hosts."""

import json

import pytest
from support.env import ok, put
from support.records import cli

from sandbox.backends.limits import cgroups
from sandbox.util import paths


@pytest.fixture(autouse=True)
def restored_state(env, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "")  # doctor leaves this set.


def problem(*flags):
    result = cli("doctor", "--backend", "bubblewrap", "--json", *flags)
    report = json.loads(result.stdout)
    assert result.returncode == 125 and report["chosen"] is None
    return report["problem"] or report["backends"][0]["problem"]


@pytest.mark.parametrize("name", ["runs", "marks", "scratch", "seal-key.der"])
def test_a_state_folder_that_cannot_be_used(env, name):
    put(env.state / name, "in the way")
    assert env.run("true").returncode == 125
    assert str(env.state) in problem()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("[limits\n", "config.toml"),
        ("filesystem.read = ['/absent']", "/absent"),
        ("limits.cpus = 1", "--cpus"),
    ],
)
def test_a_config_that_exec_would_refuse(env, monkeypatch, config, cause):
    monkeypatch.setattr(cgroups, "hierarchies", dict)
    put(paths.config() / "config.toml", config)
    assert cause in problem()


def test_a_baseline_beyond_the_ceiling_even_in_the_home_folder(env, system_policy, monkeypatch):
    monkeypatch.chdir(env.home)
    system_policy("limits.disk = '1G'")
    put(paths.baseline(), "limits.disk = '2G'")
    assert "limits.disk" in problem()
    put(paths.baseline(), "limits.disk = '1G'")
    assert "commands will run on bubblewrap" in ok(cli("doctor", "--backend", "bubblewrap"))
