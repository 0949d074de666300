from support.env import ok
from support.records import cli

from sandbox.backends.selftest import SelfTest


def test_doctor_leaves_no_records(env):
    assert "bubblewrap: works" in ok(env.cli("doctor", "--backend", "bubblewrap"))
    assert not list(env.state.glob("runs/*"))


def test_doctor_fails_if_one_guard_fails(env, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "")  # doctor leaves this set, so have it restored.
    monkeypatch.setattr(SelfTest, "findings", lambda *_: {"one": True, "another": False})
    result = cli("doctor", "--backend", "bubblewrap")
    assert result.returncode == 125 and "FAIL  another" in result.stdout
