import pytest
from review.helpers import under_review


def test_a_run_cannot_expire_the_users_reflog(env):
    env.repo()
    env.host("git commit -qm precious --allow-empty; git reset -q --hard HEAD~")
    under_review(env.work, "git reflog expire --expire=now --all; git commit -qm new --allow-empty").apply()
    assert env.host("git reflog --format=%s").split() == ["new", "first", "precious", "first"]


def test_dropping_a_stash_entry_keeps_the_order_of_the_rest_and_can_be_undone(env):
    env.repo()
    env.host("for n in 1 2 3 4; do echo $n > a.txt; git stash push -qm $n; done")
    changes, stashes = under_review(env.work, "git stash drop -q stash@{2}"), "git stash list | sed 's/.* //'"
    assert "(On main: 2)" in changes.diff() and changes.apply().paths
    assert env.host(stashes).split() == ["4", "3", "1"]
    changes.undo()
    assert env.host(stashes).split() == ["4", "3", "2", "1"]


@pytest.mark.parametrize(
    ("script", "expected"),
    [("echo run > a.txt; git stash push -qm run", ["mine", "run", "old"]), ("git stash drop -q", ["mine"])],
    ids=["push", "drop"],
)
def test_the_runs_stash_entries_and_the_users_newer_ones_are_merged(env, script, expected):
    env.repo()
    env.host("echo old > a.txt; git stash push -qm old")
    changes = under_review(env.work, script)
    env.host("echo mine > a.txt; git stash push -qm mine")
    assert changes.apply().paths == (".git/refs/stash",)
    popped = [env.host("git stash pop -q 2>&1; cat a.txt; git checkout -q a.txt").strip() for _ in expected]
    assert popped == expected and env.host("git stash list") == ""


@pytest.mark.parametrize(
    "script",
    [
        "cp .git/logs/refs/stash /tmp/l; git update-ref -d refs/stash; (cat /tmp/l; echo) > .git/logs/refs/stash",
        "cd .git/logs/refs; rm stash; mkdir stash; ln -s x stash/x",
    ],
    ids=["ref", "folder"],
)
def test_the_stash_cannot_be_emptied_behind_its_log(env, script):
    env.repo()
    env.host("echo old > a.txt; git stash push -qm old")
    under_review(env.work, f"touch b; {script}").apply()
    assert "old" in env.host("git stash list")
