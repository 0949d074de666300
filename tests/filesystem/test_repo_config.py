"""A run's changes to a repository's config: the harmless ones are saved, and the others are named."""

import signal

import pytest
from support.env import ok, put, wait_for


@pytest.fixture
def clone(env):
    env.repo()
    env.host("git remote add origin ../none.git; git update-ref refs/remotes/origin/topic HEAD")
    return env


def settings(env):
    return set(env.host("git config --local -l").splitlines())


@pytest.mark.parametrize("review", [False, True])
def test_tracking_is_saved_renamed_and_removed_with_its_branch(clone, review):
    def run(script):
        result = clone.sh(script, ["--review", "-q"] * review)
        assert result.returncode == 0 and (review or result.stderr == ""), result.stderr
        if review:
            assert "flagged" not in ok(clone.cli("apply"))

    before = (clone.work / ".git/config").read_text()
    run("git switch -q topic; git config pull.rebase true; git config --unset pull.rebase")
    assert {"branch.topic.remote=origin", "branch.topic.merge=refs/heads/topic"} <= settings(clone)
    run("git branch -m other")
    assert clone.host("git rev-parse --abbrev-ref other@{u}") == "origin/topic\n"
    run("git switch -q main; git branch -qD other")
    assert (clone.work / ".git/config").read_text() == before


def test_a_sparse_checkout_is_saved(clone):
    clone.host("mkdir x y; touch x/a y/b; git add .; git commit -qm more")
    for script, shown in (("set x", "x"), ("set y", "y"), ("disable", "x y")):
        result = clone.run("git", "sparse-checkout", *script.split())
        assert (result.returncode, result.stderr) == (0, "")
        assert clone.host("git reset -q --hard; git status -s; echo [xy]") == f"{shown}\n"


@pytest.mark.parametrize(
    "setting",
    [
        "core.fsmonitor 'touch ran'",
        "core.hooksPath here",
        "include.path ../more",
        "alias.st '!touch ran'",
        "commit.gpgsign false",
        "push.default matching",
        "push.default upstream",
        "remote.origin.url https://other.example.com/x",
        "remote.origin.fetch '+refs/heads/*:refs/heads/*'",
        "remote.new.url https://other.example.com/x",
        "branch.main.remote ./deep/repository",
        "branch.main.pushRemote https://other.example.com/x",
        "submodule.old.url https://other.example.com/x",
        "submodule.new.url 'ext::sh -c x'",
    ],
)
def test_a_setting_that_the_host_would_obey_holds_only_in_the_run(clone, setting):
    clone.host("git config submodule.old.url https://example.com/old")
    before, key = settings(clone), setting.split()[0]
    result = clone.sh(f"git config user.name Other; git config {setting}; git config {key}", ["-q"])
    assert result.stdout.strip() == setting.split(" ", 1)[1].strip("'")
    assert settings(clone) - before == {"user.name=Other"} and before <= settings(clone)
    assert key.lower() in result.stderr and "--write .git/config" in result.stderr


def test_tracking_of_a_remote_that_is_not_saved_is_not_saved_by_half(clone):
    before = settings(clone)
    ok(
        clone.sh(
            "git remote add new ../x; git update-ref refs/remotes/new/main HEAD; git branch -qu new/main"
        )
    )
    assert settings(clone) == before


def test_a_remote_that_is_renamed_by_half_is_finished_outside(clone):
    before = settings(clone)
    said = clone.run("git", "remote", "rename", "origin", "up").stderr
    assert "remote.origin.url" in said and "half done" in said and settings(clone) == before
    assert clone.host("git remote rename origin up; git remote; git branch -r").split() == ["up", "up/topic"]


def test_a_new_worktree_config_cannot_redirect_the_users_remote(clone):
    script = "git config extensions.worktreeConfig true; git config --worktree remote.origin.pushurl ./evil"
    assert "config.worktree" in clone.sh(f"{script}; git config --worktree index.sparse true").stderr
    clone.host("git config extensions.worktreeConfig true")
    assert clone.host("git remote get-url --push origin; git config index.sparse") == "../none.git\ntrue\n"


@pytest.mark.parametrize("copy", ["ln -s {other} $c", "mkfifo $c", "echo '[user]name=\"Other' > $c", "true"])
def test_a_private_copy_that_is_no_config_changes_nothing(clone, copy):
    before, other = settings(clone), put(clone.home / "other", "[user]\nname = Private\n")
    result = clone.sh(f"c=$(readlink .git/config); rm -f $c; {copy.format(other=other)}; chmod 0 ${{c%/*}}")
    assert settings(clone) == before and "were not saved" in result.stderr


