import os

from support.env import put

from sandbox.filesystem import installation, quarantine


def test_what_the_next_install_from_a_checkout_would_run_is_quarantined(env, make_plan, monkeypatch):
    monkeypatch.setattr(installation, "_ROOT", str(env.work))
    put(env.work / "pyproject.toml", "")
    before = quarantine.baseline(make_plan())
    env.host("mkdir .tools; touch setup.py uv.toml notes.py")
    quarantine.quarantine_new_metadata(before, "run")
    assert sorted(os.listdir(env.work)) == ["notes.py", "pyproject.toml"]


def test_the_target_of_a_linked_system_policy_is_read_only(env, make_plan, system_policy):
    path = system_policy("")
    path.unlink()
    path.symlink_to(target := put(env.work / "policy", ""))
    assert not make_plan(write=[target]).mounts.is_writable(str(target))
