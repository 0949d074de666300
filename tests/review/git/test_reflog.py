import errno

import pytest
from review.helpers import under_review

from sandbox import SandboxError
from sandbox.review.writer import WorkspaceWriter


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


def test_finishing_an_interrupted_apply_or_undo_keeps_the_stash_in_step_with_its_log(env, monkeypatch):
    env.repo()
    env.host("echo old > a.txt; git stash -q; echo precious > a.txt")
    changes, put_file = under_review(env.work, "git stash -q"), WorkspaceWriter._put

    def fail_at_the_ref(writer, step, entry):
        if step.path.endswith("/.git/refs/stash"):
            raise OSError(errno.ENOSPC, "No space left on device")
        put_file(writer, step, entry)

    for operation, top in ((changes.apply, "precious\n"), (changes.undo, "old\n")):
        with monkeypatch.context() as patched, pytest.raises(SandboxError, match="nothing is lost"):
            patched.setattr(WorkspaceWriter, "_put", fail_at_the_ref)
            operation()
        operation()
        assert env.host("git show stash:a.txt") == top


def test_the_stash_is_not_written_while_git_has_it_locked_or_once_its_commit_is_gone(env):
    env.repo()
    env.host("echo old > a.txt; git stash -q")
    changes = under_review(env.work, "git stash drop -q")
    env.host("touch .git/refs/stash.lock")
    with pytest.raises(SandboxError, match="git is using it"):
        changes.apply()
    env.host("rm .git/refs/stash.lock")
    changes.apply()
    env.host("git gc -q --prune=now")
    with pytest.raises(SandboxError, match="git no longer has the commit"):
        changes.undo()
