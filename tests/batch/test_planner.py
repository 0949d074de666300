import json

import pytest
from support.env import SECRET, ok, put
from support.records import policy_options

from sandbox.batch.planner import Planner
from sandbox.batch.tasks import Task
from sandbox.policy.models import Policy
from sandbox.util import paths
from sandbox.util.errors import PolicyError


def run(env, workspace, script, *flags):
    line = {"id": 1, "workspace": workspace, "command": ["sh", "-c", script]}
    return json.loads(
        env.cli("batch", put(env.root / "tasks.jsonl", json.dumps(line)), "--in-place", *flags).stdout
    )


def plan(env, root, **fields):
    options = policy_options(root, Policy(), [])
    return Planner(options).plan(Task(id=1, **fields))


def test_a_task_cannot_start_in_a_folder_that_the_root_protects(env):
    env.repo()
    for name in (".git/hooks", ".vscode", "plain"):
        (env.work / name).mkdir(exist_ok=True)
        result = run(env, name, "touch planted")
        assert (env.work / name / "planted").exists() == (name == "plain") == (not result["error"])


def test_a_task_in_a_subfolder_keeps_what_the_root_protects_and_hides_there(env):
    env.repo()
    for name in ("hook", "plain", "linked", "own", "locked"):
        put(env.work / "sub" / name, f"{name}\n")
    (env.work / ".git/hooks/pre-commit").symlink_to("../../sub/hook")
    (put(env.work / "other/a", "").parent / "a.key").symlink_to("../sub/linked")
    (env.work / ".envrc").symlink_to("sub/locked")
    put(env.work / "sub/sandbox.toml", 'filesystem = {hide = ["own"], read = ["~/.ssh"]}')
    script = "cat linked own plain ~/.ssh/*; for f in hook locked plain; do echo >> $f && echo wrote $f; done"
    assert run(env, "sub", script, "--hide", "*.key")["stdout"] == "plain\nwrote plain\n"


def test_the_system_policys_relative_denials_start_at_the_batchs_workspace(env, monkeypatch):
    monkeypatch.setattr(
        paths, "SYSTEM_POLICY", put(env.root / "etc/policy.toml", 'filesystem.hide = ["a/vault"]')
    )
    put(env.work / "a/vault/key", SECRET)
    assert "../a/vault" in plan(env, env.work, command=["true"], workspace="a").policy.filesystem.hide
    with pytest.raises(PolicyError, match="hides or protects"):
        plan(env, env.work, command=["true"], workspace="a/vault")


def test_a_subfolders_guard_hooks_count_once_its_file_is_trusted(env, capsys):
    put(env.work / "sub/sandbox.toml", '[[hooks.PreToolUse]]\ncommand = "exit 2"')
    assert not plan(env, env.work, task="t", workspace="sub").policy.hooks.PreToolUse
    assert "not trusted" in capsys.readouterr().err
    ok(env.cli("trust", "-C", "sub"))
    assert plan(env, env.work, task="t", workspace="sub").policy.hooks.PreToolUse


def test_a_tasks_workspace_is_not_a_planted_link(env):
    put(env.work / "other/a", "")
    ok(env.sh("ln -s other planted"))
    assert plan(env, env.home, command=["true"], workspace="project/other").folder == env.work / "other"
    with pytest.raises(PolicyError, match="a sandbox could have made"):
        plan(env, env.work, command=["true"], workspace="planted")