def test_a_config_that_the_user_protects_gets_no_copy(clone):
    assert clone.run("git", "config", "user.name", "Other", flags=["--hide", "*.x"]).returncode == 0
    put(clone.work / "sandbox.toml", 'filesystem.protect = [".git/config"]')
    assert clone.run("git", "config", "user.name", "Third").returncode != 0
    assert "user.name=Other" in settings(clone)


def test_a_config_with_a_second_name_is_not_written_through(clone):
    clone.host("ln .git/config ../other-config")
    before = settings(clone)
    assert clone.run("git", "config", "user.name", "Other").returncode != 0 and settings(clone) == before


def test_what_the_user_sets_meanwhile_stays(clone):
    process = clone.start("git config user.name Run; git config pull.ff only; echo set; read go")
    clone.host("git config user.name User; git config core.pager less")
    assert "changed outside meanwhile: user.name" in process.communicate("\n")[1]
    assert {"user.name=User", "core.pager=less", "pull.ff=only"} <= settings(clone)


def test_saving_does_not_unguard_the_config_in_another_run(clone):
    inode = (clone.work / ".git/config").stat().st_ino
    ok(clone.run("git", "switch", "-q", "topic"))
    assert (clone.work / ".git/config").stat().st_ino == inode and "branch.topic.remote=origin" in settings(
        clone
    )


def test_a_locked_config_is_left_alone_and_the_run_says_so(clone):
    put(clone.work / ".git/config.lock", "")
    assert "config.lock is in the way" in clone.run("git", "config", "user.name", "Other").stderr
    assert "user.name=Other" not in settings(clone) and (clone.work / ".git/config.lock").exists()


def test_tracking_is_saved_after_the_launcher_is_killed(clone):
    clone.start("git switch -q topic; echo done; sleep 60")
    clone.launcher().send_signal(signal.SIGKILL)
    assert wait_for(lambda: "branch.topic.remote=origin" in settings(clone))


def test_a_copy_of_the_repository_gets_a_config_of_its_own(clone):
    result = clone.sh("mkdir copy; cp -a .git a.txt copy")
    assert result.stderr == "" and not (clone.work / "copy/.git/config").is_symlink()
    assert clone.host("git -C copy remote") == "origin\n"


def test_a_preference_that_is_saved_is_named(clone):
    result = clone.sh("cp -a . /tmp/copy; cd /tmp/copy; git config user.email test@example.com", ["-q"])
    assert "changed these settings in .git/config: user.email" in result.stderr


def test_the_config_cannot_be_grown_until_later_runs_cannot_read_it(clone):
    before = settings(clone)
    grow = "for n in 1 2 3 4 5 6; do git config branch.b$n.description $(printf %0100000d 0); done"
    assert "larger than 512 KiB" in clone.sh(grow).stderr and settings(clone) == before


def test_a_worktree_config_cannot_move_the_working_tree_away_from_its_hooks(clone):
    clone.host("mkdir hooks; git config core.hooksPath hooks")
    script = (
        "mkdir other; echo 'gitdir: ../.git' > other/.git; git config extensions.worktreeConfig true; "
        "git config --worktree core.worktree ../other"
    )
    assert "config.worktree" in clone.sh(script).stderr
    assert "other" not in (clone.work / ".git/config.worktree").read_text()
    assert clone.host("git rev-parse --show-toplevel") == f"{clone.work}\n"


@pytest.mark.parametrize("review", [[], ["--review"]])
@pytest.mark.parametrize(("dormant", "is_saved"), [("fsmonitor = evil", False), ("sparseCheckout", True)])
def test_a_worktree_config_that_git_ignores_is_not_brought_into_force(clone, review, dormant, is_saved):
    put(clone.work / ".git/config.worktree", f"[core]\n{dormant}\n")
    ok(clone.run("git", "config", "extensions.worktreeConfig", "true", flags=review))
    if review:
        clone.cli("apply")
    assert ("extensions.worktreeconfig=true" in settings(clone)) == is_saved


def test_two_runs_cannot_redirect_a_worktrees_push(clone):
    clone.host("git config extensions.worktreeConfig true")
    clone.sh(
        "git worktree add -q wt; git -C wt config --worktree remote.origin.pushurl ./evil; "
        "cd .git/worktrees/wt; rm commondir; cp ../../config ."
    )
    ok(clone.sh("echo ../.. > .git/worktrees/wt/commondir"))
    assert clone.host("git -C wt remote get-url --push origin") == "../none.git\n"


@pytest.mark.parametrize("place", ["project", "worktrees/project"])
def test_a_new_submodule_can_have_a_sparse_checkout(clone, place):
    (clone.home / "worktrees").mkdir()
    clone.work = clone.work.rename(clone.home / place)
    script = "git -c protocol.file.allow=always submodule -q add $PWD lib; git -C lib sparse-checkout set x"
    assert "quarantined" not in clone.sh(script).stderr
    assert clone.host("git -C lib rev-parse --show-toplevel") == f"{clone.work}/lib\n"
