import pytest
from review.helpers import beside
from support.env import ok

BRANCHES = "git branch --format='%(refname:short) %(subject)'"


@pytest.mark.parametrize("ending", ["true", "git gc -q"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_the_users_gc_during_a_run_makes_no_conflict_and_loses_no_change(review_env, when, ending):
    review_env.repo()
    review_env.host("git branch kept; git branch old/er")
    work = f"git branch -qD old/er; git commit -qm run --allow-empty; {ending}"
    first, second = (work, "true") if when == "before" else ("git status", work)
    beside(review_env, first, "git gc -q", second).apply()
    assert review_env.host(f"git fsck 2>&1; {BRANCHES}") == "kept first\nmain run\n"


def test_a_branch_that_the_user_moves_and_packs_during_a_run_is_still_a_conflict(review_env):
    review_env.repo()
    changes = beside(
        review_env, "git commit -qm run --allow-empty", "git commit -qm mine --allow-empty; git gc -q"
    )
    assert [conflict["path"] for conflict in changes.summary()["conflicts"]] == [".git/refs/heads/main"]


def test_the_first_index_of_a_repository_is_merged_too(review_env):
    review_env.host("git init -q")
    beside(review_env, "touch run; git add run", "touch mine; git add mine").apply()
    assert review_env.host("git ls-files") == "mine\nrun\n"


def test_a_stash_that_the_user_makes_during_a_run_is_kept(review_env):
    review_env.repo()
    stash = "echo {0} > a.txt; git stash push -qm {0}; "
    review_env.host(stash.format(1) + stash.format(2))
    beside(review_env, "git stash drop -q stash@{1}", stash.format(3)).apply()
    assert review_env.host("git stash list | sed 's/.* //'").split() == ["3", "2"]


def test_a_run_that_changes_nothing_in_a_repository_holds_nothing(review_env):
    review_env.repo()
    ok(review_env.sh("git log"))
    assert not list(review_env.state.glob("held/*"))
