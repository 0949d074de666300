import time

import pytest
from support.env import SECRET, alive, ok, put, sandbox_writing, wait_for
from support.remotes import Found

from sandbox.discovery import git_logins

ANSWER = f"#!/bin/sh\necho username=dev; echo password={SECRET}\n"
HELD = {"GIT_LOGIN_ORIGIN": SECRET}


@pytest.fixture
def repo(env):
    env.host("git init -q; git remote add origin https://forge.test/o/r")
    return env


def helper(env, path):
    """It leaves its folder and its environment in a file."""
    return put(path, f"{ANSWER}(pwd; env) > {env.root}/ran\n", 0o755)


def test_the_users_helper_runs_away_from_the_workspace(repo):
    helper(repo, repo.home / ".local/bin/git-credential-mine")
    repo.host("git config --global credential.https://forge.test.helper mine")
    repo.environ |= {
        "PYTHONPATH": f"{repo.work}/src",
        "NODE_OPTIONS": f"-r {repo.work}/a.js",
        "GIT_DIR": ".git",
    }
    repo.environ |= {"PATH": f"{repo.work}/bin:{repo.environ['PATH']}", "MY_SETTING": "kept"}
    assert Found(repo).secrets == HELD
    seen = (repo.root / "ran").read_text()
    assert (
        seen.startswith("/\n")
        and "MY_SETTING" in seen
        and str(repo.work) not in seen
        and "GIT_DIR" not in seen
    )


def test_a_helper_that_the_repository_names_never_runs(repo):
    program = helper(repo, repo.home / "helper")
    put(repo.home / "included", f"[credential]\nhelper = {program}\n")
    repo.host(f"git config credential.helper {program}; git config include.path ~/included")
    assert not Found(repo).secrets and not (repo.root / "ran").exists()


@pytest.mark.parametrize("command", ["{}/helper", "!sh ~/other/helper", '!sh "$HOME/other/helper"', "linked"])
def test_a_helper_that_a_sandbox_could_have_written_never_runs(repo, command):
    program = helper(repo, repo.home / "other/helper")
    repo.host(f"mkdir -p ~/.local/bin; ln -s {program} ~/.local/bin/git-credential-linked")
    repo.host(f"git config --global credential.helper '{command.format(program.parent)}'")
    assert Found(repo).secrets == HELD
    with sandbox_writing(program.parent):
        (repo.root / "ran").unlink()
    assert "sandbox trust" in Found(repo).said and not (repo.root / "ran").exists()


def test_a_helper_that_hangs_is_ended(repo, monkeypatch):
    monkeypatch.setattr(git_logins, "HELPER_SECONDS", 0.3)
    repo.host("git config --global credential.helper '!sleep 47.125; :'")
    assert "gave none within" in (found := Found(repo)).said and found.rules
    wait_for(lambda: not alive("47.125"), 5)


def test_nobody_is_asked(repo):
    repo.host("git config --global credential.helper store")
    repo.environ |= dict.fromkeys(("GIT_ASKPASS", "SSH_ASKPASS"), str(helper(repo, repo.home / "ask")))
    assert not Found(repo).secrets and not (repo.root / "ran").exists()


def test_each_account_at_one_forge_gets_its_own_login(repo):
    repo.host("git config --global credential.helper store; git config credential.useHttpPath true")
    repo.host(
        "git remote set-url --add origin https://forge.test/o/2; git remote add b https://b@forge.test/o/r"
    )
    lines = (f"a:{SECRET}@forge.test/o/r", "a:second@forge.test/o/2", "b:third@forge.test/o/r")
    put(repo.home / ".git-credentials", "".join(f"https://{line}\n" for line in lines))
    assert Found(repo).secrets == HELD | {"GIT_LOGIN_ORIGIN_2": "second", "GIT_LOGIN_B": "third"}


@pytest.mark.parametrize(
    "text, secrets",
    [
        (
            f'\ufeff# mine\r\nmachine a.test password x\r\nMachine Forge.test\r\n login me password "{SECRET}"\r\n',
            HELD,
        ),
        (f"macdef a\nmachine forge.test password x\n\nmachine forge.test login {SECRET}", HELD),
        (f"machine forge.test login me\ndefault login me password {SECRET}", {}),
        ('machine forge.test login me password "a\tb"', {}),
        ("machine", {}),
    ],
)
def test_netrc_gives_only_the_hosts_own_login(repo, text, secrets):
    put(repo.home / ".netrc", text)
    assert (found := Found(repo)).secrets == secrets and SECRET not in str(found.files)


def test_no_login_is_held_for_plain_http(repo):
    put(repo.home / ".netrc", f"machine forge.test login me password {SECRET}")
    repo.host("git remote set-url origin http://forge.test/o/r")
    assert not (found := Found(repo)).secrets and found.rules


def test_a_helper_in_a_config_that_lies_in_a_former_workspace_needs_trust(repo):
    program = helper(repo, repo.home / "helper")
    repo.host("mkdir ~/dotfiles; mv ~/.gitconfig ~/dotfiles/git; ln -s dotfiles/git ~/.gitconfig")
    with sandbox_writing(repo.home / "dotfiles"):
        pass
    time.sleep(0.02)
    repo.host(f"git config --global credential.helper {program}")  # As a merge of a run's commit would.
    assert "sandbox trust" in Found(repo).said and not (repo.root / "ran").exists()
    ok(repo.cli("trust", repo.home / ".gitconfig"))
    assert Found(repo).secrets == HELD
