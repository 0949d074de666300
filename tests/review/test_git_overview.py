import pytest
from review.helpers import flags, under_review

from sandbox.review.git import history

HIDDEN = "echo unseen >> a.txt"
ON_SIDE = "git switch -qc side; %s; git switch -q main"
CASES = {
    "commit": f"{HIDDEN}; git commit -qam x; git update-index --assume-unchanged a.txt; echo two > a.txt",
    "reverted": f"{HIDDEN}; git commit -qam x; echo two > a.txt; git commit -qam y",
    "other-branch": ON_SIDE % f"{HIDDEN}; git commit -qam x",
    "index": f"{HIDDEN}; git add a.txt; echo two > a.txt",
    "stash": f"{HIDDEN}; git stash -q; echo two > a.txt; git stash -q",
    "merge": ON_SIDE % "git commit -qm x --allow-empty"
    + f"; git merge -q --no-ff --no-commit side; {HIDDEN}; git commit -qam y; echo one > a.txt",
    "reset": "git branch -f old HEAD",
    "ignored": "mkdir out; echo unseen > out/a; git add -f out; git commit -qm x",
    "notes": "git notes add -m unseen",
    "message": "git commit -q --allow-empty -m x -m unseen",
    "tag": "git tag -am unseen v1",
    "reflog": "git update-ref -m unseen refs/heads/side HEAD",
    "thirtieth-commit": f"{HIDDEN}; git commit -qam x; git revert --no-edit HEAD"
    "; for n in $(seq 28); do git commit -qm $n --allow-empty; done",
    "thirtieth-ref": "for n in $(seq 29); do git branch a$n; done; "
    + ON_SIDE % f"{HIDDEN}; git commit -qam x",
}


@pytest.mark.parametrize("case", CASES)
def test_whatever_git_would_hold_is_in_the_diff(env, case):
    env.host("echo out > .gitignore")
    env.repo()
    env.host("git switch -qc old; echo unseen > check; git add check; git commit -qm x; git switch -q main")
    changes = under_review(env.work, CASES[case])
    shown = changes.diff() if case == "reflog" else changes.diff().split("\nreflog ")[0]
    assert flags(changes) == {} and "unseen\n" in shown


def test_a_commit_of_what_the_workspace_gets_is_shown_once(env):
    env.repo()
    changes = under_review(env.work, "echo two > a.txt; ln -s a.txt link; git add -A; git commit -qm x")
    assert changes.summary()["only_in_git"] == [] and changes.diff().count("+two") == 1
    assert "+two" in changes.diff(".git/refs/heads/main")


def test_no_limit_hides_what_a_run_destroys(env):
    env.repo()
    env.host("""for n in 1 2; do echo $n > a.txt; git stash -q; done
        git switch -qc work; git commit -qm mine --allow-empty; git branch twin; git switch -q main""")
    script = (
        "for n in $(seq 30); do git branch a$n; done; git branch -qD work twin; git stash drop -q stash@{1}"
    )
    stat = under_review(env.work, script).diff(stat=True)
    lost = [
        "branch twin: deleted, loses 1 commit",
        "branch work: deleted, loses 1 commit",
        "stash entry: deleted, loses",
    ]
    assert [line for line in lost if line not in stat] == []


def test_a_submodule_that_the_user_ignores_is_shown_in_a_commit(env):
    env.repo()
    stage = "git update-index --add --cacheinfo 160000,{},s; "
    env.host("git config -f .gitmodules submodule.s.path s; git config -f .gitmodules submodule.s.ignore all")
    env.host(f"mkdir s; git add .gitmodules; {stage.format('1' * 40)} git commit -qm sub")
    script = (
        f"echo x > a.txt; git add a.txt; {stage.format('2' * 40)} git commit -qm x; {stage.format('1' * 40)}"
    )
    assert f"+Subproject commit {'2' * 40}" in under_review(env.work, script).diff()


def test_a_stash_of_untracked_files_does_not_show_the_whole_project(env):
    env.repo()
    assert "a.txt" not in under_review(env.work, "touch b; git stash -qu").diff()


def test_commits_that_name_too_many_files_are_flagged(env, monkeypatch):
    monkeypatch.setattr(history, "_MAX_LISTING_BYTES", 1000)
    env.repo()
    assert (
        "too much to read"
        in flags(under_review(env.work, "touch $(seq 20); git add -A; git commit -qm x"))[".git"]
    )
