import errno
import itertools
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest
from review.helpers import interrupt, under_review
from support.env import COMMAND, ok, put, wait_for
from support.trees import snapshot

from sandbox import Sandbox, SandboxError
from sandbox.review.conflicts import ConflictChecker
from sandbox.review.store import ChangeStore
from sandbox.review.writer import WorkspaceWriter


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


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 30), marks=pytest.mark.slow)])
def test_review_then_apply_gives_the_same_tree_as_running_in_place(review_env, seeds):
    for seed in seeds:
        reviewed = review_env.work / f"reviewed{seed}"
        review_env.host(f"mkdir {reviewed}; cd {reviewed}; set +e; {random_script(-seed - 1, 40)}\ntrue")
        direct = shutil.copytree(reviewed, review_env.work / f"direct{seed}", symlinks=True)
        before = snapshot(reviewed)
        with Sandbox(workspace=direct) as box:
            box.run(["sh", "-c", random_script(seed, 30)])
        changes = under_review(reviewed, random_script(seed, 30), check=False)
        assert snapshot(reviewed) == before, seed
        changes.apply(flagged=True)
        assert snapshot(reviewed) == snapshot(direct) != before, seed
        changes.undo()
        assert snapshot(reviewed) == before, seed


def test_commits_are_applied_beside_the_users_own_unless_the_branch_moved(review_env):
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
    assert result.returncode == 125 and "refs/heads/main: it was changed outside" in result.stderr


def test_undo_takes_commits_back_and_leaves_their_objects(review_env):
    review_env.repo()
    ok(review_env.sh("echo two > a.txt; git commit -qam second"))
    ok(review_env.cli("apply", "last"))
    review_env.host("git branch later")
    ok(review_env.cli("apply", "--undo", "last"))
    assert review_env.host("git show later:a.txt") == "two\n"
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
    if who == "the run":
        (review_env.work / "folder").symlink_to(outside.parent)
    else:
        put(review_env.work / "folder/a", "before")
    ok(review_env.sh("rm -r folder; mkdir folder; echo evil > folder/a"))
    if who == "the host":
        shutil.rmtree(review_env.work / "folder")
        (review_env.work / "folder").symlink_to(outside.parent)
    result = review_env.cli("apply", "last", "--overwrite", "--flagged")
    if who == "the run":
        assert (review_env.work / "folder/a").read_text() == "evil\n"
    else:
        assert "its folder folder is a symlink now" in result.stderr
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
            assert sorted(snapshot(folder)) == ["a", "d", "d/b", "gone", "l"]
            assert (folder / "l").read_text() == "new\n"
        changes.undo()
        assert snapshot(folder) == before


def test_on_a_terminal_a_run_ends_with_a_choice(review_env):
    terminal = review_env.terminal(*review_env.exec_args("sh", "-c", "echo new > a"))
    terminal.expect("apply / show diff / keep / discard?")
    terminal.type("s\n")
    terminal.expect("+new")
    terminal.expect("discard?")
    terminal.type("a\n")
    assert terminal.wait() == 0 and (review_env.work / "a").read_text() == "new\n"


def test_an_interrupted_apply_is_finished_whatever_is_named_next(env):
    changes = under_review(env.work, "echo new > a; echo new > b")
    interrupt(changes.apply)
    put(env.work / f".sandbox-{changes.run}.draft", "left by a kill")
    assert changes.apply("a").paths == ("a", "b") and sorted(os.listdir(env.work)) == ["a", "b"]


def test_an_interrupted_undo_must_be_finished_before_the_next_apply(env):
    put(env.work / "a", "old")
    changes = under_review(env.work, "echo new > a")
    changes.apply()
    interrupt(changes.undo)
    with pytest.raises(SandboxError, match="an undo was cut short"):
        changes.apply()
    changes.undo()
    assert (env.work / "a").read_text() == "old" and changes.apply().paths == ("a",)


@pytest.mark.parametrize("script", ["echo new > a", "rm a"], ids=["replace", "delete"])
def test_an_edit_that_comes_after_the_conflict_check_is_not_lost(env, monkeypatch, script):
    put(env.work / "a", "old")
    changes, check = under_review(env.work, script), ConflictChecker.check

    def check_then_edit(*arguments):
        state = check(*arguments)
        put(env.work / "a", "the user's edit")
        return state

    monkeypatch.setattr(ConflictChecker, "check", check_then_edit)
    with pytest.raises(SandboxError, match="it changed just now"):
        changes.apply()
    assert snapshot(env.work) == {"a": ("-rw-r--r--", b"the user's edit")}


def test_a_backup_does_not_change_with_another_hard_link_to_the_file(env):
    env.host("echo old > a; ln a ../other")
    changes = under_review(env.work, "rm a")
    changes.apply()
    env.host("echo NEW > ../other")
    changes.undo()
    assert (env.work / "a").read_text() == "old\n"


def test_the_backup_and_the_manifest_reach_the_disk_before_a_file_is_replaced(env, monkeypatch):
    put(env.work / "a", "old")
    changes, synced = under_review(env.work, "echo new > a"), set()
    store = ChangeStore(changes.run)

    def rename(source, target, *, src_dir_fd, dst_dir_fd):
        needed = [*store.blobs.folder.iterdir(), store.folder / "held.json", store.folder, env.work / source]
        assert len(needed) == 5 and [path for path in needed if path.stat().st_ino not in synced] == []
        os.replace(source, target, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)

    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "rename", rename)
    changes.apply()
    assert (env.work / "a").read_text() == "new\n"


