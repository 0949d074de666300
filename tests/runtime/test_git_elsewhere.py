import re

import pytest
from support.env import ok

LOG = "git log --format=%s"
LAYOUTS = {
    "symlink": ("git clone -q ../project .; mv .git ../meta; ln -s ../meta .git", LOG),
    "separate": ("git clone -q --separate-git-dir ../meta ../project .", LOG),
    "shared": ("git clone -q --shared ../project ../middle; git clone -q --shared ../middle .", LOG),
    "objects": (
        "git clone -q ../project .; mkdir ../m; mv .git/objects ../m; ln -s ../../m/objects .git/",
        LOG,
    ),
    "remote": ("git init -q; git remote add origin ../project", f"git fetch -q origin && {LOG} origin/main"),
    "push": (
        "git clone -q --bare ../project ../bare; git clone -q ../bare .",
        f"git push -q origin main:new && {LOG}",
    ),
    "variable": ("true", LOG),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_grant_that_the_warning_names_makes_git_work(env, name):
    env.repo()
    if name == "variable":
        env.environ["GIT_DIR"] = f"{env.work}/.git"
    env.work = env.home / "other"
    env.work.mkdir()
    setup, script = LAYOUTS[name]
    env.host(setup)
    assert env.sh("true").stderr == ""
    failed = env.sh(f"({script}) 2> /dev/null")
    flags = " ".join(re.findall("to allow it: (.*)", failed.stderr)).split()
    assert (failed.stdout, bool(flags)) == ("", True), failed.stderr
    granted = env.sh(script, flags)
    assert (ok(granted), granted.stderr) == ("first\n", "")


@pytest.mark.parametrize(
    "script",
    ["echo ~/private/.git/objects > .git/objects/info/alternates; git log", "git fetch ~/private"],
    ids=["alternates", "argument"],
)
def test_a_path_that_a_run_chose_is_called_so(env, script):
    env.repo()
    env.host("git clone -q . ../private")
    for result in (env.sh(script), env.sh(script.rpartition("; ")[2])):
        assert "a sandbox could have chosen that path; if it is right: --read" in result.stderr
        assert "to allow it" not in result.stderr


def test_home_is_never_suggested(env):
    env.repo()
    env.host("git init -q ~")
    assert "could not reach" not in env.sh("git fetch ~").stderr
