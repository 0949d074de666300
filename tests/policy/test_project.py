import json
import os

import pytest
from support.env import SECRET, ok, put, sandbox_writing
from support.records import cli

from sandbox import PolicyError, Sandbox, load_policy
from sandbox.policy import layers, project, trust

KEY = "filesystem.project = true"


@pytest.fixture
def sub(env):
    put(env.work / "top.txt", "top")
    return put(env.work / "sub/here.txt", "here").parent


def trusted(folder, text):
    trust.trust(put(folder / "sandbox.toml", text), text.encode())


def test_after_init_a_subfolder_works_in_the_whole_project_with_no_trust(env, sub):
    env.repo()
    ok(env.cli("init"))
    assert env.run("true").stderr == ""
    result = env.sh("pwd; git status -s; echo new > ../new", cwd=sub)
    assert ok(result) == f"{sub}\n?? ../sandbox.toml\n" and not result.stderr and (env.work / "new").exists()
    start = env.events()[0]
    assert (start["workspace"], start["cwd"]) == (str(env.work), str(sub))
    assert start["policy"]["filesystem"]["project"]
    assert f"project: {env.work}, starting in {sub}" in ok(env.run("true", flags=["--dry-run"], cwd=sub))
    assert f"by {env.work}/sandbox.toml" in ok(env.cli("why", "../top.txt", cwd=sub))
    for flag in ("--no-project", "--no-config"):
        assert env.run("cat", "../top.txt", flags=[flag], cwd=sub).returncode == 1


def test_an_untrusted_key_is_ignored_with_a_hint(env, sub):
    put(env.work / "sandbox.toml", KEY)
    assert env.run("true").stderr == "" and not load_policy().filesystem.project
    result = env.run("cat", "../top.txt", cwd=sub)
    assert result.returncode == 1 and f"sandbox trust -C {env.work}" in result.stderr
    assert "filesystem.project = true" in ok(env.cli("trust", cwd=sub))
    assert ok(env.run("cat", "../top.txt", cwd=sub)) == "top"


@pytest.mark.parametrize("text", [KEY, "filesystem.project = false", "", "not toml"])
def test_a_cloned_file_does_not_move_the_top_down(env, sub, text):
    env.repo()
    put(sub / "sandbox.toml", text)
    assert project.find_top(sub) == env.work
    trusted(env.work, KEY)
    assert project.key_of(project.switch(sub, print))


def test_the_top_is_the_nearest_trusted_key_or_else_the_nearest_repository(env, sub):
    env.host("git init -q; git init -q sub")
    assert project.find_top(sub) == sub
    trusted(env.work, KEY)
    assert project.find_top(sub) == env.work
    trusted(sub, KEY)
    assert project.find_top(sub) == sub


def test_editing_a_trusted_file_does_not_move_the_top_up(env, sub):
    trusted(env.work, KEY)
    trusted(sub, KEY)
    put(sub / "sandbox.toml", f"{KEY} # edited")
    assert project.find_top(sub) == sub == layers.load(sub).workspace


def test_the_top_is_never_home_a_shared_folder_or_a_folder_of_projects(env, sub):
    env.host("git init -q ..")
    trusted(env.home, KEY)
    assert project.find_top(sub) == sub
    env.host(
        "mkdir -p ../src/notes ../shared/a; git init -q ../src/p; git init -q ../shared; chmod 1777 ../shared"
    )
    ok(cli("init", "-C", env.home / "src"))
    for folder in (env.home / "src/notes", env.home / "shared/a"):
        assert project.find_top(folder) == folder
    put(env.work / "sandbox.toml", "")
    assert project.find_top(sub) == env.work


@pytest.mark.parametrize(
    "plant", ["git init -q", "echo gitdir: x > .git", "touch sandbox.toml", "mv app .git"]
)
def test_a_mark_that_a_run_made_widens_nothing(env, sub, plant):
    put(env.work / "app/config", "")
    with sandbox_writing(env.work):
        env.host(plant)
    env.host("git status > /dev/null 2>&1 || true")
    notices = []
    assert project.find_top(sub, notices.append) == sub and "sandbox init" in notices[0]


