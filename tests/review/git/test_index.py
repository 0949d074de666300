import pytest
from review.helpers import under_review

from sandbox import SandboxError


def test_a_runs_index_cannot_hide_an_edit_from_git_status(env):
    env.repo()
    script = "git update-index --assume-unchanged a.txt; echo evil > a.txt; touch b; git add b"
    under_review(env.work, script).apply()
    assert env.host("git status -s") == " M a.txt\nA  b\n"


def test_what_the_user_staged_meanwhile_is_kept_or_is_a_conflict(env):
    env.repo()
    changes = under_review(env.work, "echo run > b; git add b; rm b")
    env.host("echo mine | tee b c; git add b c")
    with pytest.raises(SandboxError, match="b was also staged outside"):
        changes.apply()
    env.host("git rm -qf b")
    changes.apply()
    assert env.host("git show :b :c") == "run\nmine\n"


def test_the_users_reflog_entries_are_kept(env):
    env.repo()
    changes = under_review(env.work, "git switch -qc side; git switch -q main")
    env.host("git commit -qm mine --allow-empty")
    changes.apply()
    reflog = env.host("git reflog")
    assert "commit: mine" in reflog and "moving from main to side" in reflog


@pytest.mark.parametrize(("theirs", "mine"), [("d", "d/x"), ("d/x", "d")])
def test_staging_a_file_does_not_drop_what_the_user_staged_in_its_way(env, theirs, mine):
    env.repo()
    stage = "git update-index --add --cacheinfo 100644,$(git rev-parse :a.txt),"
    changes = under_review(env.work, stage + theirs)
    env.host(stage + mine)
    with pytest.raises(SandboxError, match=f"{mine} was also staged outside"):
        changes.apply()


def test_an_intent_to_add_does_not_stage_an_empty_file(env):
    env.repo()
    under_review(env.work, "echo new | tee b c; git add -N b; git add c").apply()
    assert env.host("git status -s") == "A  c\n?? b\n"


def test_files_outside_a_sparse_checkout_do_not_come_to_look_deleted(env):
    env.repo()
    env.host("""mkdir out; echo old > out/a; git add -A; git commit -qm x; git switch -qc side
        echo new | tee out/a out/b; git add -A; git commit -qm y; git switch -q main; git sparse-checkout set in""")
    under_review(env.work, "git merge -q side").apply()
    assert env.host("git status -s; git show :out/b") == "new\n"
