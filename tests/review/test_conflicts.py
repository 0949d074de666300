import os

import pytest
from review.helpers import under_review
from support.env import ok, put
from support.trees import snapshot

from sandbox import Changes, SandboxError


def conflicts(changes):
    return {conflict["path"]: conflict["reason"] for conflict in changes.summary()["conflicts"]}


def test_a_conflict_applies_nothing_and_is_named(review_env):
    review_env.repo()
    ok(review_env.sh("echo theirs > a.txt; echo new > b.txt"))
    put(review_env.work / "a.txt", "mine")
    result = review_env.cli("apply", "last")
    assert result.returncode == 125 and "a.txt" in result.stderr and not (review_env.work / "b.txt").exists()
    ok(review_env.cli("apply", "last", "b.txt"))
    ok(review_env.cli("apply", "last", "--overwrite"))
    assert (review_env.work / "a.txt").read_text() == "theirs\n"
    ok(review_env.cli("apply", "--undo", "last"))
    assert (review_env.work / "a.txt").read_text() == "mine" and not (review_env.work / "b.txt").exists()


def test_each_kind_of_change_made_on_the_host_after_the_run_is_a_conflict(env):
    env.host("for f in edited chmodded deleted untouched; do echo old > $f; done; mkdir gone filled")
    script = "for f in edited chmodded deleted untouched made gone/a; do echo new > $f; done; rmdir filled"
    changes = under_review(env.work, script)
    env.host("echo own > edited; chmod +x chmodded; rm -r deleted gone; echo own | tee made filled/a")
    assert conflicts(changes) == {
        "edited": "it was changed outside since the run",
        "chmodded": "it was changed outside since the run",
        "deleted": "it was deleted outside since the run",
        "made": "it was made outside since the run",
        "gone/a": "its folder gone is gone",
        "filled": "filled/a was put in it outside",
    }


def test_an_edit_made_on_the_host_during_the_run_is_not_lost(review_env):
    review_env.host("mkdir swapped ../spare; echo old | tee edited deleted untouched swapped/a ../spare/a")
    review_env.host("echo mine > ../spare/a")
    process = review_env.start(
        "for f in edited deleted untouched swapped/a; do echo x >> $f; done; echo; read _"
    )
    review_env.host("echo mine | tee edited mine.txt; rm deleted; mv swapped ..; mv ../spare swapped")
    process.communicate("\n")
    changes, before = Changes("last"), snapshot(review_env.work)
    reason = "it also changed outside while the run was going"
    assert conflicts(changes) == dict.fromkeys(["deleted", "edited", "swapped/a"], reason)
    with pytest.raises(SandboxError, match="3 conflicts"):
        changes.apply()
    assert snapshot(review_env.work) == before and "mine.txt" not in changes.diff()


@pytest.mark.parametrize(
    ("script", "on_host", "reason"),
    [
        pytest.param("echo new > d/a", "rmdir d; echo own > d", "its folder d is a file now", id="parent"),
        pytest.param("rmdir d; echo new > d", "echo own > d/a", "d/a was put in it", id="filled"),
        pytest.param("git branch b", "touch .git/refs/heads/b.lock", "git is using it", id="locked"),
    ],
)
def test_overwrite_does_not_override_a_conflict_that_no_backup_would_cover(env, script, on_host, reason):
    env.repo()
    os.mkdir("d")
    changes = under_review(env.work, script)
    assert conflicts(changes) == {}
    env.host(on_host)
    with pytest.raises(SandboxError, match=f"nothing was applied: 1 conflict\n.*{reason}"):
        changes.apply(overwrite=True)


def test_undo_does_not_replace_what_was_edited_since_the_apply(env):
    changes = under_review(env.work, "echo new > a; echo new > b")
    changes.apply()
    put(env.work / "a", "mine")
    with pytest.raises(SandboxError, match="a: it was changed outside since then"):
        changes.undo()
    assert changes.undo("b") == ("b",) and snapshot(env.work) == {"a": ("-rw-r--r--", b"mine")}


def test_a_conflict_error_escapes_the_names_in_it(env):
    changes = under_review(env.work, "echo new > '\x1b[2J'")
    put(env.work / "\x1b[2J", "mine")
    with pytest.raises(SandboxError) as error:
        changes.apply()
    assert r"\x1b[2J: it was made" in str(error.value)


@pytest.mark.parametrize(("theirs", "mine"), [("a", "a/b"), ("a/b", "a")])
def test_a_branch_whose_name_clashes_with_one_of_the_users_is_a_conflict_though_that_is_packed(
    env, theirs, mine
):
    env.repo()
    changes = under_review(env.work, f"git branch {theirs}")
    env.host(f"git branch {mine}; git pack-refs --all")
    assert conflicts(changes)[f".git/refs/heads/{theirs}"] == f".git/refs/heads/{mine} is in its way"
