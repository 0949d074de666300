import pytest
from review.helpers import under_review

from sandbox import SandboxError

COMMIT = "echo run > a.txt; git commit -qam run"
MINE = "touch b; git add b; git commit -qm mine"


@pytest.mark.parametrize(
    ("script", "on_host", "reason", "branch"),
    [
        pytest.param(f"git switch -qc new; {COMMIT}", MINE, "main has moved", "new", id="committed"),
        pytest.param(COMMIT, "git switch -q side", "you have left this branch", "main", id="left"),
    ],
)
def test_commits_for_another_checkout_are_a_conflict_and_their_branch_can_be_taken_alone(
    review_env, script, on_host, reason, branch
):
    review_env.repo()
    review_env.host("git branch side")
    changes = under_review(review_env.work, script)
    head = review_env.host(f"{on_host}; git symbolic-ref HEAD")
    with pytest.raises(SandboxError, match=f"(?s){reason}.*apply {changes.run} .git/refs/heads/{branch}"):
        changes.apply()
    changes.apply(f".git/refs/heads/{branch}")
    state = review_env.host(f"git fsck; git status -s; git symbolic-ref HEAD; git show {branch}:a.txt")
    assert state == f"{head}run\n"


@pytest.mark.parametrize("on_host", ["git switch -q side", "git worktree add -q ../linked side"])
def test_a_branch_that_the_user_has_checked_out_since_is_not_deleted(env, on_host):
    env.repo()
    env.host("git branch side")
    changes = under_review(env.work, "git branch -qD side")
    assert changes.summary()["conflicts"] == []
    env.host(on_host)
    with pytest.raises(SandboxError, match="you have checked it out"):
        changes.apply()


def test_an_undo_does_not_stage_a_reversal_on_another_branch_unless_the_apply_was_forced_there(env):
    env.repo()
    changes = under_review(env.work, COMMIT)
    changes.apply()
    env.host("git switch -qc mine")
    with pytest.raises(SandboxError, match="you have left this branch"):
        changes.undo()
    env.host("git switch -q main")
    changes.undo()
    env.host("git switch -qc other")
    changes.apply(overwrite=True)
    changes.undo()
    assert env.host("git status -s") == ""


def test_taking_a_branch_alone_leaves_the_rest_whole_and_the_undo_does_not_delete_it_once_checked_out(env):
    env.repo()
    changes = under_review(env.work, f"git branch early; git switch -qc new; {COMMIT}")
    changes.apply(".git/refs/heads/early")
    env.host("git gc -q --prune=now")
    changes.apply(".git/refs/heads/new")
    env.host("git switch -q new; git fsck")
    changes.apply()
    with pytest.raises(SandboxError, match="you have checked it out"):
        changes.undo()


def test_a_branch_that_the_user_is_rebasing_is_not_moved(env):
    env.repo()
    changes = under_review(env.work, "git commit -qm run --allow-empty")
    env.host("GIT_SEQUENCE_EDITOR='sed -i s/pick/edit/' git rebase -qi --root")
    with pytest.raises(SandboxError, match="you are rebasing it"):
        changes.apply()
