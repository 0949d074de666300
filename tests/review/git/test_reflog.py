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
    changes.apply()
    assert env.host(stashes).split() == ["4", "3", "1"]
    changes.undo()
    assert env.host(stashes).split() == ["4", "3", "2", "1"]
