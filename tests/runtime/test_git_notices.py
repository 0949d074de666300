import pytest
from support.env import SECRET, ok, put

from sandbox import Policy, Sandbox

COMMIT = "git commit -q --allow-empty -m next"
UNSIGNED = "since your signing key stays outside"


@pytest.fixture
def signer(env):
    env.repo()
    env.host(f"git switch -qc ahead; echo b > b; git add b; {COMMIT}; git switch -qc side main")
    env.host("echo c > c; git add c; git commit -qm c; git switch -q main")
    env.host("git config --global commit.gpgSign true; git config --global user.signingKey ABCD1234")
    return env


@pytest.mark.parametrize(
    "script",
    [
        COMMIT,
        "git merge -q --no-ff -m merge ahead",
        "git cherry-pick side",
        "git rebase -q ahead side",
        "git revert --no-edit HEAD",
        f"mkdir -p a/b/c/d; cd a/b/c/d; git init -q; {COMMIT}",
        f"git worktree add -q new; cd new; {COMMIT}",
        f"{COMMIT}; git gc -q",
    ],
)
def test_an_unsigned_commit_is_reported(signer, script):
    result = signer.sh(f"({script}) > /dev/null 2>&1", ["-q"])
    ok(result)
    assert f"{UNSIGNED}: 1 commit" in result.stderr


@pytest.mark.parametrize("overlay", ["0", "1"])
def test_under_review_too_and_not_again_on_resume(signer, overlay):
    signer.environ["SANDBOX_OVERLAY"] = overlay
    assert "to sign, run after the apply" in signer.sh(COMMIT, ["--review"]).stderr
    assert UNSIGNED not in signer.sh("git switch -q ahead", ["--resume", "last"]).stderr


def test_a_run_that_makes_no_commit_hears_nothing_of_signing(signer):
    script = (
        "git merge -q ahead; git switch -q side; echo x > a.txt; git stash -q; git tag v1; git reset -q HEAD~"
    )
    result = signer.sh(script + f"; cd /tmp; git init -q -b main; {COMMIT}")
    assert (ok(result), result.stderr) == ("", "")


def test_old_commits_of_a_deep_repository_and_the_users_own_are_not_the_runs(signer):
    deep = "git init -q a/b/c/d; cd a/b/c/d"
    signer.host(f"{deep}; GIT_COMMITTER_DATE=2020-01-01T00:00:00 {COMMIT} --no-gpg-sign")
    assert signer.sh("cd a/b/c/d; git switch -qc new").stderr == ""
    process = signer.start("echo ready; read line", ["--review"])
    signer.host(f"{COMMIT} --no-gpg-sign")
    assert UNSIGNED not in process.communicate("\n")[1]


def test_patterns_of_secrets_stay_outside_and_a_commit_says_so(env):
    env.repo()
    env.host(f"git config --global secrets.patterns {SECRET}")
    result = env.sh(f"{COMMIT}; git config --list")
    assert SECRET not in ok(result)
    assert "without secrets.patterns" in result.stderr


def test_the_library_has_the_warning(signer, capfd):
    with Sandbox(Policy(), signer.work) as box:
        box.run(["sh", "-c", COMMIT])
    assert UNSIGNED in capfd.readouterr().err


@pytest.mark.parametrize("linked", [False, True], ids=["hooksPath", "symlink"])
def test_a_hook_that_is_out_of_reach_is_named_and_runs_once_granted(env, linked):
    env.repo()
    hook = put(env.home / "hooks/pre-commit", "#!/bin/sh\necho scanned >&2\n", 0o755)
    env.host(f"ln -s {hook} .git/hooks/" if linked else "git config --global core.hooksPath '~/hooks'")
    assert env.sh("git status").stderr == ""
    assert f"to run them: --read {hook.parent}\n" in env.sh(COMMIT).stderr
    assert env.sh(COMMIT, ["--read", hook.parent]).stderr == "scanned\n"


def test_a_repository_made_without_the_template_is_named(env):
    put(env.home / "template/hooks/pre-commit", "#!/bin/sh\n", 0o755)
    env.host("git config --global init.templateDir '~/template'")
    assert f"run outside: git init {env.work}/new" in env.sh("git init -q new").stderr
    assert env.sh(f"cd new; {COMMIT}").stderr == ""


def test_lfs_without_its_hook_or_its_storage_is_named(env):
    env.repo()
    env.host("git lfs install --skip-repo; git config lfs.storage ~/store")
    result = env.sh("git lfs track '*.bin'; seq 99 > a.bin; git add -A; git commit -qm next")
    assert "git-lfs has no pre-push hook" in result.stderr
    assert f"cp -R {env.work}/.git/lfs/objects {env.home}/store" in result.stderr
    assert env.host("find .git/lfs/objects -type f | wc -l") == "1\n"
