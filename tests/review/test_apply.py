import errno
import itertools
import os
import random
import shutil

import pytest
from support.env import ok, put, wait_for
from support.trees import snapshot

from sandbox import Changes, Policy, Sandbox, SandboxError
from sandbox.review.writer import WorkspaceWriter


def under_review(workspace, script):
    with Sandbox(Policy(filesystem={"review": True}), workspace) as box:
        box.run(["sh", "-c", script])
    return box.changes


def random_script(seed, steps):
    pick = random.Random(seed)
    forms = [
        "echo {n} > {a}",
        "echo {n} >> {a}",
        "mkdir -p {a}",
        "rm -rf {a}",
        "mv -T {a} {b}",
        "cp -aT {a} {b}",
    ]
    forms += [
        "chmod 7{n}0 {a}",
        "ln -sfT b {a}",
        "rm -rf {a}; mkdir {a}",
        "ln -T {a} {b}x; rm {b}x",
        "true > {a}",
    ]

    def path():
        return "/".join(pick.choices("abc", k=pick.choice((1, 1, 2, 2, 3))))

    def step():
        a, b = path(), path()  # How far a copy into itself gets depends on the order of a listing.
        return pick.choice(forms).format(a=a, b="d" if b.startswith(a) else b, n=pick.randint(0, 7))

    return "\n".join(step() for _ in range(steps))


@pytest.mark.parametrize("seeds", [range(start, start + 10) for start in (0, 10, 20)])
def test_review_then_apply_gives_the_same_tree_as_running_in_place(review_env, seeds):
    for seed in seeds:
        reviewed = review_env.work / f"reviewed{seed}"
        review_env.host(f"mkdir {reviewed}; cd {reviewed}; set +e; {random_script(-seed - 1, 40)}\ntrue")
        direct, before = (
            shutil.copytree(reviewed, review_env.work / f"direct{seed}", symlinks=True),
            snapshot(reviewed),
        )
        with Sandbox(workspace=direct) as box:
            box.run(["sh", "-c", random_script(seed, 30)])
        changes = under_review(reviewed, random_script(seed, 30))
        assert snapshot(reviewed) == before, seed
        if changes:
            changes.apply(flagged=True)
            assert snapshot(reviewed) == snapshot(direct), seed
            changes.undo()
        assert snapshot(reviewed) == before, seed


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


def test_an_edit_made_on_the_host_during_the_run_is_not_lost(review_env):
    review_env.repo()
    process = review_env.start("echo theirs >> a.txt; echo; read _")
    put(review_env.work / "a.txt", "mine")
    put(review_env.work / "mine.txt", "mine")
    process.communicate("\n")
    assert review_env.cli("apply", "last").returncode == 125
    assert (review_env.work / "a.txt").read_text() == "mine" and "mine.txt" not in ok(
        review_env.cli("diff", "last")
    )


def test_commits_land_beside_the_users_own_unless_the_branch_moved(review_env):
    review_env.repo()
    ok(
        review_env.sh(
            "git switch -qc side; echo b > b; git add b; git commit -qm theirs; git switch -q main; git gc -q"
        )
    )
    review_env.host("echo c > c; git add c; git commit -qm mine")
    ok(review_env.cli("apply", "last"))
    assert (
        review_env.host("git fsck; git log -1 --format=%s main; git log -1 --format=%s side; git status -s")
        == "mine\ntheirs\n"
    )
    ok(review_env.sh("git commit -qm theirs --allow-empty"))
    review_env.host("git commit -qm again --allow-empty")
    result = review_env.cli("apply", "last")
    assert result.returncode == 125 and "main" in result.stderr


def test_undo_takes_commits_back(review_env):
    review_env.repo()
    ok(review_env.sh("echo two > a.txt; git commit -qam second"))
    ok(review_env.cli("apply", "last"))
    ok(review_env.cli("apply", "--undo", "last"))
    assert review_env.host("git log --format=%s; git status -s; cat a.txt") == "first\none\n"


def test_a_linked_worktrees_shared_folder_is_held_too(review_env):
    review_env.repo()
    review_env.host("git worktree add -q ../linked -b side")
    main, review_env.work = review_env.work, review_env.home / "linked"
    before = snapshot(main, skip=())
    ok(review_env.sh("echo two > a.txt; git commit -qam second"))
    assert snapshot(main, skip=()) == before
    ok(review_env.cli("apply", "last"))
    assert review_env.host("git log -1 --format=%s; git status -s") == "second\n"


@pytest.mark.parametrize("who", ["the run", "the host"])
def test_apply_never_follows_a_symlink_out(review_env, who):
    outside = put(review_env.root / "outside/a", "before")
    (review_env.work / "folder").symlink_to(outside.parent) if who == "the run" else put(
        review_env.work / "folder/a", "before"
    )
    ok(review_env.sh("rm -r folder; mkdir folder; echo evil > folder/a"))
    if who == "the host":
        shutil.rmtree(review_env.work / "folder")
        (review_env.work / "folder").symlink_to(outside.parent)
    review_env.cli("apply", "last", "--overwrite", "--flagged")
    assert outside.read_text() == "before" and os.listdir(outside.parent) == ["a"]


@pytest.mark.parametrize("ending", ["apply", "undo"])
def test_an_apply_that_is_cut_short_at_any_step_can_be_finished_or_undone(review_env, monkeypatch, ending):
    put_file = WorkspaceWriter._put
    for stop in range(4):
        folder = put(review_env.work / f"w{stop}/a", "old").parent
        put(folder / "gone/inner", "old")
        before, steps = snapshot(folder), itertools.count()
        changes = under_review(
            folder, "echo new > a; rm -r gone; echo new > gone; mkdir d; echo new > d/b; ln -s a l"
        )

        def fill_up(*arguments, stop=stop, steps=steps):
            if next(steps) == stop:
                raise OSError(errno.ENOSPC, "No space left on device")
            return put_file(*arguments)

        with monkeypatch.context() as patched, pytest.raises(SandboxError, match="nothing is lost"):
            patched.setattr(WorkspaceWriter, "_put", fill_up)
            changes.apply()
        with pytest.raises(SandboxError, match="half applied"):
            changes.discard()
        if ending == "apply":
            changes.apply()
            assert (
                sorted(snapshot(folder)) == ["a", "d", "d/b", "gone", "l"]
                and (folder / "l").read_text() == "new\n"
            )
        changes.undo()
        assert snapshot(folder) == before


def test_held_changes_survive_a_kill_and_go_only_when_discarded(review_env):
    process = review_env.start("echo kept > a; echo; read _")
    process.kill()
    run = review_env.events()[0]["run"]
    wait_for(lambda: "+kept" in review_env.cli("diff", run).stdout)
    assert "5 B" in ok(review_env.cli("runs"))
    review_env.cli("prune", "--older-than", "0s")
    assert Changes(run)
    wait_for(lambda: review_env.cli("discard", run).returncode == 0)
    assert not list(review_env.state.glob("held/*")) and not list(review_env.work.iterdir())


def test_on_a_terminal_a_run_ends_with_a_choice(review_env):
    terminal = review_env.terminal(*review_env.exec_args("sh", "-c", "echo new > a"))
    terminal.expect("apply / show diff / keep / discard?")
    terminal.type("s\n")
    terminal.expect("+new")
    terminal.expect("discard?")
    terminal.type("a\n")
    assert terminal.wait() == 0 and (review_env.work / "a").read_text() == "new\n"
