"""The mount plan as data. tests/conformance shows that each backend enforces each kind of mount."""

import os
import pwd
import socket
import sys
from types import SimpleNamespace

import pytest
from support.env import put
from support.records import ROOT

from sandbox.filesystem.toolchains import Toolchains
from sandbox.util import paths
from sandbox.util.errors import PolicyError


def access(plan, *names):
    """The access of the mount that decides each path, as words. A relative path starts at the workspace."""
    mounts = (plan.mounts.covering(os.path.normpath(os.path.join(plan.workspace, name))) for name in names)
    return " ".join(mount.access if mount else "absent" for mount in mounts)


def bind_socket(path):
    """Leave a socket file that is no longer bound, so that /proc/net/unix does not list it."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))


def test_by_default_only_the_workspace_is_writable_and_home_and_tmp_are_private(env, make_plan):
    plan = make_plan()
    assert plan.roots == [str(env.work)]
    assert access(plan, ".", "../.ssh", "/tmp", "/var/tmp") == "write scratch scratch scratch"
    assert access(plan, "/usr/bin", "/run", "/var/lib") == "read absent absent"


def test_a_kept_home_is_not_the_real_home_nor_another_workspaces(env, make_plan):
    first = make_plan(keep_home=True)
    assert not first.mounts.is_visible(f"{env.home}/.ssh") and not first.mounts.is_writable(
        f"{env.home}/.ssh"
    )
    env.work = put(env.home / "other/a", "").parent
    second = make_plan(keep_home=True)
    assert first.mounts.at(str(env.home)).source != second.mounts.at(str(env.home)).source


def test_a_grant_gives_its_own_access_and_does_not_cover_a_similar_name(env, make_plan):
    env.host("mkdir ../data ../data-private ../out")
    plan = make_plan(read=["~/data"], write=["~/out"], read_only=True)
    assert access(plan, ".", "../data", "../out", "../data-private") == "read read write scratch"
    assert plan.taint.is_hostile(f"{env.home}/out/x")
    assert not plan.taint.is_hostile(f"{env.home}/out-private")


@pytest.mark.parametrize("option", ["read", "write", "sockets"])
def test_some_paths_can_never_be_granted(env, make_plan, option):
    put(env.state / "keys/key", "")
    put(env.home / ".config/sandbox/config.toml", "")
    refused = {
        "~/missing": "does not exist",
        "~/.local/state/sandbox/keys": "never granted",
        "~/.config/sandbox": "never granted",
        "/proc/version": "its own /proc",
        "/dev": "its own /proc and /dev",
    }
    for path, reason in refused.items():
        with pytest.raises(PolicyError, match=reason):
            make_plan(**{option: [path]})
    bind_socket(env.home / "s")
    assert make_plan(**{option: ["~/s"]}).mounts.is_visible(f"{env.home}/s")


def test_some_folders_can_never_be_the_workspace(env, make_plan, monkeypatch):
    account_home = put(env.root / "accounts/me/project/a", "").parents[1]
    monkeypatch.setattr(pwd, "getpwuid", lambda _: SimpleNamespace(pw_dir=str(account_home)))
    refused = {
        env.home: "whole home folder",
        account_home: "whole home folder",
        account_home.parent: "whole home folder",
        put(env.state / "runs/a", "").parent: "no sandbox may see",
        "/proc/sys/fs": "no sandbox may see",
        "/sys/fs": "no sandbox may see",
        "/etc": "system folder",
        "/dev": "system folder",
        "/usr": "system folder",
        ROOT / "sandbox": "own installation",
    }
    for env.work, reason in refused.items():
        with pytest.raises(PolicyError, match=reason):
            make_plan()
    env.work = account_home / "project"
    assert access(make_plan(), ".") == "write"


def test_a_grant_of_the_root_leaves_out_the_kernels_folders_and_tmp(make_plan):
    plan = make_plan(read=["/"])
    assert access(plan, "/etc/passwd", "/proc", "/dev", "/sys", "/tmp") == "read absent absent absent scratch"


@pytest.mark.parametrize("folder", ["project", "out", "main/.git"])
def test_a_grant_does_not_follow_a_symlink_that_a_sandbox_could_have_made(env, make_plan, folder):
    env.host("mkdir ../out; git init -q ../main; cd ../main; git commit -q --allow-empty -m first")
    env.host("git -C ../main worktree add -q ../project")
    env.host(f"cd ~/{folder}; mkdir inner; ln -s inner inward; ln -s ~/.ssh outward; ln -s .ssh ~/mine")
    with pytest.raises(PolicyError, match="a symlink that a sandbox could have made"):
        make_plan(write=["~/out"], read=[f"~/{folder}/outward"])
    assert access(make_plan(write=["~/out", f"~/{folder}/inward"], read=["~/mine"]), "../.ssh") == "read"


def test_a_path_reached_through_a_writable_folder_counts_as_sandbox_writable(env, make_plan):
    env.host("ln -s ~/.ssh outward; ln -s project ~/inward")
    plan = make_plan(read_only=True)
    names = ["project/a", "project/outward/a", "inward/a", ".ssh/a"]
    assert [plan.taint.is_hostile(f"{env.home}/{name}") for name in names] == [True, True, True, False]


def test_a_read_only_workspace_has_a_read_only_git_folder(env, make_plan):
    env.repo()
    env.host("git worktree add -q ../side")
    env.work = env.home / "side"
    assert access(make_plan(), "../project/.git/objects", "../project/a.txt") == "write parent"
    assert access(make_plan(read_only=True), "../project/.git/objects") == "read"


def test_path_entries_do_not_replace_private_folders_or_the_kernels(env, make_plan, monkeypatch, tmp_path):
    # The scratch home is under /var/tmp, which would be left out anyway as a folder above home.
    monkeypatch.setenv("HOME", str(tmp_path))
    env.environ["PATH"] += f":/var/tmp:/proc/sys/fs:{put(env.home / 'tools/a', '', 0o755).parent}"
    assert access(make_plan(), "/var/tmp", "/proc/sys/fs", "../tools") == "scratch absent read"
    # A folder on PATH is shown whole if it holds only programs, which these cannot be made to do.
    shown = {"/var/tmp", "/proc/sys/fs", f"{env.home}/tools"}
    monkeypatch.setattr("sandbox.filesystem.plan.toolchain_paths", lambda *_: Toolchains(shown))
    assert access(make_plan(), "/var/tmp", "/proc/sys/fs", "../tools") == "scratch absent read"


def test_a_symlink_in_the_workspace_adds_no_toolchain(env, make_plan):
    env.host("mkdir ~/bin; ln -s ~/bin planted; ln -s bin ~/mine")
    env.environ["PATH"] = f"{env.work}/planted"
    assert access(make_plan(), "../bin") == "scratch"
    env.environ["PATH"] = f"{env.home}/mine"
    assert access(make_plan(), "../bin") == "read"


def test_a_protected_symlink_protects_its_target_and_exposes_nothing(env, make_plan):
    env.host("touch script other; ln -s script .envrc; ln -s ~/.ssh .vscode")
    assert access(make_plan(), "script", "other", "../.ssh") == "read write scratch"


def test_every_writable_grant_has_its_protected_paths(env, make_plan):
    put(env.home / "out/.envrc", "")
    assert access(make_plan(write=["~/out"]), "../out/.envrc", "../out/other") == "read write"


def test_dotenv_files_are_hidden_in_a_read_only_workspace_too(env, make_plan):
    put(env.work / ".env", "")
    assert access(make_plan(read_only=True), ".env") == "blank"
    assert access(make_plan(read_only=True, read=[".env"]), ".env") == "read"


def test_a_dotenv_symlink_hides_its_target_only_within_the_workspace(env, make_plan):
    env.host("mkdir ../data; touch values ../data/file; ln -s values .env; ln -s ../data/file .env.local")
    assert access(make_plan(read=["~/data"]), "values", "../data/file") == "blank read"


def test_a_folder_that_cannot_be_searched_is_hidden(env, unprivileged):
    env.host("mkdir -p open locked listed-only a/b/c/d/e; chmod 0 locked a/b/c/d/e; chmod 400 listed-only")
    source = """