def test_the_repository_is_valid_after_every_step_of_an_apply(env, monkeypatch):
    env.repo()
    env.host("git branch old; git pack-refs --all; git commit -qm second --allow-empty; git branch -f old")
    script = "git branch -qD old; echo two > a.txt; git commit -qam third"
    changes, put_file, seen = under_review(env.work, script), WorkspaceWriter._put, set()

    def put_and_check(*arguments):
        seen.add(env.host("git fsck --no-dangling --no-reflogs; git branch --format='%(subject)' -l old"))
        put_file(*arguments)

    monkeypatch.setattr(WorkspaceWriter, "_put", put_and_check)
    changes.apply()
    assert seen == {"second\n", ""}, "the branch must never fall back to its packed value"


def test_nothing_is_applied_to_a_workspace_that_was_swapped_for_a_symlink(env):
    workspace = put(env.work / "parent/project/a", "old").parent
    changes = under_review(workspace, "echo new > b")
    env.host("mv parent moved; ln -s moved parent")
    with pytest.raises(SandboxError, match="has been moved or removed"):
        changes.apply()
    env.host("rm parent; mv moved parent")
    assert changes.apply().paths == ("b",)


def test_two_applies_at_once_take_turns(env, monkeypatch):
    env.host("echo old | tee a b")
    first, second = (under_review(env.work, f"echo {name} | tee a b") for name in ("first", "second"))
    put_file, others = WorkspaceWriter._put, []

    def put_beside_another(*arguments):
        if not others:
            others.append(subprocess.Popen([COMMAND, "apply", second.run], stderr=subprocess.PIPE, text=True))
            waiting = f"-> FLOCK  ADVISORY  WRITE {others[0].pid} "
            wait_for(lambda: others[0].poll() is not None or waiting in Path("/proc/locks").read_text())
        put_file(*arguments)

    monkeypatch.setattr(WorkspaceWriter, "_put", put_beside_another)
    first.apply()
    assert "2 conflicts" in others[0].communicate()[1] and env.host("cat a b") == "first\nfirst\n"


def test_an_undo_mends_a_half_applied_run_that_the_user_has_edited_since(env):
    env.host("echo old | tee a b; mkdir sub")
    changes = under_review(env.work, "rm a; echo new | tee b sub/c")
    interrupt(changes.apply)
    put(env.work / "b", "mine\n")
    put(env.work / f"sub/.sandbox-{changes.run}.draft", "left by a kill")
    assert changes.undo() == ("a", "sub/c") and env.host("cat a b; ls -A sub") == "old\nmine\n"
    changes.discard()


def test_prune_keeps_a_half_applied_run_and_one_that_it_cannot_read(env):
    put(env.work / "a", "precious")
    half, damaged = (under_review(env.work, script) for script in ("rm a; touch b", "touch c"))
    under_review(env.work, "touch d")
    interrupt(half.apply)
    put(env.state / "held" / damaged.run / "held.json", "{")
    for dry_run in (["--dry-run"], []):
        result = env.cli("prune", "--older-than", "0s", "--held", *dry_run)
        assert result.returncode == 125 and "half applied" in result.stderr and " 1 run " in result.stderr
    half.undo()
    assert (env.work / "a").read_text() == "precious"


def test_a_commit_that_comes_after_the_conflict_check_is_not_lost(env, monkeypatch):
    env.repo()
    changes, check_all = under_review(env.work, "git commit -qm run --allow-empty"), ConflictChecker.check_all

    def check_then_commit(checker):
        states = check_all(checker)
        env.host("id=$(git commit-tree -p HEAD -m mine HEAD:); echo $id > .git/refs/heads/main")
        return states

    monkeypatch.setattr(ConflictChecker, "check_all", check_then_commit)
    with pytest.raises(SandboxError, match="it changed just now"):
        changes.apply()
    assert env.host("git log -1 --format=%s") == "mine\n"


def test_undo_restores_what_overwrite_replaced_in_the_index_and_removes_the_folders_that_it_made(env):
    env.repo()
    os.mkdir("gone")
    changes = under_review(env.work, "touch gone/a; echo run > b; git add b; rm b")
    env.host("rmdir gone; echo mine > b; git add b")
    changes.apply(overwrite=True)
    assert env.host("git show :b; ls gone") == "run\na\n"
    changes.undo()
    assert env.host("git show :b; ls") == "mine\na.txt\nb\n" and len(changes.summary()["conflicts"]) == 2


def test_a_folder_that_cannot_be_renamed_is_explained_and_the_cure_works(review_env):
    review_env.host("mkdir old; touch old/a")
    review_env.repo()
    result = review_env.sh("git mv old new || { mv old new && git add -A old new; }")
    assert ("mv OLD NEW && git add -A OLD NEW" in result.stderr) == (
        "SANDBOX_OVERLAY" not in review_env.environ
    )
    ok(review_env.cli("apply"))
    assert review_env.host("git status -s") == "R  old/a -> new/a\n"


def test_a_clone_by_hard_links_works_or_is_explained(review_env):
    review_env.repo()
    result = review_env.sh("git clone -q . copy")
    assert (result.returncode == 0) != ("git clone --no-hardlinks" in result.stderr)
