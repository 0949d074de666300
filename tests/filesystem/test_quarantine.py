"""The quarantine scan, after a script on the host has done what a sandbox could do."""

import os

import pytest
from support.env import put, sandbox_writing

from sandbox.filesystem import git, gitconfig, quarantine

REPO = "git init -q; git commit -q --allow-empty -m first"
DEEP = "a/b/c/d/e"  # Deeper than the scan goes.
GITLINK = f"git init -q {DEEP}; git -C {DEEP} commit -q --allow-empty -m x; git add {DEEP} 2>/dev/null"
# Each case has a script for before the run, one for the run, and the paths that must be quarantined.
CASES = {
    "clean_repository": ("", f"{REPO}; git remote add origin https://example.com/x", ""),
    "clean_worktree": (REPO, "git worktree add -q side", ""),
    "existing_hook": (f"{REPO}; touch .git/hooks/pre-commit; git config core.pager less", "", ""),
    "existing_pointer": ("git init -q ../other; echo 'gitdir: ../other/.git' > .git", "", ""),
    "hook": ("", "git init -q; touch .git/hooks/pre-commit", ".git/hooks/pre-commit"),
    "bare_hook": ("", "git init -q --bare x; touch x/hooks/update", "x/hooks/update"),
    "hooks_link": ("", "git init -q; rm -r .git/hooks; mkdir h; ln -s ../h .git/hooks", ".git/hooks"),
    "pointer": ("git init -q ../other", "echo 'gitdir: ../other/.git' > .git", ".git"),
    "commondir": (REPO, "mkdir x; echo ../x > .git/commondir", ".git/commondir"),
    "modules_link": (REPO, "mkdir x; ln -s ../x .git/modules", ".git/modules"),
    "worktrees_link": (REPO, "mkdir x; ln -s ../x .git/worktrees", ".git/worktrees"),
    "module_link": (REPO, "mkdir x .git/modules; ln -s ../../x .git/modules/a", ".git/modules/a"),
    "worktree_link": (REPO, "mkdir x .git/worktrees; ln -s ../../x .git/worktrees/a", ".git/worktrees/a"),
    "hooks_path": (f"{REPO}; git config core.hooksPath h", "mkdir h", "h"),
    "include": (f"{REPO}; git config include.path ../extra", "touch extra", "extra"),
    "config": ("", "git init -q; git config core.pager x", ".git/config"),
    "worktree_config": (REPO, "git config -f .git/config.worktree core.pager x", ".git/config.worktree"),
    "config_symlink": ("", "git init -q; mv .git/config c; ln -s ../c .git/config", ".git/config"),
    "config_hard_link": ("", "git init -q; ln .git/config c", ".git/config"),
    "config_too_large": ("", "git init -q; yes '#' | head -c 2000000 >> .git/config", ".git/config"),
    "deep_gitlink": (REPO, f"{GITLINK}; git -C {DEEP} config core.fsmonitor x", f"{DEEP}/.git/config"),
    "clean_gitlink": (REPO, GITLINK, ""),
    "dangling_link": ("ln -s later .envrc", "touch later", "later"),
    "config_not_parsed": ("", "git init -q; echo '[' >> .git/config", ".git/config"),
}


@pytest.fixture
def scan_after(env, make_plan):
    """Take the baseline, run a script, and return the result of the quarantine scan."""

    def run(script):
        plan = make_plan()
        before = quarantine.baseline(plan)
        env.host(script)
        return quarantine.quarantine_new_metadata(before, "run")

    return run


@pytest.mark.parametrize("case", CASES)
def test_exactly_the_new_metadata_that_could_run_a_program_is_quarantined(env, scan_after, case):
    setup, script, expected = CASES[case]
    env.host(setup)
    result = scan_after(script)
    assert list(result.quarantined) == [f"{env.work}/{name}" for name in expected.split()]
    for path, destination in result.quarantined.items():
        assert os.path.lexists(destination) and destination.startswith(f"{env.state}/quarantine/run/")
        assert path.endswith(("/config", ".worktree")) or not os.path.lexists(path)


def test_a_quarantined_config_is_replaced_by_its_harmless_settings(env, scan_after):
    scan_after("git init -q; git config core.pager x; git remote add origin https://example.com/x")
    settings = dict(gitconfig.load(f"{env.work}/.git/config"))
    assert settings["remote.origin.url"] == "https://example.com/x" and "core.pager" not in settings


def test_new_files_that_the_host_may_run_are_reported_and_kept(env, scan_after):
    put(env.work / ".bashrc", "")
    assert scan_after("touch .envrc notes").reported == [f"{env.work}/.envrc"]
    assert (env.work / ".envrc").exists()


