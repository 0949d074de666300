"""Property tests of the two promises of review. REVIEW_SEEDS sets how many seeds each one tries."""

import os
from contextlib import suppress

import pytest
from review.helpers import under_review
from review.random_runs import HOSTILE, SETUP, STORAGE, USER, all_objects, git, marks, script
from support.trees import snapshot

from sandbox import Policy, Sandbox
from sandbox.review.conflict_error import ConflictError

COUNT = int(os.environ.get("REVIEW_SEEDS", "4"))
seeds = pytest.mark.parametrize(
    "seeds", [range(start, min(start + 8, COUNT)) for start in range(0, COUNT, 8)], ids=str
)
GIT_STATE = "git for-each-ref; git symbolic-ref HEAD; git ls-files --stage; git stash list --format=%H"


def workspace_for(env, seed):
    older = "".join(f"mkdir older{n}; echo user-older-{n}- > older{n}/f; " for n in "057")
    env.host(f"mkdir -p {seed}/w; cd {seed}; {older} cd w; {SETUP}")
    return env.work / f"{seed}/w"


def run_beside_user(env, workspace, seed, run_forms, user_forms, steps):
    """The user works between two parts of the run, and again after it."""
    with Sandbox(Policy(filesystem={"review": True}), workspace) as box:
        for part in "ab":
            box.run(["sh", "-c", script(run_forms, "run", f"{seed}{part}", steps)])
            if part == "b":
                box.close()
            env.host(f"cd {workspace}\n{script(user_forms, 'user', f'{seed}{part}', 2)}")
    return box.changes


def differences(before, after):
    return {
        path: "added" if path not in before else "changed" if path in after else "deleted"
        for path in before | after
        if before.get(path) != after.get(path)
    }


def apply_and_compare(changes, workspace, seed, *, flagged, **options):
    """Apply, and check that exactly the listed paths differ, and that all that the run wrote there was shown."""
    summary, shown, before = changes.summary(), changes.diff(), snapshot(workspace, skip=())
    objects = all_objects(workspace)
    changes.apply(flagged=flagged, **options)
    after = snapshot(workspace, skip=())
    listed = {each["path"]: each["status"] for each in summary["writes"] if flagged or not each["flagged"]}
    assert differences(before, after) == listed, seed
    folded = tuple(f"{folder['path']}/" for folder in summary["ignored"])
    assert {folder.rstrip("/") for folder in folded} <= {"ignored"}, seed
    written = [(path, after.get(path)) for path in listed if not path.startswith(folded)]
    is_unchecked = any("no commit" in flag["reason"] for flag in summary["flagged"]) and flagged
    written += [] if is_unchecked else [all_objects(workspace)]
    unseen = marks("run", written) - marks("run", shown, before, objects)
    assert not unseen and not [path for path in listed if "__pycache__" in path], seed
    assert "error" not in git(workspace, "git fsck --no-dangling 2>&1") or flagged, seed


@seeds
def test_apply_changes_exactly_what_the_diff_lists(review_env, seeds):
    for seed in seeds:
        workspace = workspace_for(review_env, seed)
        before = snapshot(workspace), git(workspace, GIT_STATE)
        changes = under_review(workspace, f"echo x > x\n{script(HOSTILE, 'run', seed, 14)}")
        apply_and_compare(changes, workspace, seed, flagged=False)
        if changes:
            apply_and_compare(changes, workspace, seed, flagged=True)
        assert not changes, seed
        changes.undo()
        assert (snapshot(workspace), git(workspace, GIT_STATE)) == before, seed


@seeds
def test_nothing_that_the_user_does_meanwhile_is_lost(review_env, seeds):
    applied = 0
    for seed in seeds:
        workspace = workspace_for(review_env, seed)
        changes = run_beside_user(review_env, workspace, seed, ["echo x > x", *HOSTILE], USER, 3)
        if not changes:
            continue

        def users_work(workspace=workspace):
            history = git(
                workspace, "git log -p --all $(git stash list --format=%H); git tag -n; git diff --cached"
            )
            return marks("user", snapshot(workspace)), marks("user", history)

        before, work = (snapshot(workspace), git(workspace, GIT_STATE)), users_work()
        try:
            apply_and_compare(changes, workspace, seed, flagged=False, merge=True)
        except ConflictError:
            assert (snapshot(workspace), git(workspace, GIT_STATE)) == before, seed
            with suppress(ConflictError):
                apply_and_compare(changes, workspace, seed, flagged=False, overwrite=True)
        else:
            assert all(old <= new for old, new in zip(work, users_work(), strict=True)), seed
            applied += 1
        if (snapshot(workspace), git(workspace, GIT_STATE)) != before:
            changes.undo()
        assert (snapshot(workspace), git(workspace, GIT_STATE)) == before, seed
    assert applied, "every seed ended in a conflict"


@seeds
def test_how_git_stores_things_makes_no_conflict_and_no_difference(review_env, seeds):
    # Under an overlay, the run's own git fails to replace a folder of refs that the user's has removed.
    forms = [form for form in HOSTILE if "--prune" not in form and "deep" not in form] + STORAGE * 2
    for seed in seeds:
        results = []
        for name, user_forms in (("alone", ["true"]), ("beside", STORAGE)):
            workspace = workspace_for(review_env, f"{name}{seed}")
            changes = run_beside_user(review_env, workspace, seed, forms, user_forms, 4)
            if changes:
                assert changes.summary()["conflicts"] == [], seed
                changes.apply()
            refs = git(workspace, "git for-each-ref --format='%(refname) %(subject)' refs/heads refs/tags")
            results.append((snapshot(workspace), refs))
        assert results[0] == results[1], seed
