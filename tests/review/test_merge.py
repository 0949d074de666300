import pytest
from review.helpers import beside, under_review
from support.env import ok
from support.trees import snapshot

from sandbox import SandboxError

THEIRS, MINE, ENDS = "sed -i 1s/.*/theirs/ a.txt", "sed -i '$s/.*/mine/' a.txt", "sed -n '1p;$p' a.txt"
TRACKED = "seq 30 > a.txt; git init -q; git add -A; git commit -qm first"


def test_a_conflict_offers_a_merge_which_keeps_both_edits_and_modes(review_env):
    review_env.host("seq 30 > a.txt")
    ok(review_env.sh(THEIRS))
    review_env.host(f"{MINE}; chmod +x a.txt")
    assert "--merge" in review_env.cli("apply").stderr
    assert "merged with your edits: a.txt" in review_env.cli("apply", "--merge").stderr
    assert review_env.host(f"test -x a.txt; {ENDS}") == "theirs\nmine\n"


@pytest.mark.parametrize(
    ("script", "on_host", "reason"),
    [
        pytest.param(THEIRS, "sed -i 1s/.*/mine/ a.txt", "the edits overlap", id="overlap"),
        pytest.param("rm a.txt", MINE, "only edits to a file", id="deleted"),
        pytest.param(THEIRS, r"printf '\0' >> a.txt", "has a NUL", id="binary"),
        pytest.param(THEIRS, "chmod u+s a.txt", "setuid", id="setuid"),
    ],
)
def test_if_one_file_cannot_be_merged_nothing_is_applied(env, script, on_host, reason):
    env.host("seq 30 | tee a.txt b")
    changes = under_review(env.work, f"{script}; sed -i 1d b")
    env.host(f"{on_host}; echo mine >> b")
    before = snapshot(env.work)
    with pytest.raises(SandboxError, match=f"1 conflict\n  a.txt: .*{reason}"):
        changes.apply(merge=True)
    assert snapshot(env.work) == before
    assert changes.apply(merge=True, overwrite=True).merged == ("b",)


@pytest.mark.parametrize("first", ["merge", "overwrite"])
def test_after_an_undo_the_conflict_stands_again(env, first):
    env.host("seq 30 > a.txt")
    changes = under_review(env.work, THEIRS)
    env.host(MINE)
    changes.apply(**{first: True})
    changes.undo()
    assert env.host(ENDS) == "1\nmine\n"
    with pytest.raises(SandboxError, match="1 conflict"):
        changes.apply()
    changes.apply(merge=True)
    assert env.host(ENDS) == "theirs\nmine\n"


def test_an_edit_made_during_a_run_is_merged_if_git_has_what_the_run_started_from(review_env):
    review_env.host(TRACKED)
    beside(review_env, THEIRS, MINE).apply(merge=True)
    assert review_env.host(ENDS) == "theirs\nmine\n"


@pytest.mark.parametrize(
    "setup",
    [
        pytest.param("seq 30 > a.txt", id="untracked"),
        pytest.param(f"{TRACKED}; sed s/15/xx/ a.txt > ../x; cat ../x > a.txt", id="modified"),
        pytest.param(
            r"echo '* text' > .gitattributes; seq 30 | sed 's/$/\r/' > a.txt; git init -q; git add -A",
            id="crlf",
        ),
    ],
)
def test_an_edit_made_during_a_run_is_not_merged_from_a_guess(review_env, setup):
    review_env.host(setup)
    changes = beside(review_env, THEIRS, MINE)
    with pytest.raises(SandboxError, match="started from is not known"):
        changes.apply(merge=True)


def test_rewriting_a_tracked_file_with_the_same_content_during_a_run_is_no_conflict(review_env):
    review_env.host(TRACKED)
    beside(review_env, THEIRS, f"{MINE}; git checkout -q a.txt").apply()
    assert review_env.host(ENDS) == "theirs\n30\n"
