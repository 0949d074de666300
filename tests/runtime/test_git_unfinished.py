import re

import pytest
from support.env import ok, put

STATE = "git status --short; git rev-parse HEAD^{tree}; git branch --show-current"
COMMANDS = {
    "switch": "git switch -q other",
    "checkout": "git checkout -q other",
    "merge": "git merge -q other",
    "true merge": "git merge -q --no-ff -m merge other",
    "pull": "git pull -q --ff-only . other",
    "reset": "git reset -q --hard other",
    "rebase onto": "git rebase -q other",
    "rebase of": "git switch -q later && git rebase -q side",
    "cherry-pick": "git cherry-pick other",
    "stash": "git stash -q",
    "stash pop": "git stash pop -q",
}


@pytest.fixture
def branches(env):
    env.host("mkdir .vscode; echo 1 | tee .vscode/changed .vscode/removed .envrc kept")
    env.repo()
    env.host(
        "git switch -qc side; touch side; git add -A; git commit -qm side; git switch -qc other main;"
        "git rm -q .vscode/removed; echo 2 | tee .vscode/changed '.vscode/new one' .envrc a.txt kept new;"
        "git add -A; git commit -qm other; git switch -qc later; git revert --no-edit HEAD; git switch -q main"
    )
    return env


def prepare(env, name):
    if name.startswith("stash"):
        env.host("echo 3 | tee .vscode/changed a.txt" + "; git stash -q" * (name == "stash pop"))


@pytest.mark.parametrize("name", COMMANDS)
def test_a_half_done_command_is_reported_and_the_cure_finishes_it(branches, name):
    env, command = branches, COMMANDS[name]
    prepare(env, name)
    env.host("cp -a . ../outside")
    expected = env.host(f"cd ../outside; git status > /dev/null; ({command}) > /dev/null; {STATE}")
    stderr = env.sh(f"({command}) > /dev/null 2>&1; true", ["-q"]).stderr
    assert "was left half done" in stderr
    assert "next time: --review, or --write" in stderr
    cure = re.search("run outside: (.*)", stderr)[1]
    env.host(cure.replace(", and then", ";").replace("the same command", command))
    assert env.host(STATE) == expected


@pytest.mark.parametrize("overlay", ["0", "1"])
def test_under_review_it_is_clean(branches, overlay):
    branches.environ["SANDBOX_OVERLAY"] = overlay
    script = (
        "git switch -q other; git status --short; git switch -q main; git merge -q other; git status --short"
    )
    result = branches.sh(script, ["--review", "-q"])
    assert (ok(result), "half done" in result.stderr) == ("", False)


def test_with_the_suggested_grants_it_is_clean(branches):
    flags = re.search("--review, or (.*)", branches.sh("git switch -q other").stderr)[1].split()
    branches.host("git switch -qf main; git clean -qfd")
    result = branches.sh("git switch -q other; git status --short", flags)
    assert (ok(result), result.stderr) == ("", "")


def test_a_commit_that_hides_the_damage_is_reported(branches):
    result = branches.sh("git switch -q other 2> /dev/null; git add -A; git commit -qm next")
    assert "the run committed afterwards" in result.stderr


def test_the_users_own_guards_are_named(branches):
    config = put(branches.work / "extra.toml", '[filesystem]\nprotect = ["kept"]\n')
    result = branches.sh("git checkout -q other -- kept 2> /dev/null", ["--config", config])
    assert "next time, run it outside: protected by kept" in result.stderr


def test_a_hidden_tracked_file_is_named(branches):
    refused = branches.sh("git switch -q other 2> /dev/null", ["--hide", "kept"])
    assert "git stopped at files that are hidden from it: kept" in refused.stderr
    half_done = branches.sh("git reset -q --hard other 2> /dev/null", ["--hide", "kept"])
    assert "`git reset` was left half done" in half_done.stderr


def test_changing_only_the_index_is_not_half_done(branches):
    branches.host("echo 3 > .vscode/changed")
    script = "git commit -qam mine; git reset -q HEAD~; git rm -q --cached .envrc; git switch -q side"
    result = branches.sh(script)
    assert (ok(result), result.stderr) == ("", "")


def test_other_git_commands_that_run_at_the_same_time_do_not_hide_it(branches):
    """One starts while the merge writes its files, and ends well after the merge has failed."""
    branches.host(
        "echo 'kept filter=wait' > .git/info/attributes;"
        "git config filter.wait.smudge 'echo > /tmp/writing; read -r _ < /tmp/started; cat'"
    )
    script = """
        mkfifo /tmp/writing /tmp/started /tmp/failed
        { read -r _ < /tmp/writing; echo HEAD; read -r _ < /tmp/failed; } |
            { read -r name; { echo $name; cat; } | git cat-file --batch-check; } |
            { read -r _; echo > /tmp/started; } &
        git merge -q other 2> /dev/null; echo > /tmp/failed; wait
    """
    assert "`git merge` was left half done" in branches.sh(script, ["-q"]).stderr
