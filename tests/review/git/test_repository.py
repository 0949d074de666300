import os

import pytest
from review.helpers import flags, under_review
from review.random_runs import all_objects
from support.trees import snapshot

from sandbox import SandboxError


@pytest.mark.parametrize("storage", ["true", "git gc -q", "git repack -qadk"])
def test_only_the_objects_that_refs_and_the_index_reach_are_applied(env, storage):
    env.repo()
    script = f"""echo loose-secret | git hash-object -w --stdin; echo amended-secret > a.txt; git commit -qam x
        echo committed > a.txt; git commit -q --amend -am x; echo staged > b; git add b; {storage}"""
    assert not under_review(env.work, script).apply().held_back
    assert "secret" not in all_objects(env.work)
    assert env.host("git fsck 2>&1; git show HEAD:a.txt :b") == "committed\nstaged\n"


def test_a_clone_made_in_a_run_is_whole(env):
    env.repo()
    changes = under_review(env.work, "git clone -q --no-local . copy")
    assert not changes.apply().held_back
    assert env.host("cd copy; git fsck 2>&1; git status -s; git log --format=%s") == "first\n"
    env.host("git -C copy branch mine")
    with pytest.raises(SandboxError, match="has refs/heads/mine now"):
        changes.undo()
    env.host("git -C copy branch -qD mine")
    changes.undo()
    assert not os.path.exists("copy")


def test_no_file_lands_under_git_unnamed(env):
    env.repo()
    before = snapshot(env.work / ".git")
    script = """cd .git; rm COMMIT_EDITMSG; mkdir objects/payload logs/payload
        rm logs/refs/heads/main; mkdir logs/refs/heads/main
        cp logs/HEAD logs/refs/heads/main/x; cp refs/heads/main refs/stash
        for f in description hooks/x.sample objects/pack/pack-0.keep FETCH_HEAD sharedindex.0 logs/HEAD; do
            echo payload >> $f; chmod 755 $f
        done
        cp logs/HEAD logs/refs/heads/no-such-branch; touch ../b"""
    changes = under_review(env.work, script)
    assert ".git/description" in changes.summary()["left_out"]
    changes.apply(flagged=True)
    assert snapshot(env.work / ".git") == before and not changes


def test_objects_and_their_folders_get_ordinary_modes(env):
    env.repo()
    under_review(
        env.work,
        "echo two > a.txt; git add a.txt; chmod 777 $(find .git/objects/* -newer a.txt -path '*/f7*')",
    ).apply()
    assert env.host("git show :a.txt; find .git/objects -perm -002 -o -type f -perm /111") == "two\n"


def test_a_folders_unusual_mode_is_shown(env):
    stat = under_review(env.work, "mkdir open plain; touch open/a plain/a; chmod 2777 open").diff(stat=True)
    assert "open/  mode 2777" in stat and "plain/\n" not in stat


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        pytest.param(
            "git tag x $(printf '100644 blob %s\\tnew' $(git rev-parse :a.txt) | git mktree)",
            "in no commit",
            id="tree",
        ),
        pytest.param("git tag -am unseen y; git tag -am x x y; git tag -d y", "in no commit", id="tag"),
        pytest.param("git tag x $(echo unseen | git hash-object -w --stdin)", "in no commit", id="blob"),
        pytest.param(
            "git worktree add -q --detach w; git -C w commit -qm x --allow-empty",
            "new worktree",
            id="worktree",
        ),
        pytest.param(
            "git merge -q --no-ff --no-commit $(git commit-tree -p HEAD -m x HEAD:)", "unfinished", id="merge"
        ),
    ],
)
def test_what_cannot_be_shown_is_flagged_and_is_whole_if_confirmed(env, script, reason):
    env.repo()
    changes = under_review(env.work, script)
    assert reason in flags(changes)[".git"]
    changes.apply(flagged=True)
    env.host("git fsck; git cat-file -e $(cat .git/MERGE_HEAD || cat .git/worktrees/w/HEAD || echo x)")


def test_a_commit_that_needs_a_forged_object_is_held_back(env):
    env.repo()
    script = """echo two > a.txt; git commit -qam x; place() { echo .git/objects/$1 | sed 's|ts/..|&/|'; }
        cp -f $(place $(git rev-parse HEAD~:a.txt)) $(place $(git rev-parse HEAD:a.txt))"""
    assert "could not be checked" in under_review(env.work, script).apply().held_back[".git"]
