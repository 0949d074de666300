import pytest
from review.helpers import copy_layer, flags, under_review
from support.env import put

from sandbox import Changes, SandboxError


def test_only_valid_refs_are_taken_from_a_runs_packed_refs(env):
    env.repo()
    script = """id=$(git rev-parse HEAD)
        for name in refs/heads/good refs/../../escaped hooks/pre-push; do echo $id $name; done > .git/packed-refs
        echo junk refs/heads/junk >> .git/packed-refs"""
    changes = under_review(env.work, script)
    assert flags(changes) == {} and changes.apply().paths == (".git/refs/heads/good",)
    assert not (env.work / ".git/packed-refs").exists()


def test_a_symbolic_ref_must_point_inside_refs(env):
    env.repo()
    script = "cd .git/refs/heads; echo 'ref: refs/heads/main' > good; echo 'ref: refs/../../x' > bad"
    applied = under_review(env.work, script).apply()
    assert applied.paths == (".git/refs/heads/good",) and list(applied.held_back) == [".git/refs/heads/bad"]


def test_a_branch_that_the_user_packs_during_the_run_is_not_deleted(env):
    env.repo()
    head = env.host("git rev-parse HEAD").strip()
    with copy_layer(env.work, "abc") as layer:
        put(layer / ".git/packed-refs", f"{head} refs/heads/side\n")
        env.host("git branch mine; git pack-refs --all")
    Changes("abc").apply()
    assert env.host("git branch --format='%(refname:short)'") == "main\nmine\nside\n"


def test_a_branch_that_both_sides_move_during_the_run_is_a_conflict(env):
    env.repo()
    with copy_layer(env.work, "abc") as layer:
        env.host(f"git -C {layer} commit -qm run --allow-empty; git commit -qm mine --allow-empty")
    assert [conflict["path"] for conflict in Changes("abc").summary()["conflicts"]] == [
        ".git/refs/heads/main"
    ]


def test_refs_that_git_could_not_use_are_not_applied(env):
    env.repo()
    changes = under_review(env.work, "cp .git/refs/heads/main .git/refs/heads/a..b")
    assert list(flags(changes)) == [".git/refs/heads/a..b"]
    script = "for name in x x/y; do echo $(git rev-parse HEAD) refs/tags/$name; done > .git/packed-refs"
    with pytest.raises(SandboxError, match="refs/tags/x is in its way"):
        under_review(env.work, script).apply()
