"""A remote that a run has added or changed does not count, and the user's own keep counting."""

import pytest
from support.env import ok, put, sandbox_writing
from support.remotes import Found

ADD = "git remote add new https://new.test/r"
WRITE = ["--write", ".git/config"]


@pytest.fixture
def repo(env):
    env.repo()
    env.host("git remote add origin https://own.test/r")
    return env


def rewrite_outside(env, folder="."):
    """Afterwards, the config's ctime is the user's."""
    env.host(f"git -C {folder} config branch.main.description outside")


def test_a_remote_added_to_the_private_copy_does_not_count(repo):
    ok(repo.sh(f"{ADD}; git config branch.main.rebase true"))
    assert repo.host("git config branch.main.rebase") == "true\n"
    assert (found := Found(repo)).hosts == {"own.test"} and not found.said


def test_saving_a_runs_settings_leaves_a_nested_repositorys_remotes_the_users(env):
    env.host("git init -q sub; git -C sub remote add origin https://own.test/r")
    ok(env.sh("git -C sub config branch.main.rebase true"))
    assert Found(env, env.work / "sub").hosts == {"own.test"}


@pytest.mark.parametrize(
    "change",
    [
        ADD,
        "git config remote.origin.pushurl https://new.test/r",
        "git remote set-url --add origin git@new.test:r",
        "git config url.https://new.test/.insteadOf https://own.test/",
        "git config url.https://new.test/.pushInsteadOf https://own.test/",
        "git config lfs.url https://new.test/lfs",
        "git config include.path ~/other.gitconfig",
    ],
)
def test_what_a_run_wrote_to_the_config_never_counts_by_itself(repo, change):
    put(repo.home / "other.gitconfig", '[remote "other"]\nurl = https://new.test/r\n')
    ok(repo.sh(change, WRITE))
    rewrite_outside(repo)
    found = Found(repo)
    assert (
        found.hosts == {"own.test"} and "a run could have added or changed it: the git remote" in found.said
    )
    assert f"sandbox trust {repo.work}/.git/config" in found.said


def test_trust_outlasts_gits_next_write_until_it_is_revoked(repo):
    ok(repo.sh(ADD, WRITE))
    assert "sandbox trust" in repo.cli("why", "https://new.test/r/info/refs", "-p", "git").stdout
    ok(repo.cli("trust", ".git/config"))
    rewrite_outside(repo)
    assert (found := Found(repo)).hosts == {"own.test", "new.test"} and not found.said
    ok(repo.cli("trust", "--revoke", ".git/config"))
    assert Found(repo).hosts == {"own.test"}


def test_removing_a_runs_remote_clears_the_config(repo):
    ok(repo.sh(ADD, WRITE))
    repo.host("git remote remove new")
    assert not Found(repo).said
    repo.host("git remote add fork https://fork.test/r")
    assert Found(repo).hosts == {"own.test", "fork.test"}


def test_a_run_cannot_bring_back_a_remote_that_the_user_removed(repo):
    repo.host(ADD)
    assert Found(repo).hosts == {"own.test", "new.test"}
    repo.host("git remote remove new")
    ok(repo.sh(ADD, WRITE))
    assert Found(repo).hosts == {"own.test"}


def test_a_run_cannot_open_a_remote_for_pushing_by_removing_its_push_url(repo):
    repo.host("git config remote.origin.pushurl DISABLED")
    ok(repo.sh("git config branch.main.rebase true", WRITE))
    assert Found(repo).hosts == {"own.test"}
    ok(repo.sh("git config --unset remote.origin.pushurl", WRITE))
    assert not (found := Found(repo)).hosts and "the git remote origin" in found.said


def test_an_applied_remote_does_not_count(repo):
    ok(repo.sh(ADD, ["--review"]))
    ok(repo.cli("apply", "--flagged"))
    rewrite_outside(repo)
    assert "new.test" in repo.host("git remote -v") and Found(repo).hosts == {"own.test"}


