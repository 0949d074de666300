import json
import shutil

from support.env import ok, put


def homes(env):
    rows = map(json.loads, ok(env.cli("homes", "--json")).splitlines())
    return sorted((row["workspace"].rpartition("/")[2], row["state"]) for row in rows)


def keep(env, name):
    folder = put(env.home / name / "sub/a", "").parents[1]
    ok(env.sh("head -c 5000 /dev/zero > ~/.data", ["--keep-home", "-C", folder]))
    return folder


def test_homes_are_listed_and_those_of_projects_that_are_gone_are_pruned(env):
    assert "no such kept homes" in env.cli("homes").stderr
    keep(env, "stays")
    shutil.rmtree(keep(env, "deleted"))
    shutil.rmtree(keep(env, "replaced"))
    keep(env, "replaced")
    gone = [("deleted", "project gone"), ("replaced", "project gone")]
    assert homes(env) == sorted([*gone, ("replaced", "idle"), ("stays", "idle")])
    assert ok(env.cli("homes", "--prune", "--dry-run")).count("project gone") == 2 and len(homes(env)) == 4
    assert "removed 2 kept homes" in env.cli("homes", "--prune", "--older-than", "1d").stderr
    assert homes(env) == [("replaced", "idle"), ("stays", "idle")]
    ok(env.cli("homes", "--prune", "--older-than", "0s"))
    assert homes(env) == []


def test_reset_removes_only_this_projects_home_also_from_a_subfolder(env):
    one, _ = keep(env, "one"), keep(env, "two")
    assert "has no kept home" in env.cli("homes", "--reset").stderr
    ok(env.cli("homes", "--reset", cwd=one / "sub"))
    assert homes(env) == [("two", "idle")]
    assert env.sh("test -e ~/.data", ["--keep-home", "-C", one]).returncode == 1


def test_a_home_that_is_in_use_stays(env):
    process = env.start("echo kept > ~/.data; echo up; read go; cat ~/.data", ["--keep-home"])
    assert homes(env) == [("project", "in use")]
    for flags in (["--reset"], ["--prune", "--older-than", "0s"]):
        result = env.cli("homes", *flags)
        assert result.returncode == 125 and "a run is using it" in result.stderr
    assert process.communicate("\n")[0] == "kept\n"
