import pytest
from review.helpers import beside

STASH, LIST = "echo {0} > {1}; git stash push -qm {0}", "git stash list | sed 's/.* //'"


@pytest.mark.parametrize("older", [[], ["old"]])
def test_a_stash_that_the_user_makes_before_the_run_makes_its_own_is_not_taken_for_the_runs(
    review_env, older
):
    review_env.host("touch b")
    review_env.repo()
    for name in older:
        review_env.host(STASH.format(name, "b"))
    changes = beside(review_env, "true", STASH.format("mine", "b"), STASH.format("run", "a.txt"))
    changes.apply()
    assert review_env.host(LIST).split() == ["mine", "run", *older]
    changes.undo()
    assert review_env.host(LIST).split() == ["mine", *older]
