import os

from review.helpers import under_review


def test_caches_locks_and_deleted_objects_are_dropped(env):
    env.repo()
    unreachable = env.host("echo mine | git hash-object -w --stdin").strip()
    script = (
        "git branch side; git gc -q --prune=now; git commit-graph write --reachable; touch .git/index.lock"
    )
    applied = under_review(env.work, script).apply()
    assert applied.paths == (".git/refs/heads/side",) and not applied.held_back
    assert not os.path.exists(".git/index.lock") and not os.path.exists(".git/objects/info/commit-graph")
    assert env.host(f"git cat-file blob {unreachable}") == "mine\n"
