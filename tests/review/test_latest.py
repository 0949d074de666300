import os

from support.env import ok, put


def test_with_no_run_this_workspaces_latest_held_changes_are_meant(env):
    other = put(env.work / "nested/keep", "").parent
    (env.work / "sub").mkdir()
    assert "has no held changes" in env.cli("diff").stderr
    for name in ("older", "sub/latest"):
        ok(env.run("touch", name, "also", flags=["--review"]))
    ok(env.run("touch", "elsewhere", flags=["--review", "-C", other]))
    ok(env.run("true", flags=["--review"]))
    ok(env.run("true"))
    assert "sub/latest" in ok(env.cli("diff", "--stat")) and "elsewhere" in ok(env.cli("diff", cwd=other))
    ok(env.cli("apply", "latest", cwd=env.work / "sub"))
    assert os.path.exists("sub/latest") and not os.path.exists("also")
    ok(env.cli("apply"))
    ok(env.cli("apply"))
    assert os.path.exists("older")
    ok(env.cli("apply", "--undo"))
    assert not os.path.exists("older") and os.path.exists("sub/latest")


def test_a_word_that_could_be_an_id_is_never_taken_for_a_path(env):
    put(env.work / "deadbeef", "old")
    ok(env.sh("echo new > deadbeef", ["--review"]))
    assert "write ./deadbeef" in env.cli("apply", "deadbeef").stderr
    ok(env.cli("apply", "./deadbeef"))


def test_damaged_changes_are_not_passed_over_for_older_ones(env):
    for name in ("older", "latest"):
        ok(env.run("touch", name, flags=["--review"]))
    put(env.state / "held" / env.events()[0]["run"] / "held.json", "{")
    assert "is damaged" in env.cli("apply").stderr and os.listdir(env.work) == []