names = [os.path.abspath(name) for name in ("open", "locked", "listed-only", "a/b/c/d/e")]
found = [[make_plan(hide=hide).mounts.covering(name).access for name in names] for hide in ([], ["*.pem"])]
os.chmod(".", 0o300)
try:
    make_plan()
except ValueError as error:
    found.append(str(error).partition(" /")[0])
print(json.dumps(found))
"""
    assert unprivileged(source) == [
        ["write", "hide", "hide", "write"],
        ["write", "hide", "hide", "hide"],
        "cannot list the workspace",
    ]


def test_host_sockets_are_found_by_the_scan_and_by_the_kernels_table(env, make_plan):
    bind_socket(env.work / "shallow")
    put(env.home / "data/file", "")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(env.home / "data/s"))
        assert access(make_plan(read=["~/data"]), "shallow", "../data/s", "../data/file") == "hide hide read"
        assert access(make_plan(sockets=["shallow"]), "shallow", "../data/s") == "read scratch"


def test_the_socket_option_grants_nothing_but_a_socket(make_plan):
    with pytest.raises(PolicyError, match="not a unix socket"):
        make_plan(sockets=["~/.ssh"])


def test_hide_and_protect_override_grants_at_and_below_them(env, make_plan):
    env.host("mkdir -p a/inner b/inner c; ln -s c link")
    grants = {"write": ["a", "a/inner", "b/inner"]}
    names = ("a", "a/inner", "b/inner", "c")
    assert access(make_plan(**grants), *names) == "write write write write"
    assert access(make_plan(**grants, protect=["a", "b", "link"]), *names) == "read read read read"
    assert access(make_plan(**grants, hide=["a", "b", "link"]), *names) == "hide hide hide hide"


def test_protect_never_adds_access(env, make_plan):
    put(env.work / "config/.env", "")
    assert access(make_plan(protect=["~/.ssh", "config"]), "../.ssh", "config/.env") == "scratch blank"


def test_the_users_protection_replaces_the_built_in_one_which_review_would_undo(env, make_plan):
    env.host("mkdir a; touch .envrc a/.envrc")
    mounts = make_plan(protect=[".envrc", "a"]).mounts
    reasons = [mounts.at(f"{env.work}/{name}").why for name in (".envrc", "a/.envrc")]
    assert reasons == ["protected by .envrc", "protected by a"]


def test_hiding_home_leaves_a_private_home_and_the_workspace(make_plan):
    assert access(make_plan(read=["~"], hide=["~"]), "../.ssh", ".") == "scratch write"
    with pytest.raises(PolicyError, match="would hide the workspace itself"):
        make_plan(hide=["."])


def test_our_own_folders_are_created_so_that_they_can_be_hidden(env, make_plan):
    plan = make_plan(read=["~"])
    assert access(plan, "../.config/sandbox", env.state, "../.config/other") == "hide hide read"
    assert (env.home / ".config/sandbox").is_dir() and env.state.is_dir()


def test_a_symlink_to_our_own_folders_cannot_be_replaced(env, make_plan):
    env.host("mkdir -p ~/.config ~/dotfiles/sandbox; ln -s ../dotfiles/sandbox ~/.config/sandbox")
    plan = make_plan(write=["~"])
    assert access(plan, "../.config", "../dotfiles/sandbox", "../dotfiles/other") == "read hide write"


def test_python_our_code_and_the_system_policy_stay_read_only_even_when_named(env, make_plan, monkeypatch):
    env.host("mkdir -p ../opt/venv/lib ../opt/python ../opt/etc ../opt/other")
    monkeypatch.setattr(sys, "prefix", f"{env.home}/opt/venv")
    monkeypatch.setattr(sys, "base_prefix", f"{env.home}/opt/python")
    monkeypatch.setattr(paths, "SYSTEM_POLICY", env.home / "opt/etc/policy.toml")
    plan = make_plan(write=["~/opt", "~/opt/venv/lib", ROOT / "sandbox"])
    names = [f"../opt/{name}" for name in ("venv/lib", "python", "etc", "other")]
    assert access(plan, *names, ROOT / "sandbox") == "read read read write read"


def test_our_installation_is_read_only_inside_a_writable_grant(env, make_plan):
    names = ("sandbox", "proxy", "agent", "scripts", "bin", "images", "pyproject.toml", "constraints.txt")
    installed = [*(ROOT / name for name in names), sys.prefix]
    # The plan is checked too, since a user who does not own the checkout can write none of it anyway.
    assert access(make_plan(write=[ROOT]), *installed, ROOT / "tests") == "read " * len(installed) + "write"
    script = "".join(f"test -w {path} && echo {path}; " for path in (*installed, ROOT / "tests"))
    assert env.attempt(script, ["--write", ROOT]).split() == [str(ROOT / "tests")] * os.access(ROOT, os.W_OK)


def test_git_folders_and_folders_above_a_restriction_are_mount_points(env, make_plan):
    env.host("mkdir -p a/b other bare/objects; touch a/b/.envrc bare/HEAD")
    mounts = make_plan().mounts
    fixed = [os.path.relpath(mount.path) for mount in mounts if mount.role == "anti-rename"]
    assert fixed == ["a", "a/b", "bare"]


def test_the_mount_monitor_is_told_of_every_kind_of_restriction(env, make_plan):
    env.host("mkdir a vault out; touch a/.envrc .env")
    restrictions = make_plan(hide=["vault"], write=["out"]).mounts.restrictions()
    restrictions = [mount for mount in restrictions if mount.role != "toolchain"]
    assert [os.path.relpath(mount.path) for mount in restrictions] == [".env", "a", "a/.envrc", "vault"]
