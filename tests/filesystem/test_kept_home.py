import json
import shutil
from pathlib import Path

import pytest
from support.env import SECRET, ok, put

from sandbox import SandboxError
from sandbox.filesystem.kept_home import KeptHome

KEEP = ["--keep-home"]


@pytest.mark.parametrize(
    "replace",
    [
        "rm -rf project; mkdir project",
        "mv project away; mv older project",
        "rm -rf project/.git; git init -q project",
    ],
)
def test_a_new_project_at_an_old_path_does_not_inherit_the_home(env, replace):
    env.repo()
    env.host("mkdir ../older")
    ok(env.sh(f"echo {SECRET} > ~/.login", KEEP))
    env.host("git commit -q --allow-empty -m more; git gc -q")
    assert SECRET in env.attempt("cat ~/.login", KEEP)
    env.host(f"cd ..; {replace}")
    result = env.sh("cat ~/.login", KEEP)
    assert SECRET not in result.stdout and "new kept home" in result.stderr
    assert [path.read_text() for path in env.state.glob("workspaces/*-*/home/.login")] == [f"{SECRET}\n"]


def test_a_home_with_no_manifest_stays_with_the_project_that_is_older(env):
    put(Path(KeptHome.of(str(env.work)).files) / ".login", SECRET)
    assert ok(env.sh("cat ~/.login", KEEP)) == SECRET
    (KeptHome.of(str(env.work)).folder / "home.json").unlink()
    env.host("cd ..; rm -rf project; mkdir project")
    assert SECRET not in env.attempt("cat ~/.login", KEEP)


def test_a_manifest_of_version_1_opens_and_a_newer_one_is_refused(env):
    home = KeptHome.of(str(env.work))
    put(Path(home.files) / "file", "")
    shutil.copy(Path(__file__).parents[1] / "samples/kept-home-v1.json", home.folder / "home.json")
    assert json.loads(ok(env.cli("homes", "--json")))["workspace"] == "/home/user/project"
    put(home.folder / "home.json", '{"v": 2}')
    with pytest.raises(SandboxError, match="newer release"):
        home.manifest()


def test_a_settings_file_follows_the_hosts_until_a_run_changes_it(env):
    home = KeptHome.of(str(env.work))
    copy = Path(home.files, ".config/tool/rc")

    def start(content):
        with home.used(str(env.work), {".config/tool/rc": content} if content else {}) as warnings:
            return (copy.read_text() if copy.exists() else None), len(warnings)

    assert [start(b"one"), start(b"two"), start(None), start(b"three")] == [
        ("one", 0),
        ("two", 0),
        (None, 0),
        ("three", 0),
    ]
    copy.write_text("login")
    assert [start(b"three"), start(b"four"), start(None)] == [("login", 1), ("login", 1), ("login", 0)]


def test_settings_are_not_written_through_a_symlink_in_the_home(env):
    home, outside = KeptHome.of(str(env.work)), put(env.root / "outside/other", "").parent
    Path(home.files).mkdir(parents=True)
    Path(home.files, ".config").symlink_to(outside)
    with home.used(str(env.work), {".config/rc": b"x", ".plain": b"y"}) as warnings:
        assert len(warnings) == 1 and Path(home.files, ".plain").exists()
    assert [path.name for path in outside.iterdir()] == ["other"]


def test_a_file_that_is_moved_to_the_kept_home_is_named(env):
    put(env.work / "notes.txt", "precious")
    result = env.sh("mv notes.txt ~; touch ~/.own", KEEP)
    assert "not in yours: ~/notes.txt\n" in result.stderr
    assert Path(result.stderr.split()[-1], "notes.txt").read_text() == "precious"


def test_a_dry_run_makes_no_home(env):
    ok(env.run("true", flags=[*KEEP, "--dry-run"]))
    assert KeptHome.all() == []
