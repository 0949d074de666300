import shlex

from support.env import put

from sandbox.filesystem.explain import path_access


def test_a_failed_command_is_told_the_flag_for_the_path_that_it_names(env):
    assert f"--read {env.home}/.ssh/id_ed25519" in env.sh("cat ~/.ssh/id_ed25519").stderr
    assert f"--write {env.work}" in env.sh("touch ./a", ["--read-only"]).stderr
    assert "to allow it" not in env.sh("cat ./missing").stderr


def test_no_hint_opens_home_our_own_folders_or_what_the_user_restricted(env, make_plan):
    put(env.state / "marker", "")
    put(env.work / "key.pem", "")
    plan = make_plan(hide=["*.pem"])
    names = ["~/missing", "~", "~/.local/state/sandbox/marker", "key.pem", "~/.ssh/missing"]
    fixes = [path_access(plan, name).fix(writing=True) for name in names]
    assert fixes == [None, None, None, None, f"--write {env.home}/.ssh"]
    assert path_access(plan, "~/.ssh/missing").fix(writing=False) is None


def test_a_path_in_a_hint_is_quoted_for_the_shell(env, make_plan):
    path = str(put(env.home / "a; b $(c)", ""))
    assert shlex.split(path_access(make_plan(), path).fix(writing=False)) == ["--read", path]