def test_a_run_can_neither_move_the_top_down_nor_disown_a_repository(env, sub):
    env.repo()
    ok(env.sh("git commit -q --allow-empty -m two && git init -q sub && echo > sub/sandbox.toml"))
    assert project.find_top(sub) == env.work
    env.host("git init -q inner")
    with sandbox_writing(env.work / "inner"):
        env.host("touch inner/.git/*")
    with pytest.raises(PolicyError, match="cannot tell whether the project's top"):
        project.find_top(env.work / "inner")


def test_the_system_policy_binds_the_top(env, sub, system_policy):
    env.repo()
    for text in (f'system.workspaces = ["{sub}"]', "filesystem.project = false"):
        system_policy(text)
        assert "exceeds the system policy" in cli("why", "-C", sub, "--project", ".").stderr
        ok(cli("why", "-C", sub, "."))
    ok(cli("init"))
    ok(cli("why", "."))


def test_the_library_starts_in_the_subfolder(env, sub):
    trusted(env.work, KEY)
    with Sandbox(load_policy("sub"), "sub") as box:
        assert box.run(["cat", "here.txt", "../top.txt"]).stdout == b"heretop"
        assert box.run(["cat", "top.txt"], cwd="..").stdout == box.read_file("../top.txt") == b"top"
        box.write_file("new", "")
    assert (sub / "new").exists()


def test_review_works_from_the_subfolder(env, sub):
    env.repo()
    ok(env.run("true", cwd=sub))
    ok(env.sh("echo 1 > a; echo 2 > ../b; echo > ../.envrc", ["--project", "--review"], cwd=sub))
    assert str(env.work) + "," in ok(env.cli("logs", "last", cwd=sub))
    assert ok(env.run("cat", "a", "../b", flags=["--resume", "last"], cwd=sub)) == "1\n2\n"
    ok(env.run("true", cwd=sub))
    assert "sub/a" in ok(env.cli("diff", cwd=sub))
    ok(env.cli("apply", "./a", cwd=sub))
    assert (sub / "a").exists() and not (env.work / "b").exists()
    assert " ../.envrc:" in env.cli("apply", cwd=sub).stderr and (env.work / "b").exists()


def test_a_batchs_task_starts_in_the_subfolder_and_one_with_a_workspace_keeps_to_it(env, sub):
    trusted(env.work, KEY)
    put(sub / "one/secret", SECRET)
    put(sub / "one/sandbox.toml", 'filesystem.hide = ["*.key"]')
    put(sub / "one/two/a.key", SECRET)
    script = ["sh", "-c", f"pwd; cat {env.work}/top.txt one/secret a.key"]
    lines = [{"filesystem": {"hide": ["one/secret"]}}, {"workspace": "one/two"}]
    text = "\n".join(json.dumps({"id": n, "command": script, **line}) for n, line in enumerate(lines))
    output = env.cli("batch", put(env.root / "tasks.jsonl", text), cwd=sub).stdout
    results = {result["id"]: result["stdout"] for result in map(json.loads, output.splitlines())}
    assert results == {0: f"{sub}\ntop", 1: f"{sub}/one/two\n"}


def test_another_users_file_in_a_shared_folder_stops_nothing(env, sub, monkeypatch):
    path = put(env.work / "sandbox.toml", "not toml")
    if os.getuid() == 0:
        os.chown(path, 65534, -1)
    else:
        monkeypatch.setattr(os, "getuid", lambda: 65534)
    with pytest.raises(PolicyError, match=f"{path} is not valid TOML(.|\n)*--no-config"):
        load_policy(sub)
    env.work.chmod(0o1777)
    assert load_policy(sub).filesystem.hide == ()


@pytest.mark.parametrize("flag", ["--in-place", "--review"])
def test_each_backend_starts_the_command_in_the_subfolder(backend_env, sub, flag):
    backend_env.repo()
    assert (
        ok(backend_env.run("cat", "here.txt", "../top.txt", flags=["--project", flag], cwd=sub)) == "heretop"
    )
