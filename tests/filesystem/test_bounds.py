"""The system policy binds the finished mount plan."""

import pytest
from support.env import SECRET, put
from support.records import cli

from sandbox import Policy, PolicyError, Sandbox


def test_a_variable_grants_nothing_that_the_system_policy_refuses(env, system_policy, monkeypatch):
    tools = [put(env.home / name / "bin/tool", "#!/bin/sh", 0o755) for name in ("permitted", "other")]
    monkeypatch.setenv("PATH", ":".join([*(str(tool.parent) for tool in tools), env.environ["PATH"]]))

    def visible():
        with Sandbox() as box:
            return [box.run([tool]).exit_code == 0 for tool in tools]

    assert visible() == [True, True]
    system_policy('filesystem.read = ["~/permitted"]')
    assert visible() == [True, False]
    assert "system policy keeps these toolchains out of reach" in cli("exec", "no-such-program").stderr


@pytest.mark.parametrize("key", ["read", "write"])
def test_the_plan_itself_is_checked(env, make_plan, system_policy, key):
    system_policy(f'filesystem.{key} = ["~/project/a"]')
    env.host("mkdir a")
    make_plan(**{key: ["a"]})
    with pytest.raises(PolicyError, match="exceeds the system policy"):
        make_plan(**{key: ["~/.ssh"]})


# Each case has a system policy, a workspace under home that it permits, and one that it refuses.
WORKSPACES = {
    "listed": ('system.workspaces = ["~/project"]', "project/a", "private"),
    "relative": ('system.workspaces = [".", "~/private"]', "private", "project"),
    "dot_folder": ('filesystem.read = ["~/.cache"]', ".cache", ".ssh"),
    "hidden": ('filesystem.hide = ["~/private"]', "project", "private/a"),
    "all_of_home": ('filesystem.hide = ["~", "~/private"]', "project", "private/a"),
    "hidden_by_a_relative_path": ('filesystem.hide = ["secrets"]', "project/a", "project/secrets"),
    "hidden_by_a_glob": ('filesystem.hide = ["secret*"]', "project/a", "project/secrets/a"),
}


@pytest.mark.parametrize("case", WORKSPACES)
def test_the_workspace_is_bound(env, system_policy, case):
    text, permitted, refused = WORKSPACES[case]
    env.host("cd; mkdir -p project/a project/secrets/a private/a .cache")
    system_policy(text)
    Sandbox(workspace=env.home / permitted).close()
    with pytest.raises(PolicyError, match="only an administrator"):
        Sandbox(workspace=env.home / refused)


def test_a_relative_denial_holds_from_a_subfolder(env, system_policy):
    for name in ("prod.yml", "dev.yml"):
        put(env.work / "config" / name, SECRET if name == "prod.yml" else "open")
    system_policy('filesystem.hide = ["config/prod.*"]\nfilesystem.protect = ["config"]')
    with Sandbox(workspace=env.work / "config") as box:
        assert box.run(["sh", "-c", "cat *.yml; touch new"], text=True).stdout == "open"
    assert not (env.work / "config/new").exists()


def test_a_worktrees_git_folder_must_be_in_a_permitted_folder_too(env, system_policy):
    env.repo()
    env.host("git worktree add -q ../side")
    system_policy('system.workspaces = ["~/side", "~/project"]')
    Sandbox(workspace=env.home / "side").close()
    system_policy('system.workspaces = ["~/side"]')
    with pytest.raises(PolicyError, match=r"project/\.git exceeds"):
        Sandbox(workspace=env.home / "side")


def test_no_grant_writes_a_workspace_that_must_be_read_only(env, system_policy):
    env.host("mkdir a ../out")
    system_policy("filesystem.read_only = true")
    Sandbox(Policy(filesystem={"write": ["~/out"]})).close()
    for path in (".", "a"):
        with pytest.raises(PolicyError, match="makes read-only"):
            Sandbox(Policy(filesystem={"write": [path]}))
