import pytest
from support.env import put

from sandbox.filesystem import git


@pytest.mark.parametrize(
    ("key", "value", "harmless"),
    [
        ("core.filemode", "true", True),
        ("branch.main.merge", "refs/heads/main", True),
        ("remote.origin.url", "https://example.com/x", True),
        ("remote.origin.url", "ssh://[2001:db8::1]/x", True),
        ("remote.origin.url", "ext::program", False),
        ("submodule.a.url", "-oProxyCommand=program", False),
        ("remote.origin.uploadpack", "program", False),
        ("remote.a.url.vcs", "program", False),
        ("remote.a.fetch.uploadpack", "program", False),
        ("core.fsmonitor", "program", False),
        ("core.hookspath", "folder", False),
        ("core.sshcommand", "program", False),
        ("filter.a.clean", "program", False),
        ("alias.st", "!program", False),
        ("include.path", "file", False),
    ],
)
def test_only_settings_that_name_no_program_are_harmless(key, value, harmless):
    assert git.is_harmless(key, value, "/project/.git", ["/project"]) == harmless


def test_a_worktree_setting_must_name_a_checkout_in_the_roots_that_points_back(tmp_path):
    git_dir = f"{tmp_path}/root/.git/modules/a"
    for name in ("root/a", "outside"):
        put(tmp_path / name / ".git", f"gitdir: {git_dir}\n")
    values = [f"{tmp_path}/{name}" for name in ("root/a", "root/b", "outside")]
    verdicts = [git.is_harmless("core.worktree", value, git_dir, [f"{tmp_path}/root"]) for value in values]
    assert verdicts == [True, False, False]


WORKTREE = (
    "git init -q ../main; git -C ../main commit -q --allow-empty -m first; git -C ../main worktree add -q"
)
MODULE = "echo 'gitdir: ../store' > .git; git init -q --bare ../store"
NAME_WORKSPACE = "git config -f ../store/config core.worktree ../project"
# Each case has a script that prepares the workspace, and the folder under home that it may be given.
SHARED_DIRS = {
    "worktree": (f"{WORKTREE} ../project", "main/.git"),
    "submodule": (f"{MODULE}; {NAME_WORKSPACE}", "store"),
    "another_worktree": (f"{WORKTREE} ../side; cp ../side/.git .git", None),
    "another_repository": (MODULE, None),
    "not_a_repository": (f"{MODULE}; {NAME_WORKSPACE}; rm ../store/HEAD", None),
    "symlink": (f"{MODULE}; {NAME_WORKSPACE}; mv .git pointer; ln -s pointer .git", None),
    "redirected_commondir": (
        f"{WORKTREE} ../project; git init -q ../other; echo ~/other/.git > ../main/.git/worktrees/project/commondir",
        None,
    ),
    "common_dir_not_a_repository": (f"{WORKTREE} ../project; rm ../main/.git/HEAD", None),
    "inside_the_workspace": (
        "git init -q --bare x; echo 'gitdir: x' > .git; git config -f x/config core.worktree ..",
        None,
    ),
}


@pytest.mark.parametrize("case", SHARED_DIRS)
def test_an_outside_git_folder_is_granted_only_if_it_points_back(env, case):
    script, expected = SHARED_DIRS[case]
    env.host(script)
    assert git.shared_dir(str(env.work)) == (expected and f"{env.home}/{expected}")