def test_a_symlink_of_the_users_that_was_redirected_is_restored(env, scan_after):
    env.host("git init -q; rm -r .git/hooks; mkdir mine; ln -s ../mine .git/hooks")
    assert scan_after("").quarantined == {}
    assert list(scan_after("mkdir x; ln -sfn ../x .git/hooks").quarantined) == [f"{env.work}/.git/hooks"]
    assert os.readlink(env.work / ".git/hooks") == "../mine"


@pytest.mark.parametrize("name", [".ssh", "project"])
def test_a_planted_symlink_cannot_make_the_scan_move_the_users_folders(env, scan_after, name):
    env.host(f"git init -q; git config core.hooksPath tools/{name}")
    assert list(scan_after("ln -s .. tools").quarantined) == [f"{env.work}/tools"]
    assert (env.home / name).is_dir()


def test_metadata_that_cannot_be_moved_away_is_renamed_or_else_reported(env, scan_after, monkeypatch):
    put(env.state / "quarantine", "a file, where the folder should be")
    [destination] = scan_after("git init -q a; touch a/.git/hooks/update").quarantined.values()
    assert destination.endswith(".sample") and not (env.work / "a/.git/hooks/update").exists()

    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "rename", refuse)
    assert scan_after("git init -q b; touch b/.git/hooks/update").stuck == [f"{env.work}/b/.git/hooks/update"]


def test_chmod_hides_nothing_from_the_scan(env, unprivileged):
    env.host("git init -q; git config core.hooksPath tools/h; mkdir tools; mkdir -m 500 ../outside")
    script = """
        git init -q a/b; touch a/b/.git/hooks/update; chmod 0 a/b/.git/hooks a/b/.git a/b a
        mkdir tools/h; chmod 500 tools
        git init -q c; rm -r c/.git/hooks; ln -s ~/outside c/.git/hooks
    """
    source = f"""
start = make_plan()
before = quarantine.baseline(start)
assert os.system({script!r}) == 0
print(json.dumps(sorted(map(os.path.relpath, quarantine.quarantine_new_metadata(before, "run").quarantined))))
"""
    assert unprivileged(source) == ["a/b/.git/hooks/update", "c/.git/hooks", "tools/h"]
    assert (env.home / "outside").stat().st_mode & 0o777 == 0o500


@pytest.mark.parametrize("script", ["rm .env", "rm .env; touch .env", "ln -sfn other .env"])
def test_a_symlink_that_a_guard_depends_on_is_put_back(env, scan_after, script):
    env.host("touch values; ln -s values .env; ln -s values ordinary")
    assert scan_after("rm ordinary").restored == {}
    assert scan_after(script).restored == {f"{env.work}/.env": True}
    assert os.readlink(env.work / ".env") == "values" and not (env.work / "ordinary").exists()


def test_a_symlink_is_not_put_back_through_another(env, scan_after):
    env.host("mkdir a; touch a/values; ln -s values a/.env")
    assert scan_after("mv a b; ln -s ~/.ssh a").restored == {f"{env.work}/a/.env": False}
    assert os.listdir(env.home / ".ssh") == ["id_ed25519"]


def test_a_new_dotenv_file_is_reported_if_it_has_another_name(env, scan_after):
    result = scan_after("touch .env .env.a; ln .env.a copy; ln -s ~/elsewhere .env.b")
    assert sorted(map(os.path.basename, result.reported)) == [".env.a", ".env.b"]


def test_an_index_that_is_too_large_to_read_is_reported(env, scan_after, monkeypatch):
    env.host("git init -q")
    monkeypatch.setattr("sandbox.filesystem.gitindex._MAX_BYTES", 200)
    assert scan_after("touch a; git add a").stuck == []
    assert scan_after("touch b c d; git add .").stuck == [f"{env.work}/.git/index"]


@pytest.mark.parametrize("name", [".ssh", "project"])
def test_a_path_through_a_symlink_is_not_moved_from_outside_the_roots(env, make_plan, name):
    env.host("ln -s .. tools; touch file")
    scan = quarantine._QuarantineScan(quarantine.baseline(make_plan()), "run")
    assert not scan.quarantine(f"{env.work}/tools/{name}") and (env.home / name).is_dir()
    assert scan.quarantine(f"{env.work}/tools/project/file")


def test_a_sandboxs_own_symlink_counts_as_new_when_it_is_redirected(env, scan_after):
    with sandbox_writing(env.work):
        env.host("touch a b; ln -s a .envrc")
    assert scan_after("").reported == []
    assert scan_after("ln -sfn b .envrc").reported == [f"{env.work}/.envrc"]


def test_a_check_that_raises_is_reported_and_spares_no_other(env, scan_after, monkeypatch):
    monkeypatch.setattr(git, "is_harmless", lambda *_: 1 / 0)
    result = scan_after("for d in a b; do git init -q $d; touch $d/.git/hooks/update; done")
    assert len(result.quarantined) == 2 and sorted(result.stuck) == [f"{env.work}/{d}/.git" for d in "ab"]
