"""What a session adds around every backend."""

import pytest
from support.env import alive, put, wait_for

from sandbox import Policy, PolicyError, Sandbox, SandboxError
from sandbox.runtime import session
from sandbox.util import paths
from sandbox.util.errors import UnavailableError

PLANT_HOOK = "git init -q; echo x > .git/hooks/pre-commit"


def test_a_session_applies_the_system_policy(env, monkeypatch):
    monkeypatch.setattr(paths, "SYSTEM_POLICY", put(env.root / "policy.toml", 'network.allow = ["a.test"]'))
    Sandbox(Policy(network={"allow": ["a.test"]})).close()
    with pytest.raises(PolicyError, match="only an administrator"):
        Sandbox(Policy(network={"allow": ["b.test"]})).close()


@pytest.mark.parametrize("review", [False, True])
def test_a_session_stages_the_workspace_under_review(env, review):
    with Sandbox(Policy(filesystem={"review": review})) as box:
        box.write_file("new", "")
    assert (env.work / "new").exists() != review


@pytest.mark.parametrize(("error", "count"), [(UnavailableError, 2), (PolicyError, 1), (SandboxError, 1)])
def test_only_an_unavailable_backend_leads_to_the_next_and_with_none_nothing_starts(
    env, monkeypatch, error, count
):
    def load(name):
        tried.append(name)
        raise error("it failed")

    tried = []
    monkeypatch.setattr(session.registry, "load", load)
    with pytest.raises(error, match="it failed"):
        Sandbox().close()
    assert len(tried) == count


def test_the_quarantine_scan_runs_at_the_end_once_every_process_is_gone(env, monkeypatch, capsys):
    scan, survivors = session.quarantine.quarantine_new_metadata, []
    with Sandbox() as box:
        box.spawn(["sh", "-c", f"{PLANT_HOOK}; echo; read _", f"tree-{box.id}"]).read(30)
        assert alive(f"tree-{box.id}") and (env.work / ".git/hooks/pre-commit").exists()
        monkeypatch.setattr(
            session.quarantine,
            "quarantine_new_metadata",
            lambda *arguments: survivors.append(alive(f"tree-{box.id}")) or scan(*arguments),
        )
    assert survivors == [[]] and not (env.work / ".git/hooks/pre-commit").exists()
    assert "quarantined" in capsys.readouterr().err and env.events(box.id)[-1]["quarantined"]


def test_after_a_killed_launcher_the_watchdog_scans_and_logs_what_it_finds(env):
    env.start(f"{PLANT_HOOK}; echo up; sleep 60")
    env.launcher().kill()
    wait_for(lambda: any(event.get("action") == "quarantined" for event in env.events()))
    assert not (env.work / ".git/hooks/pre-commit").exists() and (env.work / ".git/HEAD").exists()


def test_any_long_run_is_signed_at_intervals(env, monkeypatch):
    monkeypatch.setattr("sandbox.runtime.session._CHECKPOINT_SECONDS", 0.05)
    with Sandbox() as box:
        for _ in range(2):
            box.run(["true"])
            wait_for(lambda: env.events()[-1]["type"] == "checkpoint")