def test_the_remotes_of_a_repository_that_a_run_made_do_not_count(env):
    ok(env.sh(f"git init -q . && {ADD} && git init -q sub && cd sub && {ADD}"))
    for folder in (env.work, env.work / "sub"):
        rewrite_outside(env, folder)
        assert not (found := Found(env, folder)).hosts and "the git remote new" in found.said


def test_a_config_that_changed_during_a_run_is_suspect_only_in_what_is_new(repo):
    process = repo.start("echo; cat")
    repo.host(ADD)
    process.communicate()
    assert Found(repo).hosts == {"own.test"}


def test_nested_repositories_and_tracked_files_add_nothing(repo):
    repo.host(f"git init -q sub; cd sub; {ADD}")
    put(repo.work / ".gitmodules", '[submodule "sub"]\npath = sub\nurl = https://new.test/r\n')
    put(repo.work / ".lfsconfig", "[lfs]\nurl = https://new.test/lfs\n")
    put(repo.work / ".git/config.worktree", '[remote "unread"]\nurl = https://new.test/r\n')
    assert Found(repo).hosts == {"own.test"}


def test_an_included_file_in_the_workspace_needs_trust(repo):
    put(repo.work / "shared.gitconfig", '[remote "new"]\nurl = https://new.test/r\n')
    put(repo.home / "mine.gitconfig", '[remote "mine"]\nurl = https://mine.test/r\n')
    repo.host("git config include.path ../shared.gitconfig; git config --add include.path ~/mine.gitconfig")
    assert (found := Found(repo)).hosts == {"own.test", "mine.test"} and "shared.gitconfig" in found.said
    ok(repo.cli("trust", "shared.gitconfig"))
    assert "new.test" in Found(repo).hosts


def test_a_config_that_is_a_symlink_into_the_workspace_needs_trust(repo):
    repo.host("mv .git/config tracked; ln -s ../tracked .git/config")
    assert not Found(repo).hosts


def test_the_users_own_files_count_unless_a_run_wrote_them(repo):
    dotfiles = repo.home / "dotfiles"
    repo.host("git config --global include.path ~/dotfiles/git; git remote add ssh work:r")
    put(repo.home / ".ssh/config", "Include ~/dotfiles/ssh\n")

    def write():
        put(dotfiles / "git", '[url "https://new.test/"]\ninsteadOf = https://own.test/\n')
        put(dotfiles / "ssh", "HostName ssh.test\n")

    with sandbox_writing(dotfiles):
        write()
    found = Found(repo)
    assert found.hosts == {"own.test", "work"} and found.said.count(f"sandbox trust {dotfiles}/") == 2
    write()
    assert Found(repo).hosts == {"own.test", "ssh.test"}
    ok(repo.cli("trust", dotfiles / "git"))
    assert Found(repo).hosts == {"new.test", "ssh.test"}


@pytest.mark.parametrize("plant", ["echo gitdir: ../.git > sub/.git", "ln -s ../.git sub/.git"])
def test_a_dot_git_that_a_run_made_leads_to_no_remote(repo, plant):
    ok(repo.sh(f"mkdir sub; {plant}"))
    tables = {"filesystem": {"read": [str(repo.work)]}}
    assert not (found := Found(repo, repo.work / "sub", **tables)).hosts and "sandbox trust" in found.said
    ok(repo.cli("trust", "sub/.git"))
    assert Found(repo, repo.work / "sub", **tables).hosts == {"own.test"}


def test_a_commondir_leads_to_no_other_repositorys_remotes(repo):
    repo.host("git init -q ../other; echo ../../project/.git > ../other/.git/commondir")
    assert not Found(repo, repo.home / "other", filesystem={"read": [str(repo.work)]}).hosts


def test_a_flood_of_remotes_is_refused(repo):
    put(repo.work / ".git/config", '[remote "a"]\n' + "url = a:b\n" * 2001)
    assert "more than 2,000 settings" in Found(repo).said


def test_a_hidden_repository_has_no_remotes(repo):
    assert not Found(repo, filesystem={"hide": [".git"]}).hosts
