"""Which paths in a writable folder are found and made read-only."""

import pytest
from support.env import put

REPO = "git init -q; git commit -q --allow-empty -m first"
DEEP = "a/b/c/d/e"  # Deeper than the scan goes.
SUBMODULE = f"{REPO}; git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add ../lib {DEEP}"
GITLINK = f"git init -q {DEEP}; git -C {DEEP} commit -q --allow-empty -m x; git add {DEEP} 2>/dev/null"
# Each case has a script that prepares the workspace, the paths that must be read-only, and a writable one.
CASES = {
    "repository": (REPO, ".git/config .git/hooks", ".git/objects"),
    "nested": ("git init -q a/b/c", "a/b/c/.git/config", "a/b/c/file"),
    "bare": ("git init -q --bare store", "store/config store/hooks", "store/objects"),
    "not_a_repository": ("mkdir x; touch x/HEAD x/config .envrc", ".envrc", "x/config"),
    "pointer": (
        f"mkdir -p {DEEP}; git init -q --separate-git-dir {DEEP}/store",
        f".git {DEEP}/store/config",
        f"{DEEP}/store/objects",
    ),
    "common_dir": (
        f"git init -q; git init -q --bare {DEEP}; echo ../{DEEP} > .git/commondir",
        f".git/commondir {DEEP}/config",
        f"{DEEP}/objects",
    ),
    "worktree": (
        f"{REPO}; git worktree add -q {DEEP}; touch .git/worktrees/e/config.worktree",
        f"{DEEP}/.git .git/worktrees/e/commondir .git/worktrees/e/gitdir .git/worktrees/e/config.worktree",
        ".git/worktrees/e/HEAD",
    ),
    "submodule": (SUBMODULE, f"{DEEP}/.git .git/modules/{DEEP}/config", f".git/modules/{DEEP}/HEAD"),
    "submodule_without_a_checkout": (f"{SUBMODULE}; rm -r a", f".git/modules/{DEEP}/config", "other"),
    "include": (f"{REPO}; git config include.path ../extra; touch extra", "extra", "other"),
    "conditional_include": (
        f"{REPO}; git config includeIf.onbranch:x.path ../extra; touch extra",
        "extra",
        "other",
    ),
    "hooks_path": (f"{REPO}; git config core.hooksPath h; mkdir h", "h", "other"),
    "global_hooks_path": (f"{REPO}; git config --global core.hooksPath h; mkdir h", "h", "other"),
    "worktrees_hooks_path": (
        f"{REPO}; git config core.hooksPath h; git worktree add -q side; mkdir side/h",
        "side/h",
        "side/other",
    ),
    "husky": (f"{REPO}; git config core.hooksPath .husky/_; mkdir -p .husky/_", ".husky/pre-commit", "other"),
    "gitlink": (f"{REPO}; {GITLINK}", f"{DEEP}/.git/config {DEEP}/.git/hooks", f"{DEEP}/file"),
    "gitlink_in_a_gitlink": (
        f"{REPO}; {GITLINK}; cd {DEEP}; {GITLINK}",
        f"{DEEP}/{DEEP}/.git/config",
        "other",
    ),
    "tracked_config": (
        f"{REPO}; mkdir -p {DEEP}; touch {DEEP}/sandbox.toml; git add a",
        f"{DEEP}/sandbox.toml",
        "other",
    ),
    "users_git_config": ("mv ~/.gitconfig mine; ln -s project/mine ~/.gitconfig", "mine", "other"),
    "users_git_include": ("git config --global include.path ~/project/extra; touch extra", "extra", "other"),
    "users_hooks": ("git config --global core.hooksPath ~/project/h; mkdir h", "h", "other"),
    "users_config": (
        "touch mine; mkdir -p ~/.config/sandbox; ln -s ~/project/mine ~/.config/sandbox/config.toml",
        "mine",
        "other",
    ),
    "linked_hook": (f"{REPO}; touch script; ln -s ../../script .git/hooks/pre-commit", "script", "other"),
}


@pytest.mark.parametrize("case", CASES)
def test_all_that_can_make_git_run_a_program_is_read_only(env, make_plan, case):
    script, read_only, writable = CASES[case]
    env.host(script)
    mounts = make_plan().mounts
    assert [name for name in (*read_only.split(), writable) if mounts.is_writable(f"{env.work}/{name}")] == [
        writable
    ]


def test_each_name_that_the_host_runs_is_read_only(env, make_plan):
    files = """sandbox.toml .envrc .mise.toml mise.toml .bashrc .bash_profile .bash_login .profile .zshrc .zshenv
        .zprofile .gitconfig .nvim.lua .exrc .dir-locals.el .mcp.json Makefile""".split()
    folders = ".vscode .idea .zed .devcontainer .claude .codex .cursor .gemini .agents .sandbox src".split()
    names = [*files, *(f"{folder}/file" for folder in folders)]
    for name in names:
        put(env.work / name, "")
    mounts = make_plan().mounts
    assert [name for name in names if mounts.is_writable(f"{env.work}/{name}")] == ["Makefile", "src/file"]


def test_git_pointers_are_not_followed_out_of_the_writable_folders(env, make_plan):
    env.host("git init -q; git init -q ../other; mkdir x; echo 'gitdir: ../../other/.git' > x/.git")
    assert make_plan().inventory.git_dirs == [f"{env.work}/.git"]


def test_the_hooks_and_gitlinks_of_a_repository_above_the_workspace_are_protected(env, make_plan):
    env.host(f"{REPO}; git config core.hooksPath a/h; mkdir -p a/h a/b; cd a/b; {GITLINK}")
    env.work /= "a"
    mounts = make_plan().mounts
    names = ["h", f"b/{DEEP}/.git/config", "other"]
    assert [name for name in names if mounts.is_writable(f"{env.work}/{name}")] == ["other"]
