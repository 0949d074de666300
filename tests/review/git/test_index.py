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
